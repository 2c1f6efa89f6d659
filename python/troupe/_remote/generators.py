"""The results of a task or a method that yields, as they come."""

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .messenger import Link
from .references import ObjectRef, Packed, has_failed, when_all

if TYPE_CHECKING:
    from .calls import Call


class ObjectRefGenerator:
    """Gives a reference for each value that is yielded. If the call fails, the last one raises its error."""

    def __init__(self, call: "Call") -> None:
        self._runtime, self._end = call.runtime, call.results[0]
        self._items: deque[ObjectRef[Any]] = deque()
        self._count, self._has_given_error = 0, False
        self._news: ObjectRef[None] = ObjectRef()
        self._runtime.messenger.run(when_all, [self._end], self._announce)

    def take_item(self, link: Link, index: int, offer: tuple[int, Sequence[Packed]]) -> None:
        """With the lock. A call that is tried again yields its first values again."""
        item: ObjectRef[Any] = ObjectRef()
        self._runtime.references.accept(link, offer, lambda values: item.resolve(values[0]))
        if index == self._count:
            self._count += 1
            self._items.append(item)
            self._announce()

    def _announce(self) -> None:
        news, self._news = self._news, ObjectRef()
        news.resolve(self._runtime.serializer.pack(None))

    def next_ready(self) -> bool:
        return bool(self._items) or self._end.value is not None

    def completed(self) -> ObjectRef[Any]:
        return self._end

    def __iter__(self) -> "ObjectRefGenerator":
        return self

    def __next__(self) -> ObjectRef[Any]:
        self._runtime.wait_until(self.next_ready)
        if self._items:
            return self._items.popleft()
        if self._has_given_error or not has_failed(self._end.value):
            raise StopIteration
        self._has_given_error = True
        return self._end

    def __aiter__(self) -> "ObjectRefGenerator":
        return self

    async def __anext__(self) -> ObjectRef[Any]:
        while (news := self._news) and not self.next_ready():
            await news
        item = next(self, None)
        if item is None:
            raise StopAsyncIteration
        return item

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("an ObjectRefGenerator stays in the process that made the call; pass its references")
