"""Barriers and broadcasts before the workers have joined, while a framework prepares data and models.

There is no group yet, so they are answered on each node by the worker that came first, through files. Those
stay, and answer newcomers too.
"""

import fcntl
import functools
import os
import pickle
import time
from pathlib import Path
from typing import TypeVar

from .._uncaught import TICKET

T = TypeVar("T")

HEAD_START_S = 60  # for local rank 0, which may still be importing
POLL_S = 0.02


def number(variable: str) -> int:
    return int(os.environ.get(variable, 0)) if TICKET in os.environ else 0


def local_rank() -> int:
    return number("TROUPE_LOCAL_RANK")


def is_newcomer() -> bool:
    return number("TROUPE_NEWCOMER") > 0


def joins_survivors() -> bool:
    return number("TROUPE_SURVIVORS") > 0


def most_workers() -> int:
    return number("TROUPE_MAX_WORKERS") or 1


def rank_before_joining() -> int:
    """It is 0 only in the process that will be rank 0 of a job that is just starting."""
    return max(number("RANK"), is_newcomer())


class Setup:
    def __init__(self) -> None:
        self._calls = 0
        self._folder = Path(os.environ["TROUPE_SCRATCH"], "setup") if TICKET in os.environ else None
        self.is_first_on_node = True
        if not self._folder:
            return

        self._folder.mkdir(parents=True, exist_ok=True)
        lock, deadline = self._folder / "lock", time.monotonic() + HEAD_START_S
        while local_rank() > 0 and not is_newcomer() and time.monotonic() < deadline:
            if lock.exists() and lock.stat().st_size:
                break
            time.sleep(POLL_S)
        self._lock = lock.open("ab", buffering=0)
        self.is_first_on_node = self._is_ours_to_answer(self._folder / "0")

    def _is_ours_to_answer(self, answer: Path) -> bool:
        """Waits for it, or for the lock, which a worker holds until it joins or dies."""
        while not answer.exists():
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(POLL_S)
                continue
            self._lock.write(b"+")
            return not answer.exists()
        return False

    def broadcast(self, value: T) -> T:
        if not self._folder:
            return value
        answer, self._calls = self._folder / str(self._calls), self._calls + 1
        if not self._is_ours_to_answer(answer):
            theirs: T = pickle.loads(answer.read_bytes())
            return theirs
        answer.with_suffix(".draft").write_bytes(pickle.dumps(value))
        answer.with_suffix(".draft").replace(answer)
        return value

    def end(self) -> None:
        if self._folder:
            fcntl.flock(self._lock, fcntl.LOCK_UN)
        self._folder = None


@functools.cache
def setup_of_process() -> Setup:
    return Setup()
