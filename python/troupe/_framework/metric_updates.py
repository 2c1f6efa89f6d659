"""Records and undoes what a pass does to a torchmetrics Metric, and does it again on every worker.

Most states are sums, extremes or lists, so only their increase travels. For others the arguments do.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .combining import weighted_mean

MERGERS: dict[str, Callable[[Any, Any], Any]] = {
    "dim_zero_sum": torch.add,
    "dim_zero_max": torch.maximum,
    "dim_zero_min": torch.minimum,
}
COUNT, CACHE, BATCH_VALUE = "_update_count", "_computed", "_forward_cache"


def is_metric(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torchmetrics"), "Metric", ()))


def metrics_in(value: Any, is_outermost: bool = True) -> Iterator[Any]:
    """Those of a module, a collection or a container. One that wraps others stands for them."""
    if is_metric(value):
        yield value
        if is_outermost:
            return
    inner = value._modules if isinstance(value, torch.nn.Module) else value
    inner = [*inner.values()] if isinstance(inner, dict) else inner
    for each in inner if isinstance(value, (torch.nn.Module, dict, list, tuple)) else ():
        if isinstance(each, (torch.nn.Module, dict, list, tuple)):
            yield from metrics_in(each, is_outermost)


def is_never_distributed() -> bool:
    """Every worker has the whole state."""
    return False


def state_of(metric: Any) -> list[dict[str, Any]]:
    """With what its `state_dict` leaves out."""
    return [
        {name: each for name, each in vars(part).items() if name in part._defaults or type(each) is int}
        for part in metrics_in(metric, is_outermost=False)
    ]


def set_state(metric: Any, state: list[dict[str, Any]]) -> None:
    for part, saved in zip(metrics_in(metric, is_outermost=False), state, strict=True):
        vars(part).update(saved, **{CACHE: None})


@dataclass
class Update:
    calls: list[tuple[str, tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)
    increase: dict[str, Any] | None = None
    batch_value: Any = None  # that the latest `forward` gave
    batch_increase: dict[str, Any] | None = None  # from that call alone
    leader: int | None = None  # the metric whose states it shares, in a collection's compute group


class Tracker:
    def __init__(self, metric: Any) -> None:
        self.metric, self._parts = metric, list(metrics_in(metric, is_outermost=False))
        for part in self._parts:
            part.distributed_available_fn = is_never_distributed
        self._mergers = {
            name: list.__add__
            if isinstance(default, list)
            else MERGERS.get(getattr(metric._reductions[name], "__name__", ""))
            for name, default in metric._defaults.items()
        }
        self._is_additive = len(self._parts) == 1 and bool(self._mergers) and all(self._mergers.values())

    def begin(self) -> None:
        self._saved = [dict(vars(part)) for part in self._parts]
        self._update, self._is_in_call = Update(), False
        for name in "update", "forward", "reset":
            vars(self.metric)[name] = functools.partial(self._call, name, getattr(self.metric, name))

    def _call(self, name: str, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if self._is_in_call:
            return method(*arguments, **keywords)
        if not self._update.calls:  # states are changed in place
            for part in self._parts:
                vars(part).update({key: copy_of(vars(part)[key]) for key in part._defaults})
        self._update.calls.append((name, arguments, keywords))

        is_measured = name == "forward" and self._is_additive
        before = {key: copy_of(vars(self.metric)[key]) for key in self._mergers if is_measured}
        self._is_in_call = True
        try:
            result = method(*arguments, **keywords)
        finally:
            self._is_in_call = False
        if is_measured:
            self._update.batch_increase = self._increase_since(before)
        return result

    def has_given(self, value: Any) -> bool:
        """As the result of this pass's only call."""
        return (
            len(self._update.calls) == 1
            and torch.is_tensor(value)
            and value is vars(self.metric)[BATCH_VALUE]
        )

    def first_state(self) -> Any:
        return next((vars(self.metric)[name] for name in self._mergers), None)

    def is_follower(self) -> bool:
        """Whether its states have been replaced, though it was not called."""
        are_new = (vars(self.metric)[name] is not self._saved[0][name] for name in self._mergers)
        return not self._update.calls and any(are_new)

    def undo(self) -> Update | None:
        update, now = self._update, vars(self.metric)
        names = {name for name, *_ in update.calls}
        update.batch_value = now[BATCH_VALUE] if "forward" in names else None
        if update.calls and self._is_additive and "reset" not in names:
            update.increase = self._increase_since(self._saved[0])
            update.calls = []
        self._restore(self._saved)
        return update if names else None

    def _increase_since(self, before: dict[str, Any]) -> dict[str, Any]:
        """That of an extreme is the extreme itself."""
        increase = {name: vars(self.metric)[name] for name in self._mergers}
        for name, now in increase.items():
            if isinstance(now, list):
                increase[name] = now[len(before[name]) :]
            elif self._mergers[name] is torch.add:
                increase[name] = now - before[name]
        return increase

    def _restore(self, saved: list[dict[str, Any]]) -> None:
        for part, fields in zip(self._parts, saved, strict=True):
            vars(part).clear()
            vars(part).update(fields)

    def replay(self, updates: Sequence[Update], weights: Sequence[float]) -> None:
        values = [each.batch_value for each in updates]
        is_one = len(values) == 1 or any(each is None for each in values)
        value = values[0] if is_one else self._batch_value(updates, weights)
        for update in updates:
            self._apply(update)
        vars(self.metric)[COUNT] += any(each.increase for each in updates)
        if value is not None:
            vars(self.metric)[BATCH_VALUE] = value

    def _apply(self, update: Update) -> None:
        fields = vars(self.metric)
        for name, increase in (update.increase or {}).items():
            fields[name], fields[CACHE] = self._mergers[name](fields[name], increase), None  # type: ignore[misc]
        with torch.no_grad():
            for name, arguments, keywords in update.calls:
                getattr(self.metric, name)(*arguments, **keywords)

    def _batch_value(self, updates: Sequence[Update], weights: Sequence[float]) -> Any:
        """What `forward` would have given for all the batches at once."""
        values = [each.batch_value for each in updates]
        are_extremes = {torch.maximum, torch.minimum} & set(self._mergers.values())
        if are_extremes and len(self._mergers) == 1:
            return functools.reduce(are_extremes.pop(), values)
        if not all(each.batch_increase for each in updates):
            are_scalars = all(torch.is_tensor(each) and not each.dim() for each in values)
            return weighted_mean(values, weights) if are_scalars else values[0]

        saved, device = [dict(vars(self.metric))], self.metric.device
        for name, default in self.metric._defaults.items():
            vars(self.metric)[name] = [] if isinstance(default, list) else default.to(device)
        vars(self.metric)[COUNT] = 1
        for update in updates:
            self._apply(Update(increase=update.batch_increase))
        value = self.metric.compute()
        self._restore(saved)
        return value

    def follow(self, leader: "Tracker") -> None:
        theirs = vars(leader.metric)
        vars(self.metric).update({name: theirs[name] for name in (*self._mergers, COUNT)}, **{CACHE: None})


def copy_of(state: Any) -> Any:
    return state.clone() if torch.is_tensor(state) else list(state)


def undo_all(trackers: Sequence[Tracker]) -> dict[int, Update]:
    followers = [index for index, each in enumerate(trackers) if each.is_follower()]
    leaders = {id(each.first_state()): index for index, each in enumerate(trackers) if index not in followers}
    updates = {index: Update(leader=leaders.get(id(trackers[index].first_state()))) for index in followers}
    return updates | {index: update for index, each in enumerate(trackers) if (update := each.undo())}


def replay_all(
    trackers: Sequence[Tracker], passes: Sequence[dict[int, Update]], weights: Sequence[float]
) -> None:
    leaders = {
        index: update.leader for each in passes for index, update in each.items() if update.leader is not None
    }
    for index in sorted({index for each in passes for index in each} - leaders.keys()):
        found = [(each[index], weight) for each, weight in zip(passes, weights, strict=True) if index in each]
        updates, their_weights = zip(*found, strict=True)
        trackers[index].replay(updates, their_weights)
    for index, leader in leaders.items():
        trackers[index].follow(trackers[leader])
