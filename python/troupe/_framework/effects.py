"""What a module's step leaves behind: its outputs, its logs, and its changes to attributes and metrics."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from ..errors import Refused
from . import attributes, metric_updates
from .attributes import Change, Snapshot
from .combining import combine_outputs, is_scalar, weighted_mean
from .denominator import denominator
from .metric_updates import Tracker, Update, is_metric, metrics_in

# Those of Lightning's `log` that come before `batch_size`, and so may be given by position.
LOG_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph", "sync_dist")
REDUCTIONS: dict[str, Callable[[Sequence[Any]], Any]] = {"sum": sum, "max": max, "min": min}

Watched = tuple[Any, Callable[[Any], bool]]  # an object or a dict, and which of its names or keys


class Logged(NamedTuple):
    name: str
    value: Any  # None for a metric
    metric: int | None
    options: dict[str, Any]
    weight: float | None


@dataclass
class Effects:
    samples: int
    weight: float = 0  # of its loss
    outputs: Any = None
    logged: list[Logged] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    updates: dict[int, Update] = field(default_factory=dict)

    def overwritten(self) -> str | None:
        """An attribute that a later batch could have read, had they not been computed side by side."""
        return next((str(path[-1]) for path, kind, _ in self.changes if kind != "extend"), None)


@contextmanager
def shadowed(owner: object, name: str, value: Any) -> Iterator[None]:
    """For that one object."""
    fields = vars(owner)
    earlier = {name: fields[name]} if name in fields else {}
    fields[name] = value
    try:
        yield
    finally:
        fields.pop(name, None)
        fields.update(earlier)


def watched_rates(optimizers: Sequence[Any], schedulers: Sequence[Any]) -> list[Watched]:
    """A training step may also set the learning rate."""
    groups: list[Watched] = [(each, "param_groups".__eq__) for each in optimizers]
    return groups + [(each, "optimizer".__ne__) for each in schedulers]


def reduction_of(options: dict[str, Any]) -> str:
    given = options.get("reduce_fx", "mean")
    return str(getattr(given, "__name__", given)).lower()


class Recorder:
    def __init__(self, module: nn.Module, watched: list[Watched]) -> None:
        self._module, self._watched = module, watched
        values = [each for owner, _ in watched for each in attributes.contents_of(owner).values()]
        self._constant = {id(each) for each in values if attributes.is_large(each)}
        self.scan()

    def scan(self) -> None:
        """For metrics, which the program may add as it goes."""
        loose = [
            each
            for name, each in vars(self._module).items()
            if name not in attributes.MODULE_FIELDS and id(each) not in self._constant
        ]
        found = {id(each): each for each in metrics_in([self._module, *loose])}
        self.trackers = [Tracker(each) for each in found.values()]
        self._indices = {key: index for index, key in enumerate(found)}

    @contextmanager
    def record(self, samples: int | None) -> Iterator[Effects]:
        """They are undone when the block ends."""
        effects = Effects(samples or 1)

        def log(name: str, value: Any, *options: Any, **keywords: Any) -> None:
            named = dict(zip(LOG_OPTIONS, options, strict=False)) | keywords
            effects.logged.append(self._capture(name, value, named))

        is_compiled = getattr(self._module, "_compiler_ctx", None) is not None
        with shadowed(self._module, "log", cast(Any, torch.compiler.disable)(log) if is_compiled else log):
            snapshots = [Snapshot(owner, is_watched, self._constant) for owner, is_watched in self._watched]
            for tracker in self.trackers:
                tracker.begin()
            try:
                yield effects
            finally:
                effects.updates = metric_updates.undo_all(self.trackers)
                effects.changes = [
                    change for index, each in enumerate(snapshots) for change in each.undo((index,))
                ]

    def _capture(self, name: str, value: Any, options: dict[str, Any]) -> Logged:
        options.pop("sync_dist_group", None)
        if is_metric(value):
            if id(value) not in self._indices:
                raise Refused(
                    f"log: the Metric for {name!r} must be an attribute of the module, from before the epoch"
                )
            return Logged(name, None, self._indices[id(value)], options, None)
        weight = denominator(value)
        value = value.detach().clone().squeeze() if torch.is_tensor(value) else value
        return Logged(name, value, None, options, weight)

    def replay(self, passes: Sequence[Effects], log: Callable[..., None]) -> Any:
        """As if one pass had had all their batches. Returns its outputs."""
        sizes = [each.samples for each in passes]
        attributes.replay([owner for owner, _ in self._watched], [each.changes for each in passes])
        metric_updates.replay_all(self.trackers, [each.updates for each in passes], sizes)

        calls: dict[tuple[str, int], list[tuple[Logged, int]]] = {}
        for effects in passes:
            seen: Counter[str] = Counter()
            for logged in effects.logged:
                calls.setdefault((logged.name, seen[logged.name]), []).append((logged, effects.samples))
                seen[logged.name] += 1
        for (name, _), each in calls.items():
            value, options = self._merge(each)
            log(name, value, **options)

        given = [each for each in passes if each.outputs is not None]
        if not given:
            return None
        return combine_outputs(
            [each.outputs for each in given],
            [each.samples for each in given],
            [each.weight for each in given],
        )

    def _merge(self, calls: list[tuple[Logged, int]]) -> tuple[Any, dict[str, Any]]:
        first, values = calls[0][0], [each.value for each, _ in calls]
        sizes = [each.options.get("batch_size") or samples for each, samples in calls]
        options = first.options | ({"batch_size": sum(sizes)} if first.options.get("batch_size") else {})
        if first.metric is not None:
            return self.trackers[first.metric].metric, options
        if not all(map(is_scalar, values)):  # the framework says what is wrong with it
            return first.value, options
        if reduce := REDUCTIONS.get(reduction_of(options)):
            return reduce(values), options
        weights = [
            size if each.weight is None else each.weight for (each, _), size in zip(calls, sizes, strict=True)
        ]
        return weighted_mean(values, weights), options
