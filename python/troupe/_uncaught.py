"""A program's uncaught exception, and telling its job of one that comes before it has attached.

That is where most programs open their data. The job can then try another node, as it would later on.
"""

import atexit
import os
import sys
import traceback

TICKET = "TROUPE_WORKER"
FRAMES_REPORTED = 3


def with_places(problem: BaseException) -> str:
    frames = traceback.extract_tb(problem.__traceback__)[-FRAMES_REPORTED:]
    places = ", from ".join(f"{os.path.basename(each.filename)}:{each.lineno}" for each in reversed(frames))
    return f"{type(problem).__name__}: {problem} (at {places})"


def uncaught_exception() -> BaseException | None:
    """Python has set it by the time that atexit runs."""
    return getattr(sys, "last_value", None)


def _report(ticket: str, pid: int) -> None:
    problem = uncaught_exception()
    if isinstance(problem, Exception) and os.getpid() == pid:
        from . import _engine

        _engine.fail_unattached(ticket, with_places(problem).encode(errors="replace").decode())


def report_until_attached() -> None:
    if ticket := os.environ.get(TICKET):
        atexit.register(_report, ticket, os.getpid())


def stop_reporting() -> None:
    atexit.unregister(_report)
