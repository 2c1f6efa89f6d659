"""This worker's part in the job of one `fit`, which lasts through any `test` or `predict` after it."""

from typing import Any

from .._framework import setup
from .._framework.loop import FrameworkLoop
from .._loop.group import set_logging_rank
from .._loop.launch import Launch
from .._loop.parts import Arguments
from .._loop.shutdown import Shutdown
from .internals import Internals
from .logs import Logs


class Extension:
    """What troupe.Trainer adds to a Strategy's job."""

    validates_every_epoch = False  # also one that is cut short, which Lightning may not validate

    def before_join(self, given: Arguments, schedulers: list[Any]) -> None:
        """It may add to `given`, and change the module and the optimizers."""

    def after_start(self, loop: FrameworkLoop) -> tuple[int, int] | None:
        """In a job that has restored nothing. Returns the epoch and its step, if it starts later."""
        return None


class Job:
    def __init__(
        self, internals: Internals, shutdown: Shutdown, callbacks: Any, extension: Extension
    ) -> None:
        self._internals, self.shutdown = internals, shutdown
        self.callbacks, self.extension = callbacks, extension  # the Loop's
        self.state: Any = None  # the Trainer's, once it trains
        self.launch: Launch = shutdown.launch
        self.most_workers = self.launch.workers()[1]
        self.loop: FrameworkLoop | None = None
        self.logs = Logs(internals, is_writer=setup.rank_before_joining() == 0)
        self._shows_progress = setup.rank_before_joining() == 0

    def join(self, given: Arguments) -> FrameworkLoop:
        setup.setup_of_process().end()
        schedulers = [each.scheduler for each in self._internals.trainer.lr_scheduler_configs]
        self.extension.before_join(given, schedulers)
        loop = FrameworkLoop(given, self.shutdown)
        self.loop, loop.group.on_new_rank = loop, self.follow_rank
        loop.group.moves_batches = not self._internals.has_transfer_hooks()
        self.logs.is_writer &= loop.origin == "start"
        self.follow_rank()
        return loop

    @property
    def rank(self) -> int:
        return self.loop.shown_rank if self.loop else setup.rank_before_joining()

    def follow_rank(self, is_between_batches: bool = False) -> None:
        set_logging_rank(rank := self.rank)
        self.logs.is_writer &= rank == 0
        trainer = self._internals.trainer
        if (
            is_between_batches
            and (bar := trainer.progress_bar_callback)
            and self._shows_progress != (rank == 0)
        ):
            self._shows_progress = rank == 0
            bar.enable() if rank == 0 else bar.disable()
            bar.on_train_start(trainer, self._internals.module)
            bar.on_train_epoch_start(trainer, self._internals.module)

    def flush_logs(self) -> None:
        if self.loop:
            self.logs.flush(self.loop)
