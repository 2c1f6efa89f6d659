"""Keeps Ctrl-C out of a driver's bookkeeping, so that a notebook can go on after one."""

import _signal  # type: ignore[import-not-found]  # signal.getsignal, but ten times as fast
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any


class InterruptGuard:
    """Stands in front of SIGINT's handler. While the main thread has the lock, the signal is put off."""

    def __init__(self, lock: Any, call_soon: Callable[[Callable[[], None]], None]) -> None:
        self._lock, self._call_soon = lock, call_soon
        self._seen: Any = None  # the handler as of the latest check

    def check(self) -> None:
        """Before the lock is taken. A notebook sets the handler anew for each cell."""
        handler = _signal.getsignal(_signal.SIGINT)
        if handler is not self._seen and threading.current_thread() is threading.main_thread():
            self._seen = handler
            if callable(handler) and not (isinstance(handler, Guarded) and handler.guard is self):
                self._seen = Guarded(self, handler)
                signal.signal(signal.SIGINT, self._seen)

    def remove(self) -> None:
        handler = signal.getsignal(signal.SIGINT)
        if isinstance(handler, Guarded) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler.original)

    def puts_off(self) -> bool:
        if not self._lock._is_owned():
            return False
        self._call_soon(lambda: signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT))
        return True


class Guarded:
    def __init__(self, guard: InterruptGuard, original: Callable[[int, FrameType | None], Any]) -> None:
        self.guard, self.original = guard, original

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not self.guard.puts_off():
            self.original(number, frame)
