"""What a Trainer's hooks get as `trainer`."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar

from .._framework.effects import REDUCTIONS, log_options, reduction_of
from .._framework.metric_updates import is_metric
from .._loop import serialization
from .._loop.callbacks import worker
from .._loop.callbacks.host import Host
from .._loop.callbacks.kinds import PythonCallback
from .epoch_values import EpochValues

if TYPE_CHECKING:
    from .loaders import Loaders
    from .plan import Plan

T = TypeVar("T")


def stage_of(hook: str | None) -> str | None:
    if hook in worker.STEP_HOOKS:
        return "train"
    return "validation" if "validation_batch" in (hook or "") else None


class Worker(worker.Worker):
    """One worker's view of the job, with the names of Lightning's Trainer where it has them."""

    def __init__(
        self, host: Host, plan: "Plan", loaders: "Loaders", make_callbacks: Callable[["Worker"], list[Any]]
    ) -> None:
        super().__init__(host)
        self._plan, self._loaders, self._make_callbacks = plan, loaders, make_callbacks
        self._values = EpochValues()  # that callbacks have logged
        self.datamodule = plan.task.datamodule
        self.precision: str = host.parts.launch.setting("trainer.precision")

    def _own_callbacks(self) -> list[Any]:
        ends = SimpleNamespace(
            on_train_epoch_end=lambda trainer, module: self._end("train"),
            on_validation_epoch_end=lambda trainer, module: self._end("validation"),
            state_dict=self._values.state_dict,
            load_state_dict=self._values.load_state_dict,
        )
        return [
            *self._make_callbacks(self),
            *[PythonCallback(ends, self)] * bool(self._host.parts.given.callbacks),
        ]

    def _end(self, stage: str) -> None:
        self._values.end(self._host.log, stage)
        self._values.reset_metrics(stage)

    @property
    def max_epochs(self) -> int | None:
        epochs: int | None = self._host.parts.launch.setting("trainer.max_epochs")
        return epochs

    @property
    def num_training_batches(self) -> float:
        return self._loaders.steps_per_epoch

    @property
    def estimated_stepping_batches(self) -> float:
        return self._loaders.total_steps

    @property
    def num_val_batches(self) -> list[int]:
        return [] if self._loaders.val is None else [len(self._loaders.val)]

    def log(self, name: str, value: Any, *in_order: Any, **options: Any) -> None:
        """Makes a `metric` event, with the options of Lightning's `self.log`.

        It is the mean over the workers that log it. With `sync_dist`, all must, and `reduce_fx` applies.
        """
        options = log_options(in_order, options)
        stage = stage_of(self._host.call.hook if self._host.call else None)
        if (
            options.get("sync_dist")
            and reduction_of(options) in REDUCTIONS
            and stage != "validation"
            and not is_metric(value)
        ):
            value = self.all_reduce([float(value)], reduction_of(options))[0]
        self._values.log(self._host.log, stage, self._host.samples() or 1, name, value, options)

    # What a module has collected is whole on every worker, and so counts once.

    def _is_whole(self, parts: list[bytearray]) -> bool:
        call = self._host.call
        return bool(call and call.title == "callback module") and parts.count(parts[0]) == len(parts)

    def all_gather(self, value: T) -> list[T]:
        parts = self._host.all_gather("all_gather", serialization.dumps(value))
        return [
            serialization.loads(part, self.device) for part in (parts[:1] if self._is_whole(parts) else parts)
        ]

    def all_reduce(self, values: list[float], reduction: str = "sum") -> list[float]:
        """`reduction` is "sum", "mean", "min" or "max"."""
        if self._is_whole(self._host.all_gather("all_reduce", repr(list(map(float, values))).encode())):
            return list(map(float, values))
        return super().all_reduce(values, reduction)
