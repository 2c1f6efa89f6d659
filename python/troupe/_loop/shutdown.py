"""Ends a program's part in its job, at the latest when it exits."""

import atexit
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import NoReturn

from .. import _engine
from .._uncaught import uncaught_exception, with_places
from ..errors import GroupChanged, Refused
from .launch import Launch


def exit_at_once(status: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def exit_as_lost(problem: BaseException) -> NoReturn:
    """The program is not at fault. If every worker has it, the job goes back to its checkpoint."""
    print(f"troupe: this worker starts again, since {problem}", file=sys.stderr)
    exit_at_once(1)


def end_earlier_job() -> None:
    if earlier := Shutdown.current:
        if not earlier.launch.is_alone:
            raise Refused(
                "a job has one Loop, or one call that trains, such as fit or lr_find; run any further "
                "training as a job of its own, or give one Loop all models and optimizers as lists"
            )
        earlier.run()


class Shutdown:
    """A process has one at a time."""

    current: "Shutdown | None" = None

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.finish: Callable[[], None] = lambda: None  # the program's last operations
        self.cleanups = ExitStack()
        self.cleanups.callback(launch.close)
        self.end: Callable[[BaseException | None], None] = lambda _: None  # after those, or in their place
        self.describe = with_places
        self.is_pass_void: Callable[[], bool] = lambda: False  # so it may raise over values that are wrong
        self.is_exiting = False
        self._pid, self._earlier_exception = os.getpid(), uncaught_exception()
        Shutdown.current = self
        atexit.register(self._at_exit)
        try:
            launch.start_device()
        except BaseException as problem:
            self.run(problem)
            raise

    def run(self, problem: BaseException | None = None) -> None:
        if Shutdown.current is not self or os.getpid() != self._pid:
            return
        Shutdown.current = None
        atexit.unregister(self._at_exit)
        try:
            if not problem and _engine.is_attached():
                self.finish()
            is_lost = isinstance(problem, GroupChanged) or (
                isinstance(problem, Exception) and self.is_pass_void()
            )
            self.end(problem)
            if problem and is_lost and not self.launch.is_alone:
                exit_as_lost(problem)
            if problem:
                self._report(problem)
        except BaseException as late:
            self.end(late)
            self._report(late)
            raise
        finally:
            self.cleanups.close()

    def after_exception(self, problem: BaseException) -> None:
        """That a framework has caught. Under a launcher the exit reports it, after its traceback."""
        if self.launch.is_alone:
            self.run(None if isinstance(problem, SystemExit) else problem)

    def _report(self, problem: BaseException) -> None:
        is_refusal = isinstance(problem, Refused)
        _engine.fail(str(problem) if is_refusal else self.describe(problem), is_refusal)

    def _at_exit(self) -> None:
        """An exception here would not change the exit status, so this exits by itself."""
        problem, self.is_exiting = uncaught_exception(), True
        try:
            self.run(None if problem is self._earlier_exception else problem)
        except BaseException as late:
            if not isinstance(late, SystemExit):
                traceback.print_exception(late)
            exit_at_once(late.code if isinstance(late, SystemExit) and isinstance(late.code, int) else 1)
