"""self.log: reduces what the workers log, over their samples and over the epoch."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .passes import Attempt

if TYPE_CHECKING:
    from ..worker import Worker

REDUCTIONS: dict[Any, str] = {
    torch.mean: "mean",
    torch.sum: "sum",
    torch.min: "min",
    torch.max: "max",
    "avg": "mean",
}
REDUCTIONS |= {name: name for name in ("mean", "sum", "min", "max")} | {sum: "sum", min: "min", max: "max"}
IN_TRAINING = (
    "training_step",
    "on_train_batch_start",
    "on_train_batch_end",
    "on_after_backward",
    "on_before_optimizer_step",
)
IN_VALIDATION = ("validation_step", "on_validation_batch_start", "on_validation_batch_end")


class Kind(NamedTuple):
    name: str
    reduction: str
    is_training: bool
    on_step: bool
    on_epoch: bool
    metric: str  # the submodule, if it is a torchmetrics Metric


Entry = tuple[Kind, Any, float]  # with its value and its weight
Totals = dict[Kind, tuple[float, float]]  # a sum or an extreme, and its weight


def add(totals: Totals, kind: Kind, total: float, weight: float) -> None:
    if kind in totals:
        earlier, held = totals[kind]
        total = {"min": min, "max": max}.get(kind.reduction, sum)((earlier, total))
        weight += held
    totals[kind] = total, weight


def result(kind: Kind, total: float, weight: float) -> float:
    return total / weight if kind.reduction == "mean" else total


def is_metric(value: object) -> bool:
    return isinstance(value, torch.nn.Module) and hasattr(value, "dist_sync_fn")


class Metrics:
    """The first callback. Workers pool their entries after each batch, so losing one loses none."""

    def __init__(self, worker: "Worker") -> None:
        self.worker = worker
        self.of_passes: list[Entry] = []
        self.of_hooks: list[Entry] = []
        self.attempt: Attempt | None = None  # whose passes those are
        self.samples = 1  # of the latest pass
        self.spent: list[Any] = []

        # The same on every worker.
        self.kinds: list[Kind] = []
        self.of_epoch: Totals = {}
        self.of_step: dict[str, float] = {}

        self.metrics = {
            id(each): name for name, each in worker.lightning_module.named_modules() if is_metric(each)
        }
        for name in self.metrics.values():
            metric = worker.lightning_module.get_submodule(name)
            metric.reset()
            metric.distributed_available_fn = lambda: worker._handle is not None
            metric.dist_sync_fn = lambda tensor, group=None: worker.all_gather(tensor)

    def state_dict(self) -> dict[str, Any]:
        totals = [(tuple(kind), total) for kind, total in self.of_epoch.items()]
        return {"kinds": list(map(tuple, self.kinds)), "of_epoch": totals, "of_step": self.of_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.kinds, self.of_step = [Kind(*kind) for kind in state["kinds"]], state["of_step"]
        self.of_epoch = {Kind(*kind): total for kind, total in state["of_epoch"]}

    def begin_pass(self, attempt: Attempt, samples: int) -> None:
        if attempt != self.attempt:
            self.attempt, self.of_passes = attempt, []
        self.samples = samples

    def logged_in_pass(self, name: str, since: int) -> Any:
        return next((value for kind, value, _ in self.of_passes[since:] if kind.name == name), None)

    def record(
        self,
        name: str,
        value: Any,
        on_step: bool | None,
        on_epoch: bool | None,
        reduce: Any,
        samples: int | None,
        is_collective: bool,
    ) -> None:
        reduction = REDUCTIONS.get(reduce.lower() if isinstance(reduce, str) else reduce)
        if reduction is None:
            raise ValueError(f"log({name!r}): reduce_fx must be mean, sum, min or max")
        if is_metric(value) and id(value) not in self.metrics:
            raise ValueError(f"log({name!r}): a Metric must be an attribute of the module")
        if not is_metric(value) and (
            isinstance(value, (dict, list, str)) or math.prod(getattr(value, "shape", ())) != 1
        ):
            raise ValueError(f"log({name!r}): expected one number, found {value!r}")

        place = self.worker._place
        if place not in IN_TRAINING + IN_VALIDATION:
            number = self._conclude(value) if is_metric(value) else float(value)
            self._emit(
                name,
                self._reduce(number, reduction, samples)
                if is_collective and not is_metric(value)
                else number,
            )
            return

        trains = place in IN_TRAINING
        on_step, on_epoch = (
            trains if on_step is None else on_step,
            not trains if on_epoch is None else on_epoch,
        )
        kind = Kind(name, reduction, trains, on_step, on_epoch, self.metrics.get(id(value), ""))
        if kind.metric:
            value = value._forward_cache if on_step else 0
        value = (
            value.detach().clone() if torch.is_tensor(value) else float(value)
        )  # a GPU need not be waited for

        if self.worker._handle is None:
            self.of_passes.append((kind, value, self.samples if samples is None else samples))
            return
        if on_step:
            number = self._reduce(float(value), reduction, samples) if is_collective else float(value)
            self._emit(f"{name}_step" if on_epoch else name, number)
        if on_epoch or kind.metric:  # every worker must learn of a Metric, to reset it
            self.of_hooks.append(
                (kind._replace(on_step=False), value, self.samples if samples is None else samples)
            )

    def _reduce(self, value: float, reduction: str, samples: int | None) -> float:
        if reduction != "mean":
            return self.worker.all_reduce([value], reduction)[0]
        total, weight = self.worker.all_reduce([value * (samples or 1), samples or 1])
        return total / weight

    def _emit(self, name: str, value: float) -> None:
        self.worker._call("log", name.encode(), value)

    def _conclude(self, metric: Any) -> float:
        metric._computed = None  # so that every worker takes part in its collectives
        value = float(metric.compute())
        self.spent.append(metric)
        return value

    def reset_spent(self) -> None:
        """Once the epoch's other hooks have had their chance to compute them."""
        while self.spent:
            self.spent.pop().reset()

    def _pool(self) -> Totals:
        """One all-reduce, unless there are extremes or some worker has a new name."""
        ours: Totals = {}
        is_current = self.attempt == Attempt.of(self.worker)
        for kind, value, weight in (self.of_passes if is_current else []) + self.of_hooks:
            add(ours, kind, float(value) * (weight if kind.reduction == "mean" else 1), weight)

        def sums() -> list[float]:
            news = float(any(kind not in self.kinds for kind in ours))
            return self.worker.all_reduce([news, *(x for kind in self.kinds for x in ours.get(kind, (0, 0)))])

        pooled = sums()
        if pooled[0] > 0:
            self.kinds = sorted(
                {*self.kinds, *(kind for kinds in self.worker.all_gather(list(ours)) for kind in kinds)}
            )
            pooled = sums()

        totals = {
            kind: (pooled[2 * i + 1], pooled[2 * i + 2])
            for i, kind in enumerate(self.kinds)
            if pooled[2 * i + 2] > 0
        }
        for kind, (_, weight) in totals.items():
            if kind.reduction in ("min", "max"):
                neutral = math.inf if kind.reduction == "min" else -math.inf
                totals[kind] = (
                    self.worker.all_reduce([ours.get(kind, (neutral,))[0]], kind.reduction)[0],
                    weight,
                )
        self.of_passes, self.of_hooks = [], []
        return totals

    def _end_batch(self) -> None:
        totals, self.of_step = self._pool(), {}
        for kind, total in totals.items():
            if kind.on_epoch:
                add(self.of_epoch, kind, *total)
            if kind.on_step:
                self.of_step[f"{kind.name}_step" if kind.on_epoch else kind.name] = result(kind, *total)
        for name, value in self.of_step.items():
            self._emit(name, value)

    def _end_epoch(self, is_training: bool) -> None:
        self._end_batch()
        module = self.worker.lightning_module
        self.spent += [
            module.get_submodule(kind.metric)
            for kind in self.kinds
            if kind.metric and kind.is_training == is_training
        ]
        for kind in [kind for kind in self.of_epoch if kind.is_training == is_training]:
            total = self.of_epoch.pop(kind)
            value = self._conclude(module.get_submodule(kind.metric)) if kind.metric else result(kind, *total)
            self._emit(kind.name, value)
            if kind.on_step:
                self._emit(f"{kind.name}_epoch", value)

    def on_after_backward(self, trainer: object, module: object) -> None:
        self._end_batch()

    def on_validation_batch_end(self, trainer: object, module: object) -> None:
        self._end_batch()

    def on_validation_epoch_end(self, trainer: object, module: object) -> None:
        self._end_epoch(is_training=False)

    def on_train_epoch_end(self, trainer: object, module: object) -> None:
        self._end_epoch(is_training=True)
