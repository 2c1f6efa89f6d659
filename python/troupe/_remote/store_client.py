"""Writing values to this node's store, and reading them where they lie."""

import contextlib
import itertools
import mmap
import os
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

from ..exceptions import GetTimeoutError, ObjectLostError
from . import native
from .messenger import Contact, Ending
from .placement import Program
from .references import BorrowedRef, Location, ObjectRef, Promise, References, Value
from .store import Store, lost_with_store

ALIGNMENT = 64


def offsets_of(sizes: Sequence[int]) -> list[int]:
    """Of each part in its block, and then the block's size."""
    return [0, *itertools.accumulate(-(-size // ALIGNMENT) * ALIGNMENT for size in sizes)]


@contextlib.contextmanager
def opened(location: Location, flags: int) -> Iterator[int]:
    """The store's process may be gone, and its id another's."""
    fd = -1
    with contextlib.suppress(FileNotFoundError, PermissionError):
        if os.stat(location.path).st_ino == location.inode:
            fd = os.open(location.path, flags)
    if fd < 0:
        raise ObjectLostError(f"this value was lost with its store, on node {location.node}")
    try:
        yield fd
    finally:
        os.close(fd)


def write_all(fd: int, part: Any, offset: int) -> None:
    left = memoryview(part)
    while left:
        written = os.pwrite(fd, left, offset)
        left, offset = left[written:], offset + written


class MappedWriter:
    """Keeps all of a store's memory mapped, so that a page costs a fault only once."""

    def __init__(self, fd: int, inode: int) -> None:
        self.inode, self._memory = inode, mmap.mmap(fd, 0)
        self._written = 0, 0  # the latest trim, and how far it has written since

    def write(self, part: Any, offset: int, trims: int) -> None:
        written = trims, offset + len(part)
        native.copy(self._memory, offset, part, written > self._written)
        self._written = max(self._written, written)


class StoreClient:
    """Any thread, without the messenger's lock."""

    def __init__(self, references: References, node: str, program: Program) -> None:
        self._references, self._messenger = references, references.messenger
        self._node, self._program = node, program
        self._own: Store | None = None
        self._store: Contact | int | None = None
        self._writer: MappedWriter | None = None

    def put(self, parts: Sequence[Any], refs: Sequence[ObjectRef[Any]]) -> Value:
        sizes = [len(part) for part in parts]
        *offsets, size = offsets_of(sizes)
        block, location = self._request("allocate", size)
        with opened(location, os.O_RDWR) as fd:
            for part, offset in zip(parts, offsets, strict=True):
                if location.is_spilled:
                    write_all(fd, part, location.offset + offset)
                else:
                    self._writer_of(fd, location).write(part, location.offset + offset, location.trims)
        return Value(sizes, [block, *refs], location)

    def _writer_of(self, fd: int, location: Location) -> MappedWriter:
        writer = self._writer
        if writer is None or writer.inode != location.inode:
            writer = self._writer = MappedWriter(fd, location.inode)
        return writer

    def close(self) -> None:
        self._writer = None

    def read(self, value: Value, timeout: float | None) -> list[memoryview]:
        """The views keep their block from being freed."""
        *offsets, size = offsets_of(value.parts)
        block, location = value.refs[0], value.location
        assert location
        if location.node != self._node:
            block, location = self._request(
                "copy", *self._references.share(block), size, location.node, timeout=timeout
            )
        elif isinstance(block, BorrowedRef) and (ending := block.link.ending):  # so it may have been reused
            raise ObjectLostError(f"this value was lost with its store, on node {self._node}: {ending.why}")

        with opened(location, os.O_RDONLY) as fd:
            whole = memoryview(native.Mapping(fd, location.offset, size, block))
        return [whole[offset : offset + size] for offset, size in zip(offsets, value.parts, strict=True)]

    def _request(
        self, name: str, *arguments: Any, timeout: float | None = None
    ) -> tuple[ObjectRef[Any], Location]:
        store, result = self._find_store(), Promise()

        def lose(why: str) -> Value:
            self._store = None
            return lost_with_store(self._node, why)

        self._messenger.run(
            lambda: self._references.request(result, self._messenger.link_to(store), lose, name, *arguments)
        )
        if not self._messenger.wait_until(lambda: result.value, timeout):
            raise GetTimeoutError("get() timed out while the value was coming from another node")
        assert isinstance(result.value, Value)
        if result.value.location is None:
            raise pickle.loads(result.value.parts[0])
        return result.value.refs[0], result.value.location

    def _find_store(self) -> Contact | int:
        store = self._store or self._messenger.ask(self._program.driver, "find store", self._node)
        if isinstance(store, Ending):
            store = self._messenger.run(self._open_own_store)
        self._store = store
        return store

    def _open_own_store(self) -> Contact:
        """If the node can be given none, as when it is drained."""
        self._own = self._own or Store(self._references, self._node, self._program)
        return self._references.contact
