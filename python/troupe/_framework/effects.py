"""What a module's step leaves behind: its outputs, its logs, and its changes to attributes and metrics."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from .._loop import transfers
from ..errors import Refused
from . import attributes, metric_updates
from .attributes import Change, Loss, Snapshot
from .combining import combine_outputs, is_scalar, loss_in, weighted_mean
from .counts import Counts
from .inspection import accumulators, is_users
from .loss_terms import Divisor, Kind, divisor_of, shares_of
from .metric_updates import BATCH_VALUE, Tracker, Update, is_metric, metrics_in

# Those of Lightning's `log` that come before `batch_size`, and so may be given by position.
LOG_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph", "sync_dist")
REDUCTIONS: dict[str, Callable[[Sequence[Any]], Any]] = {"sum": sum, "max": max, "min": min}

Watched = tuple[Any, Callable[[Any], bool]]  # an object or a dict, and which of its names or keys


class Logged(NamedTuple):
    name: str
    value: Any  # None for a metric
    metric: int | None  # or that whose `forward` gave the value
    options: dict[str, Any]
    divisor: Divisor | None
    download: torch.Tensor | None = None  # of a value on a GPU

    @property
    def on_host(self) -> Any:
        return self.value if self.download is None else self.download


@dataclass
class Effects:
    samples: int
    loss: Any = None  # as a number, once the pass has ended, if it has set an attribute
    divisor: Divisor | None = None  # of its loss
    outputs: Any = None
    logged: list[Logged] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    updates: dict[int, Update] = field(default_factory=dict)
    awaits_downloads: bool = False  # so what follows from their values is left to `settle`
    losses: list[tuple[torch.Tensor, Divisor, int]] = field(default_factory=list)  # with the logs before each

    def note_loss(self, loss: torch.Tensor, divisor: Divisor) -> None:
        self.loss, self.divisor = transfers.download(loss), divisor
        self.losses.append((self.loss, divisor, len(self.logged)))
        self.awaits_downloads |= not loss.is_cpu

    def settle(self) -> None:
        """Once the pass has ended. After the step's vote it costs no wait."""
        if self.awaits_downloads:
            transfers.wait()
            self.changes, self.awaits_downloads = attributes.confirmed(self.changes), False
        for loss, divisor, count in self.losses:  # a step may log one without its graph, as `loss.item()`
            for index, each in enumerate(self.logged[:count]):
                if not each.divisor and is_scalar(each.value) and is_same_number(each.on_host, loss):
                    self.logged[index] = each._replace(divisor=divisor)
        if self.losses:
            self.losses = []
            self.loss = self.loss.item() if self.overwritten() else None

    def overwritten(self) -> str | None:
        """An attribute that a later batch could have read, had they not been computed side by side."""
        self.settle()
        return next((str(path[-1]) for path, kind, _ in self.changes if kind != "extend"), None)


def is_same_number(one: Any, other: torch.Tensor) -> bool:
    return float(one) == other.item() or (math.isnan(one) and math.isnan(other.item()))


def merged(values: Sequence[Any], divisors: Sequence[Divisor | None], samples: Sequence[int]) -> Any:
    """The number that one pass over all the batches would have given."""
    known = [each for each in divisors if each]
    if len(known) < len(values):
        return weighted_mean(values, samples)
    return sum(values) if known[0].kind == Kind.SUM else weighted_mean(values, shares_of(known, samples))


def losses_of(passes: Sequence[Effects]) -> list[Loss]:
    """Empty unless each has one."""
    divisors = [each.divisor for each in passes if each.divisor and each.loss is not None]
    if not divisors or len(divisors) < len(passes):
        return []
    shares = shares_of(divisors, [each.samples for each in passes])
    return [Loss(each.loss, each.samples, share) for each, share in zip(passes, shares, strict=True)]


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


def watched_counters(module: nn.Module) -> list[Watched]:
    """Of the submodules that the program has written. Their other attributes are caches or activations."""
    kinds = ((each, cast(type, type(each))) for each in module.modules() if each is not module)
    own = ((each, accumulators(kind)) for each, kind in kinds if is_users(kind) and not is_metric(each))
    return [(each, names.__contains__) for each, names in own if names]


def log_options(in_order: Sequence[Any], by_name: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(LOG_OPTIONS, in_order, strict=False)) | by_name


def reduction_of(options: dict[str, Any]) -> str:
    given = options.get("reduce_fx", "mean")
    return str(getattr(given, "__name__", given)).lower()


class Recorder:
    def __init__(self, module: nn.Module, watched: list[Watched], logs_on_host: bool = False) -> None:
        """With `logs_on_host`, a value that was logged on a GPU is replayed from the host's copy."""
        self._logs_on_host = logs_on_host
        self._module, self._watched = module, watched + watched_counters(module)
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
    def record(self, samples: int | None, counts: Counts | None = None) -> Iterator[Effects]:
        """They are undone when the block ends. `counts` are those of the pass's Weighing."""
        effects, counts = Effects(samples or 1), counts or Counts()

        def log(name: str, value: Any, *options: Any, **keywords: Any) -> None:
            logged = self._capture(name, value, log_options(options, keywords), effects.samples, counts)
            effects.logged.append(logged)
            effects.awaits_downloads |= logged.download is not None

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
                effects.awaits_downloads |= any(each.kind == "set if" for each in effects.changes)
                if not effects.awaits_downloads:
                    effects.settle()

    def _capture(
        self, name: str, value: Any, options: dict[str, Any], samples: int, counts: Counts
    ) -> Logged:
        options.pop("sync_dist_group", None)
        if is_metric(value):
            if id(value) not in self._indices:
                raise Refused(
                    f"log: the Metric for {name!r} must be an attribute of the module, from before the epoch"
                )
            return Logged(name, None, self._indices[id(value)], options, None)
        divisor = divisor_of(value, samples, counts)
        metric = next((index for index, each in enumerate(self.trackers) if each.has_given(value)), None)
        value = value.detach().clone().squeeze() if torch.is_tensor(value) else value
        download = transfers.download(value) if transfers.is_on_gpu(value) and is_scalar(value) else None
        return Logged(name, value, metric, options, divisor, download)

    def replay(self, passes: Sequence[Effects], log: Callable[..., None]) -> Any:
        """As if one pass had had all their batches. Returns its outputs."""
        sizes = [each.samples for each in passes]
        for effects in passes:
            effects.settle()
        attributes.replay(
            [owner for owner, _ in self._watched], [each.changes for each in passes], losses_of(passes)
        )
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
        return self._merge_outputs(given) if given else None

    def _merge_outputs(self, passes: list[Effects]) -> Any:
        sizes, divisors = [each.samples for each in passes], [each.divisor for each in passes if each.divisor]
        weights = shares_of(divisors, sizes) if len(divisors) == len(passes) else sizes
        outputs = combine_outputs([each.outputs for each in passes], sizes, weights)
        if not (divisors and divisors[0].kind == Kind.SUM and loss_in(outputs) is not None):
            return outputs
        loss = sum(cast(Any, loss_in(each.outputs)) for each in passes if each.divisor)
        return loss if torch.is_tensor(outputs) else {**outputs, "loss": loss}

    def _merge(self, calls: list[tuple[Logged, int]]) -> tuple[Any, dict[str, Any]]:
        first = calls[0][0]
        values = [each.on_host if self._logs_on_host else each.value for each, _ in calls]
        sizes = [each.options.get("batch_size") or samples for each, samples in calls]
        options = first.options | ({"batch_size": sum(sizes)} if first.options.get("batch_size") else {})
        if first.metric is not None:
            metric = self.trackers[first.metric].metric
            if first.value is None or len(calls) > 1:
                return metric if first.value is None else vars(metric)[BATCH_VALUE], options
        if not all(map(is_scalar, values)):  # the framework says what is wrong with it
            return first.value, options
        if reduce := REDUCTIONS.get(reduction_of(options)):
            return reduce(values), options
        return merged(values, [each.divisor for each, _ in calls], sizes), options
