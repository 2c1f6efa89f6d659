"""Lightning's own Trainer, on workers that can be lost. docs/lightning.md is the manual.

trainer = lightning.Trainer(strategy=troupe.lightning.Strategy())
"""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from ._command import PathLike
from ._framework import setup
from ._framework.changed_state import relocated
from ._framework.data_hooks import DataHookView
from ._framework.effects import shadowed
from ._framework.loop import FrameworkLoop, evaluation_only
from ._launch import most_workers
from ._lightning import package
from ._lightning.evaluating import Evaluating
from ._lightning.hooks import check_program
from ._lightning.internals import Deferred, Internals
from ._lightning.job import Extension, Job
from ._lightning.launcher import Launcher
from ._lightning.loaders import StandIn
from ._lightning.training import Training
from ._loop import cuda
from ._loop.group import set_logging_rank
from ._loop.launch import Launch
from ._loop.parts import check_count
from ._loop.shutdown import Shutdown, end_earlier_job
from ._settings import job_of
from ._uncaught import TICKET
from .callback import split_callbacks

if TYPE_CHECKING:
    from lightning.pytorch.strategies import Strategy as Base
else:
    Base = object  # until it is known which of Lightning's two packages the program uses

T = TypeVar("T")


class StrategyMixin(Base):
    """Keywords are the job file's keys, as for troupe.Loop.

    With `workers` or `cluster`, and no launcher, `fit` starts its own workers. `batches_per_step` is how many
    of the loader's batches make one of Lightning's, by default the job's largest number of workers.
    """

    def __init__(
        self,
        *,
        batches_per_step: int | None = None,
        callbacks: Any = (),
        cluster: PathLike | None = None,
        out: PathLike | None = None,
        resume: PathLike | None = None,
        **keys: Any,
    ) -> None:
        self.__class__ = package.with_bases(type(self), package.imported_names())
        super().__init__()
        if batches_per_step is not None:
            check_count("batches_per_step", batches_per_step, least=1)
        self._objects, plugins = split_callbacks(callbacks)
        self._keys = keys | ({"callbacks": plugins} if plugins else {})
        job = job_of(self._keys, "Strategy", {})
        self._batches_per_step, self._out, self._resume = batches_per_step, out, resume
        self._attached: Shutdown | None = None  # in a job that troupe.Trainer or the launcher has started
        self._extension = Extension()

        self._job: Job | None = None
        self._training: Training | None = None  # during `fit`
        self._evaluating: Evaluating | None = None
        self._undo = ExitStack()  # of what is changed in Lightning for one call
        self._data_hooks = DataHookView()
        self._has_reduced = False  # in this hook
        self._layer_sync: Any = None  # Lightning sets it, for sync_batchnorm
        starts_workers = cluster or most_workers(job) > 1
        self._own_launcher = Launcher(self, job, cluster, out, resume) if starts_workers else None
        self._follow_logging_rank()

    def __reduce_ex__(self, _: Any) -> Any:
        unused = {
            "_job": None,
            "_training": None,
            "_evaluating": None,
            "_data_hooks": DataHookView(),
            "_internals": None,
        }
        return package.new_strategy, package.recipe_of(type(self)), self.__getstate__() | unused

    @property
    def accelerator(self) -> Any:
        return self._accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        """The Trainer sets it, which shows whose Trainer that is."""
        self._accelerator = accelerator
        if found := package.package_of(accelerator):
            self.__class__ = package.with_bases(type(self), (found.__name__,))

    @property
    def launcher(self) -> Any:
        return None if TICKET in os.environ else self._own_launcher

    @property
    def loop(self) -> FrameworkLoop | None:
        """From the start of training until the program ends, or trains again."""
        return self._job.loop if self._job and self._job.loop and self._job.loop.is_open else None

    # Where this worker stands

    @property
    def _rank(self) -> int:
        if self._own_launcher and self._own_launcher.result:
            return 1
        return self._job.rank if self._job else setup.rank_before_joining()

    def _follow_logging_rank(self) -> None:
        set_logging_rank(self._rank)

    @property
    def _is_in_pass(self) -> bool:
        return bool(self.loop and (self.loop.passes.current or not self.loop.group.is_hidden))

    @property
    def is_global_zero(self) -> bool:
        return self._rank == 0

    @property
    def global_rank(self) -> int:
        return self._data_hooks.rank(self._rank)

    @property
    def local_rank(self) -> int:
        """Lightning calls `prepare_data` where this and `node_rank` are 0."""
        is_first = self.is_global_zero if self.loop else setup.setup_of_process().is_first_on_node
        return 0 if is_first else max(1, setup.local_rank())

    @property
    def world_size(self) -> int:
        """The job's largest. But a result that was reduced or gathered outside a pass is one worker's."""
        if self.loop and self._is_in_pass and self.loop.group.least == self.loop.group.most:
            return dist.get_world_size()
        return 1 if self._has_reduced or not self._training else self._data_hooks.size(self._training.size)

    @property
    def root_device(self) -> torch.device:
        if self._job:
            return self._job.launch.device
        return cuda.device_at(setup.local_rank()) if self._device_type == "cuda" else torch.device("cpu")

    @property
    def _device_type(self) -> str:
        return "cuda" if type(self.accelerator).__name__ == "CUDAAccelerator" else "cpu"

    # The beginning and the end of `fit`, `validate`, `test` or `predict`

    def setup_environment(self) -> None:
        assert self.lightning_module
        internals = self._internals = Internals(self.lightning_module.trainer)
        check_program(internals)
        self._follow_logging_rank()
        if self.launcher:
            self.launcher.prepare(internals, self._undo)
        elif internals.trainer.state.fn == "fit":
            self._attach(internals)
        elif self._attached:
            self._job = Job(internals, self._attached, self._objects, self._extension)
        elif self._job and self.loop:
            self._job.logs.hold_rows(self._undo, lambda: self._is_in_pass)

        self._follow_logging_rank()
        internals.wrap_every_run(self._undo, self._log_metrics)
        self._write_predictions_once(internals)
        super().setup_environment()

    def _attach(self, internals: Internals) -> None:
        if not (shutdown := self._attached):
            end_earlier_job()
            keys = {"device": self._device_type} | self._keys
            shutdown = Shutdown(Launch(keys, self._out, self._resume))
        job = self._job = Job(internals, shutdown, self._objects, self._extension)
        training = self._training = Training(job, internals, self._batches_per_step)

        def run(run_fit_loop: Callable[[], None]) -> None:
            job.logs.hold_rows(self._undo, lambda: self._is_in_pass)
            training.run(run_fit_loop)

        internals.wrap_fit(self._undo, run, lambda make: internals.as_one_loader(make(), training.size))

    def _write_predictions_once(self, internals: Internals) -> None:
        """Every worker has them all."""

        def on_rank_zero(write: Callable[..., None], *arguments: Any) -> None:
            if self.is_global_zero:
                write(*arguments)

        for callback in internals.trainer.callbacks:
            if isinstance(callback, internals.package.callbacks.BasePredictionWriter):
                for name in "write_on_batch_end", "write_on_epoch_end":
                    write = functools.partial(on_rank_zero, getattr(callback, name))
                    self._undo.enter_context(shadowed(callback, name, write))

    def _log_metrics(
        self, log: Callable[..., None], metrics: dict[str, Any], step: int | None = None
    ) -> None:
        self._has_reduced = False
        if self.loop:
            self.loop.record_metrics(metrics)
        log(metrics, step)

    def model_to_device(self) -> None:
        assert self.model is not None
        self.model.to(self.root_device)
        if self._layer_sync and self._internals.trainer.state.fn == "fit":
            self._layer_sync.apply(self.model)

    def on_exception(self, exception: BaseException) -> None:
        """With no launcher, there is no other worker to wait for."""
        if self._job and self._job.launch.is_alone:
            self._job.flush_logs()
            self._job.shutdown.after_exception(exception)

    def teardown(self) -> None:
        if self._job and not self._is_interrupted:
            self._job.flush_logs()
        self._undo.close()
        self._training = self._evaluating = None
        super().teardown()

    @property
    def _is_interrupted(self) -> bool:
        return bool(self._internals.trainer.state.status == "interrupted")

    @property
    def _peers(self) -> FrameworkLoop | None:
        """After an exception the other workers are somewhere else."""
        return None if self._is_interrupted else self.loop

    # Batches

    def process_dataloader(self, dataloader: Any) -> Any:
        if self._internals.trainer.training and self._training:
            return self._training.stand_in(dataloader)
        return StandIn(dataloader, self._evaluation_batches) if self._training or self.loop else dataloader

    def _evaluation_batches(self, stand_in: StandIn) -> Iterator[Any]:
        """The sanity check comes before the workers have joined, so each makes it alone."""
        if self.loop and not self._evaluating:
            self._evaluating = Evaluating(self._internals, self.loop)
        yield from self._evaluating.batches(stand_in) if self._evaluating else stand_in.loader

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        self._has_reduced = False
        if isinstance(batch, Deferred):
            return batch.take()
        return super().batch_to_device(batch, device, dataloader_idx)

    # Training

    def training_step(self, *arguments: Any, **_: Any) -> Any:
        assert self._training
        self._has_reduced = False
        return self._training.optimization.training_step(*arguments)

    def backward(
        self, closure_loss: torch.Tensor, optimizer: Any, *arguments: Any, **keywords: Any
    ) -> torch.Tensor:
        assert self._training
        return self._training.optimization.backward(closure_loss, optimizer, *arguments, **keywords)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **keywords: Any
    ) -> Any:
        """The closure has the passes, so it must end before the workers begin their shares of the update."""
        step = optimizer.step

        def step_after(closure: Callable[[], Any] = lambda: None, **options: Any) -> Any:
            result = closure()
            if self.loop:  # a GradScaler leaves a fused optimizer to unscale
                scale = getattr(optimizer, "grad_scale", None)
                self.loop.iteration.clip(1.0 if scale is None else scale)
            step(**options)
            return result

        with shadowed(optimizer, "step", functools.wraps(step)(step_after)):
            return super().optimizer_step(optimizer, closure, model, **keywords)

    # Evaluation

    def on_validation_start(self) -> None:
        if self._training:
            self._training.has_validated = True
        if self.loop and self._job:
            self._job.flush_logs()
            self.loop.iteration.hooks.end_step()
            self.loop.iteration.hooks.begin_validation()

    def _evaluation_step(self, alone: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        return self._evaluating.step(*arguments) if self._evaluating else alone(*arguments, **keywords)

    def validation_step(self, *arguments: Any, **keywords: Any) -> Any:
        return self._evaluation_step(super().validation_step, arguments, keywords)

    def test_step(self, *arguments: Any, **keywords: Any) -> Any:
        return self._evaluation_step(super().test_step, arguments, keywords)

    def predict_step(self, *arguments: Any, **keywords: Any) -> Any:
        return self._evaluation_step(super().predict_step, arguments, keywords)

    def on_validation_end(self) -> None:
        evaluating, self._evaluating = self._evaluating, None
        if evaluating and self.loop:
            evaluating.evaluation.record(self._internals.trainer.callback_metrics.get("val_loss"))
            self.loop.iteration.hooks.catch_up_with_program()

    # Collectives. Outside a pass every worker has the whole result, so there is nothing to combine.

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not (self._is_in_pass and torch.is_tensor(tensor)):
            self._has_reduced |= not is_called_by_lightning()
            return tensor
        if reduce_op is None or isinstance(reduce_op, str):
            reduce_op = getattr(dist.ReduceOp, (reduce_op or "sum").upper().replace("MEAN", "AVG"))
        dist.all_reduce(tensor, reduce_op)
        return tensor

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        if not self._is_in_pass:
            self._has_reduced = True
            return (tensor if sync_grads else tensor.detach())[None]
        from torch.distributed.nn.functional import all_gather

        with torch.set_grad_enabled(sync_grads and torch.is_grad_enabled()):
            return torch.stack(all_gather(tensor.contiguous()))  # type: ignore[no-untyped-call]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if not self._peers:
            return decision
        decisions = self._peers.all_gather("reduce_boolean_decision", bool(decision))
        return False not in decisions if all else True in decisions

    def broadcast(self, obj: T, src: int = 0) -> T:
        if sys._getframe(1).f_code.co_name == "log_dir" and self.loop:  # which programs read on rank 0 alone
            return obj
        if not (loop := self._peers):
            return setup.setup_of_process().broadcast(obj)
        if self._is_in_pass:
            dist.broadcast_object_list(objects := [obj], src)
            return objects[0]
        found = loop.from_first("broadcast", lambda: loop.group.rank >= src, lambda: (obj, os.getcwd()))
        value: T = relocated(*found, os.getcwd()) if found else obj
        return value

    def barrier(self, name: str | None = None) -> None:
        """A newcomer makes its loaders later than the others did."""
        if str(name).endswith("_dataloader()"):
            return
        if name == "run-stage" and self._job and not self._job.loop and not self._training:
            self._job.join(evaluation_only(self._internals.module, self._objects))
        if self._peers:
            self._peers.all_gather("barrier", None)
        elif not self._is_interrupted:
            setup.setup_of_process().broadcast(None)

    # Lightning's checkpoints

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if (unwrapped := getattr(optimizer, "optimizer", None)) in self.optimizers:
            optimizer = unwrapped
        return self._peers.optimizer_state_dict(optimizer) if self._peers else optimizer.state_dict()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        save = functools.partial(super().save_checkpoint, checkpoint, filepath, storage_options)
        self._peers.on_main("save_checkpoint", save) if self._peers else save()

    def remove_checkpoint(self, filepath: Any) -> None:
        """An earlier rank 0 may have left it on another node."""
        remove = functools.partial(super().remove_checkpoint, filepath)
        self._peers.on_main("remove_checkpoint", remove) if self._peers else remove()
        with suppress(OSError):
            os.unlink(filepath)

    def load_checkpoint(self, checkpoint_path: Any, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        if self._peers and "://" not in str(checkpoint_path):
            self._peers.fetch(checkpoint_path)
        return super().load_checkpoint(checkpoint_path, *arguments, **keywords)


if TYPE_CHECKING:
    Strategy = StrategyMixin
else:  # a subclass of Lightning's from the start, as LightningCLI requires
    Strategy = package.with_bases(StrategyMixin, package.imported_names())


def is_called_by_lightning() -> bool:
    return str(sys._getframe(2).f_globals["__name__"]).startswith(package.NAMES)
