"""The results of a task or a method that yields, as they come."""

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .messenger import Link
from .references import ObjectRef, Packed, has_failed

if TYPE_CHECKING:
    from .runtime import Runtime


class Items:
    """What a call has yielded, and its caller has not taken. Needs the messenger's lock."""

    def __init__(self, runtime: "Runtime") -> None:
        self.runtime, self.count, self.is_wanted = runtime, 0, True
        self.refs: deque[ObjectRef[Any]] = deque()
        self.news: ObjectRef[None] = ObjectRef()  # is resolved, and replaced, at each change

    def add(self, link: Link, index: int, offer: tuple[int, Sequence[Packed]]) -> None:
        """A call that is tried again yields its first values again."""
        item: ObjectRef[Any] = ObjectRef()
        self.runtime.references.accept(link, offer, lambda values: item.resolve(values[0]))
        if index == self.count and self.is_wanted:
            self.count += 1
            self.refs.append(item)
            self.announce()

    def announce(self) -> None:
        news, self.news = self.news, ObjectRef()
        news.resolve(self.runtime.serializer.pack(None))


class ObjectRefGenerator:
    """Gives a reference for each value that is yielded. If the call fails, the last one raises its error."""

    def __init__(self, items: Items, end: ObjectRef[Any]) -> None:
        self._items, self._end, self._has_given_error = items, end, False
        items.runtime.messenger.run(end.add_callback, items.announce)

    def __del__(self) -> None:
        self._items.is_wanted = False
        self._items.refs.clear()

    def next_ready(self) -> bool:
        return bool(self._items.refs) or self._end.value is not None

    def completed(self) -> ObjectRef[Any]:
        return self._end

    def __iter__(self) -> "ObjectRefGenerator":
        return self

    def __next__(self) -> ObjectRef[Any]:
        self._items.runtime.wait_until(self.next_ready)
        if self._items.refs:
            return self._items.refs.popleft()
        if self._has_given_error or not has_failed(self._end.value):
            raise StopIteration
        self._has_given_error = True
        return self._end

    def __aiter__(self) -> "ObjectRefGenerator":
        return self

    async def __anext__(self) -> ObjectRef[Any]:
        while (news := self._items.news) and not self.next_ready():
            await news
        item = next(self, None)
        if item is None:
            raise StopAsyncIteration
        return item

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("an ObjectRefGenerator stays in the process that made the call; pass its references")
