"""What hooks get as `trainer`, and a LightningModule as `self.trainer`."""

import pickle
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.utils._pytree import tree_map

from ._bundle import Plan
from ._executor import abi
from ._optimizer import Optimization
from ._task import Task
from .errors import Error

if TYPE_CHECKING:
    from ._executor.metrics import Metrics

T = TypeVar("T")


class Worker:
    """One worker's view of the job, with the names of Lightning's Trainer where it has them."""

    accumulate_grad_batches = 1
    logger = None
    progress_bar_callback = None
    sanity_checking = False

    def __init__(self, plan: Plan, task: Task) -> None:
        self.lightning_module = task.module
        self.datamodule = task.datamodule
        self.device = torch.device("cpu")
        self.loggers: list[object] = []
        self.max_epochs = plan.max_epochs
        self.max_steps = plan.max_steps or -1
        if plan.steps_per_epoch or plan.val_batches:  # in `setup`, the data is not known yet
            self.estimated_stepping_batches = plan.total_steps
            self.num_training_batches = plan.steps_per_epoch
            self.num_val_batches = [plan.val_batches]
        self.precision = plan.precision
        self.validating = False

        self._is_lightning = task.is_lightning
        self._scene = abi.Scene(world_size=plan.workers)
        self._handle: abi.Handle | None = None  # in a hook
        self._place = ""  # the hook or the step that is running
        self._optimization: Optimization | None = None
        self._metrics: Metrics | None = None
        self._wants_stop = False

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"troupe's trainer has no {name!r} here; see help(troupe.Worker)")

    def __setattr__(self, name: str, value: object) -> None:
        is_ours = name.startswith("_") or name in ("should_stop", "device", "validating")
        if not is_ours and "_wants_stop" in vars(self):
            raise AttributeError(f"setting trainer.{name} during a job is not supported")
        super().__setattr__(name, value)

    def _call(self, function: str, *arguments: object) -> Any:
        if self._handle is None:
            raise Error(
                f"trainer.{function} is for hooks, which all workers run; {self._place or 'this'} is not one"
            )
        return self._handle.call(function, *arguments)

    @contextmanager
    def _attached(self) -> Iterator[None]:
        """Stands in for Lightning's Trainer, and for its self.log."""
        module = self.lightning_module
        with ExitStack() as undo:
            if self._is_lightning:
                undo.callback(setattr, module, "trainer", vars(module).get("_trainer"))
                undo.callback(delattr, module, "log")
                module.trainer, module.log = self, self.log
            if self.datamodule is not None:
                undo.callback(setattr, self.datamodule, "trainer", getattr(self.datamodule, "trainer", None))
                self.datamodule.trainer = self
            yield

    # Reading

    @property
    def rank(self) -> int:
        return int(self._scene.rank)

    global_rank = rank

    @property
    def is_global_zero(self) -> bool:
        return self.rank == 0

    @property
    def world_size(self) -> int:
        return int(self._scene.world_size)

    @property
    def current_epoch(self) -> int:
        return int(self._scene.epoch)

    @property
    def global_step(self) -> int:
        """The updates made so far."""
        return int(self._scene.step)

    @property
    def training(self) -> bool:
        return not self.validating

    @property
    def samples(self) -> int:
        """This worker's in the step. With none, it has joined."""
        return int(self._call("samples"))

    @property
    def callback_metrics(self) -> dict[str, torch.Tensor]:
        """The latest of all that was logged, and of "loss", "lr", "grad_norm" and "val_loss"."""
        figures = abi.figures() | (self._metrics.of_step if self._metrics else {})
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in figures.items()}

    logged_metrics = callback_metrics

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        """Changes to its param_groups count from the next update. Its state is troupe's, and not here."""
        return [self._optimization.optimizer] if self._optimization else []

    @property
    def lr_scheduler_configs(self) -> list[Any]:
        return list(self._optimization.schedules) if self._optimization else []

    @property
    def strategy(self) -> SimpleNamespace:
        """What a LightningModule's own methods reach for."""
        return SimpleNamespace(
            root_device=self.device,
            optimizers=self.optimizers,
            _lightning_optimizers=self.optimizers,
            barrier=lambda name=None: self.barrier(),
            broadcast=self.broadcast,
            all_gather=lambda tensor, group=None, sync_grads=False: torch.stack(self.all_gather(tensor)),
        )

    # Asking. Any one worker may.

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: object = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """Lightning's self.log. It makes a `metric` event.

        A step's values are always reduced over the workers. A hook's are averaged over those that log them,
        or with `sync_dist`, which all must then call, reduced by `reduce_fx`.
        """
        if self._metrics is None:
            raise Error("log is for steps and hooks")
        self._metrics.record(
            name, value, on_step, on_epoch, reduce_fx, batch_size, sync_dist and not rank_zero_only
        )

    def request_stop(self) -> None:
        """The step under way is finished, none begins another, and the job succeeds."""
        self._wants_stop = True

    @property
    def should_stop(self) -> bool:
        return self._wants_stop

    @should_stop.setter
    def should_stop(self, wanted: bool) -> None:
        self._wants_stop = bool(wanted)

    def request_checkpoint(self) -> None:
        self._call("request_checkpoint")

    def set_learning_rate(self, rate: float) -> None:
        """Replaces the first group's starting rate. Other groups and the schedule keep their proportions."""
        self._call("set_learning_rate", rate)

    def save_weights(self, name: str) -> None:
        """Writes a file like model.safetensors into the results."""
        self._call("save_weights", name.encode())

    def write_file(self, name: str, contents: bytes) -> None:
        self._call("write_file", name.encode(), contents, len(contents))

    # Together. Every worker makes the same calls in the same hook.

    def barrier(self) -> None:
        self._call("barrier")

    def all_reduce(self, values: list[float], reduction: str = "sum") -> list[float]:
        """`reduction` is "sum", "mean", "min" or "max"."""
        array = abi.doubles(values)
        self._call("all_reduce", array, len(values), abi.REDUCTIONS[reduction])
        return list(array)

    def broadcast(self, value: T, src: int = 0) -> T:
        """Returns the value of rank `src`, which travels as a pickle."""
        on_host = tree_map(lambda leaf: leaf.detach().cpu() if torch.is_tensor(leaf) else leaf, value)
        packed = pickle.dumps(on_host) if self.rank == src else b""
        size = int(self.all_reduce([len(packed)])[0])
        if size == 0:  # a newcomer that catches up is alone
            return value
        array = abi.characters(packed, size)
        self._call("broadcast", array, size, src)
        copy: T = tree_map(
            lambda leaf: leaf.to(self.device) if torch.is_tensor(leaf) else leaf, pickle.loads(array)
        )
        return copy

    def all_gather(self, value: T) -> list[T]:
        return [self.broadcast(value, rank) for rank in range(self.world_size)]
