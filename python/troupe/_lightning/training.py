"""Takes Lightning's fit loop through a Loop's epochs and steps.

One of Lightning's batches is one of the loader's for each worker that the job can have.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from .._framework.loop import FrameworkLoop
from .._framework.whole_batch import WholeBatch, step_samples
from .._loop.parts import Arguments
from .._loop.source import SplitLoader
from ..errors import Refused
from .hooks import BatchHooks
from .internals import Deferred, Internals
from .loaders import StandIn, of_size
from .optimization import Automatic, Manual
from .state import TrainerState

if TYPE_CHECKING:
    from .job import Job


class Training:
    def __init__(self, job: "Job", internals: Internals, batches_per_step: int | None) -> None:
        self._job, self._internals, self._trainer = job, internals, internals.trainer
        self._given_size = batches_per_step
        self.size = batches_per_step or job.most_workers  # the loader's batches in one of Lightning's
        self._loader: StandIn | None = None
        self._counts: dict[str, Any] | None = None  # for the batch at which this worker comes in
        self._has_run_out = False
        self.has_validated = False  # in this epoch

    # Data

    def stand_in(self, loader: Any) -> StandIn:
        if self._job.loop:
            self._job.loop.replace_loader(loader)
        self._loader = StandIn(loader, self._batches, 1 if isinstance(loader, SplitLoader) else self.size)
        return self._loader

    def _batches(self, _: StandIn) -> Iterator[Deferred]:
        while True:
            if self._counts:  # Lightning has just set them to those of an epoch's start
                self._internals.set_counts(self._counts)
            yield Deferred(self._begin_batch)

    def _begin_batch(self) -> Any:
        loop, trainer = self._loop, self._trainer
        if trainer.optimizers != self._optimizers:
            raise Refused(
                "the Trainer's optimizers were replaced during fit, which a worker that joins or resumes "
                "would miss; return them all from configure_optimizers, and step them by manual optimization"
            )
        self._counts, self.state.is_in_batch = None, True
        if not loop.begin_step() or not self._is_full(0):
            trainer.should_stop |= loop.iteration.must_stop()
            self._has_run_out = not trainer.should_stop
            raise StopIteration

        limit = trainer.limit_train_batches if isinstance(trainer.limit_train_batches, int) else math.inf
        is_sized = trainer.num_training_batches < math.inf
        is_last = self._internals.batches_begun + 1 >= min(limit, trainer.num_training_batches)
        if is_last or not (is_sized or self._is_full(1)):
            self._internals.mark_last_batch()

        self._job.follow_rank(is_between_batches=True)
        prepare = functools.partial(self._internals.prepare, dataloader_idx=0)
        whole = WholeBatch(loop, prepare) if self._hooks.reads_batch else None
        self.optimization.whole = whole
        return whole.batch if whole else of_size(step_samples(loop))

    def _is_full(self, ahead: int) -> bool:
        """With drop_last, one process would drop the batch of all the workers if it were short."""
        assert self._loader is not None
        upcoming = self._loop.iteration.upcoming or []
        must_fill = self._loader.drops_last and not isinstance(self._loader.loader, SplitLoader)
        return len(upcoming) > ahead and len(upcoming[ahead]) >= (self.size if must_fill else 1)

    # The fit loop

    def run(self, run_fit_loop: Callable[[], None]) -> None:
        loop = self._loop = self._join()
        self._optimizers = list(self._trainer.optimizers)
        if loop.has_trained:
            loop.end_training()
            self.state.go_to_end()
        else:
            self._go_to_position(loop)
            self._hooks = BatchHooks(self._internals, "train")
            kind = Automatic if self._internals.module.automatic_optimization else Manual
            self.optimization = kind(self._job, self._internals, loop, self._hooks)
            with ExitStack() as undo:
                self._internals.wrap_epochs(undo, self._begin_epoch, self._end_epoch)
                self._internals.wrap_validation(undo, self._end_validation)
                run_fit_loop()
            self._job.flush_logs()
            loop.end_training()
        self._job.follow_rank()

    def _go_to_position(self, loop: FrameworkLoop) -> None:
        if (target := loop.iteration.target) and (loaded := self.state.loaded):
            self.state.epoch = loaded["epoch"]
            self._internals.reload_as_the_job_did(loaded["fields"])
            self._internals.go_to_epoch(loaded["epoch"])
            self._internals.set_counts(loaded["counts"])
            is_in_epoch = target.place != "end" and (target.step > 0 or self._trainer.ckpt_path)
            self._counts = loaded["counts"] if is_in_epoch else None
        elif start := self._job.extension.after_start(loop):
            self._internals.go_to_epoch(start[0])
            self._counts = self._internals.count_steps(loop.group.step, start[1])

    def _join(self) -> FrameworkLoop:
        was_measured = self._loader is not None  # as by estimated_stepping_batches
        self._internals.set_up_training_data()
        if self._loader is None:
            raise Refused("fit has no training batches, so there is nothing for troupe's workers to do")

        trainer, loader = self._trainer, self._loader.loader
        is_split = isinstance(loader, SplitLoader)
        self.state = self._job.state = TrainerState(self._internals, self._job.logs)
        keep = {
            f"scheduler {index}": each.scheduler for index, each in enumerate(trainer.lr_scheduler_configs)
        }
        keep |= {"lightning": self.state}
        size = 1 if is_split else self._given_size
        given = Arguments(self._internals.module, trainer.optimizers, loader, size, keep, self._job.callbacks)
        loop = self._job.join(given)

        if not is_split and loop.batches_per_step != self.size:
            if was_measured:
                raise Refused(
                    f"the checkpoint has steps of {loop.batches_per_step} batches, but this job has counted "
                    f"its own for {self.size}; pass Strategy(batches_per_step={loop.batches_per_step})"
                )
            self.size = loop.batches_per_step
            self._internals.set_up_training_data(is_again=True)
        if loop.state.gradients.are_partitioned:
            plugin, gradients = trainer.precision_plugin, loop.state.gradients
            vars(plugin)["clip_grad_by_norm"] = lambda each, limit: loop.clip_grad_norm_(
                plugin.main_params(each), limit
            )
            vars(plugin)["clip_grad_by_value"] = lambda _, limit: gradients.clip_value(limit)
        if trainer.num_training_batches == math.inf:
            loop.state.reader.look_ahead()
        return loop

    def _begin_epoch(self, begin: Callable[[], None]) -> None:
        loop = self._loop
        if loop.origin == "start" and not loop.has_begun:
            loop.iteration.start = self._internals.epoch, loop.iteration.start[1]
        if not loop.begin_epoch():
            raise StopIteration
        self.state.epoch = self._internals.epoch
        self._has_run_out = self.has_validated = False
        begin()
        self.optimization.recorder.scan()

    def _end_validation(self, end: Callable[[], Any]) -> Any:
        self._loop.iteration.hooks.end_scoring()
        return end()

    def _end_epoch(self, end: Callable[[], None]) -> None:
        if self._job.extension.validates_every_epoch and not self.has_validated:
            self._internals.validate()
        is_whole = self._has_run_out or self._internals.has_ended_batches()
        self._loop.end_steps(is_whole)
        self.state.is_in_batch = False
        end()
        self.state.epoch += is_whole
        self._loop.iteration.hooks.end_epoch()
