"""A queue that tasks and actors can share. Its items are in an actor."""

import asyncio
from collections.abc import Awaitable, Iterable
from queue import Empty, Full
from typing import Any

from .._remote import api

__all__ = ["Empty", "Full", "Queue"]


async def within(timeout: float | None, action: Awaitable[Any], otherwise: type[Exception]) -> Any:
    """What can be done at once is done, even with no time."""
    try:
        async with asyncio.timeout(timeout):
            return await action
    except TimeoutError:
        raise otherwise from None


class Items:
    def __init__(self, maxsize: int) -> None:
        self._queue: asyncio.Queue[Any] = asyncio.Queue(maxsize)

    def size(self) -> int:
        return self._queue.qsize()

    async def put(self, item: Any, timeout: float | None) -> None:
        await within(timeout, self._queue.put(item), Full)

    async def get(self, timeout: float | None) -> Any:
        return await within(timeout, self._queue.get(), Empty)

    def put_all(self, items: list[Any]) -> None:
        if 0 < self._queue.maxsize < self.size() + len(items):
            raise Full
        for item in items:
            self._queue.put_nowait(item)

    def get_many(self, count: int) -> list[Any]:
        if count > self.size():
            raise Empty
        return [self._queue.get_nowait() for _ in range(count)]


class Queue:
    def __init__(self, maxsize: int = 0, actor_options: dict[str, Any] | None = None) -> None:
        self.maxsize, self.actor = maxsize, api.remote(Items, **actor_options or {}).remote(maxsize)

    def size(self) -> int:
        return int(api.get(self.actor.size.remote()))

    qsize = __len__ = size

    def empty(self) -> bool:
        return self.size() == 0

    def full(self) -> bool:
        return 0 < self.maxsize <= self.size()

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        api.get(self.actor.put.remote(item, timeout if block else 0))

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        return api.get(self.actor.get.remote(timeout if block else 0))

    async def put_async(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        await self.actor.put.remote(item, timeout if block else 0)

    async def get_async(self, block: bool = True, timeout: float | None = None) -> Any:
        return await self.actor.get.remote(timeout if block else 0)

    def put_nowait(self, item: Any) -> None:
        self.put(item, block=False)

    def get_nowait(self) -> Any:
        return self.get(block=False)

    def put_nowait_batch(self, items: Iterable[Any]) -> None:
        api.get(self.actor.put_all.remote(list(items)))

    def get_nowait_batch(self, num_items: int) -> list[Any]:
        return list(api.get(self.actor.get_many.remote(num_items)))

    def shutdown(self, force: bool = False, grace_period_s: float = 5) -> None:
        api.kill(self.actor)
