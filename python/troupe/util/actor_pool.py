"""Shares work among a fixed set of actors, one call to each at a time."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .._remote.objects import get, wait
from ..errors import Refused

Function = Callable[[Any, Any], Any]  # of an actor and a value; it returns a reference


class ActorPool:
    def __init__(self, actors: Iterable[Any]) -> None:
        self._idle = deque(actors)
        self._unsent: deque[tuple[Function, Any]] = deque()
        self._busy: dict[Any, Any] = {}  # actors, by the references of their calls, in the order of those

    def map(self, fn: Function, values: Iterable[Any]) -> Iterator[Any]:
        """The results of `fn(actor, value)`, in the values' order."""
        self._start(fn, values)
        return self._results(self.get_next)

    def map_unordered(self, fn: Function, values: Iterable[Any]) -> Iterator[Any]:
        self._start(fn, values)
        return self._results(self.get_next_unordered)

    def _start(self, fn: Function, values: Iterable[Any]) -> None:
        while self.has_next():  # the results of earlier submissions are dropped, as in Ray
            with contextlib.suppress(Exception):
                self.get_next_unordered()
        for value in values:
            self.submit(fn, value)

    def _results(self, take: Callable[[], Any]) -> Iterator[Any]:
        while self.has_next():
            yield take()

    def submit(self, fn: Function, value: Any) -> None:
        self._unsent.append((fn, value))
        self._send()

    def _send(self) -> None:
        while self._idle and self._unsent:
            fn, value = self._unsent.popleft()
            ref = fn(self._idle[0], value)
            ref = ref[0] if isinstance(ref, list) else ref
            self._busy[ref] = self._idle.popleft()

    def has_next(self) -> bool:
        return bool(self._busy)

    def get_next(self, timeout: float | None = None, ignore_if_timedout: bool = False) -> Any:
        return self._take([next(iter(self._busy))] if self._busy else [], timeout, ignore_if_timedout)

    def get_next_unordered(self, timeout: float | None = None, ignore_if_timedout: bool = False) -> Any:
        return self._take(list(self._busy), timeout, ignore_if_timedout)

    def _take(self, refs: list[Any], timeout: float | None, drops_late: bool) -> Any:
        if not refs:
            raise StopIteration("the pool has no more results")
        ready, _ = wait(refs, timeout=timeout)
        if ready or drops_late:
            ref = (ready or refs)[0]
            self._idle.append(self._busy.pop(ref))
            self._send()
        if not ready:
            raise TimeoutError(f"the pool has no result after {timeout} s")
        return get(ready[0])

    def has_free(self) -> bool:
        return bool(self._idle) and not self._unsent

    def pop_idle(self) -> Any:
        return self._idle.pop() if self.has_free() else None

    def push(self, actor: Any) -> None:
        if actor in self._idle or actor in self._busy.values():
            raise Refused("the actor already belongs to the pool")
        self._idle.append(actor)
        self._send()
