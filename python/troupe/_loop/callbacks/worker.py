"""What a Loop's Python callbacks get as `trainer`."""

from array import array
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from .. import serialization
from ..unkept import SCHEDULERS
from .host import Host
from .job_host import WITH_GRADIENT

T = TypeVar("T")

# Lightning's options of `log` that change nothing here.
IGNORED_OPTIONS = ("prog_bar", "logger", "on_step", "sync_dist", "batch_size", "rank_zero_only")
STEP_HOOKS = ("on_train_batch_start", *WITH_GRADIENT, "on_train_batch_end")


class Worker:
    """One worker's view of the job, with the names of Lightning's Trainer where it has them."""

    __slots__ = ("_epochs", "_host", "lightning_module", "validating")
    accumulate_grad_batches = 1
    datamodule = logger = progress_bar_callback = None
    loggers = ()
    sanity_checking = False

    def __init__(self, host: Host) -> None:
        models = host.parts.given.models
        self.lightning_module = models[0] if len(models) == 1 else models
        self.validating = False
        self._host = host
        self._epochs: int | None = None  # of this section

    def _own_callbacks(self) -> list[Any]:
        """They come between the program's objects and the plugins."""
        return []

    # Reading

    @property
    def rank(self) -> int:
        return self._host.rank()

    global_rank = rank

    @property
    def local_rank(self) -> int:
        """Among the workers on its node. It is not the index of its GPU, which `device` has."""
        return min(self._host.parts.group.local_rank, self.rank)

    @property
    def is_global_zero(self) -> bool:
        return self.rank == 0

    @property
    def world_size(self) -> int:
        return self._host.world_size()

    @property
    def device(self) -> torch.device:
        return self._host.parts.group.device

    @property
    def current_epoch(self) -> int:
        return self._host.epoch()

    @property
    def global_step(self) -> int:
        """The updates made so far."""
        call = self._host.call
        return self._host.step() - bool(call and call.hook in STEP_HOOKS[:-1])

    @property
    def training(self) -> bool:
        return not self.validating

    @property
    def samples(self) -> int:
        """This worker's in the step. With none, it has joined."""
        return self._host.samples()

    @property
    def max_epochs(self) -> int | None:
        return self._epochs

    @property
    def max_steps(self) -> int:
        return int(self._host.parts.launch.setting("trainer.max_steps") or -1)

    @property
    def num_training_batches(self) -> float:
        """The steps in an epoch, which is infinite if the loader has no length."""
        steps = self._host.parts.state.reader.steps_per_pass()
        return float("inf") if steps is None else steps

    @property
    def estimated_stepping_batches(self) -> float:
        steps = self.num_training_batches * self._epochs if self._epochs else float("inf")
        return min(steps, self.max_steps) if self.max_steps > 0 else steps

    @property
    def callback_metrics(self) -> dict[str, torch.Tensor]:
        """The latest of all that was logged, and of "loss" and "lr"."""
        metrics = self._host.progress.metrics
        return {name: torch.tensor(each.value, dtype=torch.float64) for name, each in metrics.items()}

    logged_metrics = callback_metrics

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return list(self._host.parts.state.optimizers.all)

    @property
    def lr_scheduler_configs(self) -> list[SimpleNamespace]:
        return [
            SimpleNamespace(scheduler=each, name=None, reduce_on_plateau=isinstance(each, ReduceLROnPlateau))
            for each in self._host.parts.state.keep.objects()
            if isinstance(each, SCHEDULERS)
        ]

    @property
    def strategy(self) -> SimpleNamespace:
        return SimpleNamespace(
            root_device=self.device,
            optimizers=self.optimizers,
            barrier=lambda name=None: self.barrier(),
            broadcast=self.broadcast,
            all_gather=lambda tensor, group=None, sync_grads=False: torch.stack(self.all_gather(tensor)),
        )

    # Asking. Any one worker may.

    def log(self, name: str, value: Any, **options: Any) -> None:
        """Makes a `metric` event, with the mean over the workers that log that name."""
        call = self._host.call
        for option, given in options.items():
            is_harmless = option == "on_epoch" and not (given and call and call.hook in STEP_HOOKS)
            if not (is_harmless or option in IGNORED_OPTIONS or (option, given) == ("reduce_fx", "mean")):
                self._host.fail(
                    f"under a Loop, log does not take {option}={given!r}; reduce the values first"
                )
        self._host.log(name, value)

    def request_stop(self) -> None:
        """The step under way is finished, and the Loop begins no other."""
        self._host.request_stop()

    @property
    def should_stop(self) -> bool:
        return self._host.progress.is_stopping or self._host.progress.requests.stop

    @should_stop.setter
    def should_stop(self, wanted: bool) -> None:
        if wanted:
            self.request_stop()
        else:
            self._host.progress.requests.stop = False

    def request_checkpoint(self) -> None:
        self._host.request_checkpoint()

    def set_learning_rate(self, rate: float) -> None:
        """Replaces the first group's starting rate. Other groups and the schedule keep their proportions."""
        self._host.set_learning_rate(float(rate))

    def save_weights(self, name: str) -> None:
        """Writes the parameters and the buffers into the results, as safetensors."""
        self._host.save_weights(name)

    def write_file(self, name: str, contents: bytes) -> None:
        self._host.write_file(name, contents)

    # Together. Every worker makes the same calls in the same hook.

    def barrier(self) -> None:
        self._host.barrier()

    def all_reduce(self, values: list[float], reduction: str = "sum") -> list[float]:
        """`reduction` is "sum", "mean", "min" or "max"."""
        numbers = array("d", values)
        self._host.all_reduce(memoryview(numbers).cast("B"), reduction)
        return list(numbers)

    def broadcast(self, value: T, src: int = 0) -> T:
        """Returns the value of rank `src`, which travels as a pickle."""
        copy: T = serialization.loads(self._host.from_root(serialization.dumps(value), src), self.device)
        return copy

    def all_gather(self, value: T) -> list[T]:
        parts = self._host.all_gather("all_gather", serialization.dumps(value))
        return [serialization.loads(part, self.device) for part in parts]

    def read_gradient(self, name: str) -> torch.Tensor:
        """A copy of that parameter's, at every stage."""
        return self._host.gradient(name)

    def gradient_norm(self, name: str | None = None) -> float:
        """The L2 norm of that parameter's, or of the whole model's, at every stage."""
        return self._host.gradient_norm(name)
