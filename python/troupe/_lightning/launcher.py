"""Starts the workers for `Strategy(workers=N)`, and brings what they have trained back to the caller.

The caller then goes through `fit` itself, with their result in place of the fit loop. So its module, its
optimizers and its callbacks are set up as they would be after training in one process.
"""

import copy
import functools
import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import _launch
from .._command import PathLike
from .._framework.changed_state import relocated
from .._framework.effects import shadowed
from .._loop.shutdown import Shutdown
from .._settings import Keys
from .hooks import check_program
from .internals import Internals
from .logs import Logs
from .state import TrainerState

if TYPE_CHECKING:
    from ..lightning import Strategy


def fit_on_worker(trainer: Any, arguments: tuple[Any, ...], folder: str, shutdown: Shutdown) -> Any:
    """On a cluster, what the caller would have written below its folder goes below the job's."""
    for owner in trainer, *trainer.loggers, *trainer.callbacks:
        paths = {name: each for name, each in vars(owner).items() if isinstance(each, (str, Path))}
        vars(owner).update(relocated(paths, folder, os.getcwd()))

    strategy = trainer.strategy
    strategy._attached = shutdown
    trainer.fit(*arguments)
    result = {
        "state_dict": strategy.lightning_module_state_dict(),
        "optimizer_states": [strategy.optimizer_state(each) for each in trainer.optimizers],
        "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
        "trainer": strategy._job.state.state_dict(),
    }
    return result if trainer.is_global_zero else None


class Launcher:
    is_interactive_compatible = True

    def __init__(
        self,
        strategy: "Strategy",
        keys: Keys,
        cluster: PathLike | None,
        out: PathLike | None,
        resume: PathLike | None,
    ) -> None:
        self._strategy, self._keys, self._cluster = strategy, keys, cluster
        self._out, self._resume = out, resume
        self.out: Path | None = None  # of the latest `fit`
        self.result: Any = None  # while the caller goes through `fit`
        self._logs: Logs | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_logs": None}

    def kill(self, signum: int) -> None:
        """Its job has ended by the time that Lightning handles signals."""

    def launch(self, function: Callable[..., Any], *arguments: Any, trainer: Any) -> Any:
        """Anything but `fit` runs in this process."""
        if trainer.state.fn != "fit":
            return function(*arguments)

        check_program(internals := Internals(trainer))
        for logger in filter(internals.writes_files, trainer.loggers):
            logger.version  # noqa: B018  # which it chooses now, for the workers too
        name = type(arguments[0]).__name__.lower()
        job = {"name": name, "device": self._strategy._device_type, **copy.deepcopy(self._keys)}
        call = functools.partial(fit_on_worker, trainer, arguments, os.getcwd())
        claim_out = functools.partial(self._claim_out, name)
        self.result = _launch.run_call(call, (), job, claim_out, self._cluster, self._resume)
        try:
            assert self.out
            if (self.out / "files").exists():
                shutil.copytree(self.out / "files", ".", dirs_exist_ok=True)
            with shadowed(trainer, "num_sanity_val_steps", 0):
                return function(*arguments)
        finally:
            self.result = None
            self._strategy._follow_logging_rank()

    def _claim_out(self, name: str) -> Path:
        self.out = _launch.choose_folder(self._out, self.out, name, "fit")
        return self.out

    def prepare(self, internals: Internals, undo: ExitStack) -> None:
        """For one call in this process. Its loggers go on from the workers' rows."""
        if self.result:
            internals.wrap_fit(undo, lambda _: self._take_result(internals), lambda make: make())
        elif self._logs:
            self._logs.take_over()

    def _take_result(self, internals: Internals) -> None:
        strategy, result = self._strategy, self.result
        strategy.load_model_state_dict(result)
        strategy.load_optimizer_state_dict(result)
        for config, state in zip(
            internals.trainer.lr_scheduler_configs, result["lr_schedulers"], strict=True
        ):
            config.scheduler.load_state_dict(state)

        self._logs = Logs(internals, is_writer=False)
        trainer_state = TrainerState(internals, self._logs)
        trainer_state.load_state_dict(result["trainer"])
        trainer_state.go_to_end()
