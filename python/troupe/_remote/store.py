"""The object store: a program's large values on one node, in shared memory, or on the disk once that is full.

A block is a reference that the store owns, so it is freed as any other is. Processes of the node write and
read it in place. For another node it is copied once, in pieces, and the original keeps that copy alive.
"""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ..exceptions import ObjectLostError, ObjectStoreFullError
from . import native
from .arena import Arena
from .messenger import Contact, Ending, Link
from .placement import Program
from .references import Location, ObjectRef, Packed, Promise, References, Value, pack_error

DEFAULT_SHARE_OF_RAM = 0.3
DISK_RESERVE_BYTES = 1 << 30  # which spilling leaves free
PIECE_BYTES, PIECES_IN_FLIGHT = 1 << 19, 8
TRIM_S = 5


def lost_with_store(node: str, why: str) -> Value:
    return pack_error(ObjectLostError(f"this value was lost with its store, on node {node}: {why}"))


class Block(ObjectRef[Any]):
    __slots__ = ("store", "arena", "offset", "size", "copies")

    def __init__(self, store: "Store", arena: Arena, offset: int, size: int) -> None:
        super().__init__()
        self.store, self.arena, self.offset, self.size = store, arena, offset, size
        self.copies: list[Packed] = []

    def as_value(self) -> Value:
        arena, store = self.arena, self.store
        return Value(
            (),
            [self],
            Location(
                store.node, arena.path, arena.inode, self.offset, arena is not store.memory, arena.trims
            ),
        )

    def __del__(self) -> None:
        self.store.messenger.defer(self.store.free, self.arena, self.offset, self.size)


class Store:
    """Needs the messenger's lock."""

    def __init__(self, references: References, node: str, program: Program) -> None:
        self.references, self.messenger, self.node = references, references.messenger, node
        self._capacity = program.store_bytes or int(native.ram() * DEFAULT_SHARE_OF_RAM)
        self.memory = Arena(native.memfd_create("troupe-store"), self._capacity)
        os.ftruncate(self.memory.fd, self._capacity)
        self._spill_folder = program.spill_folder or tempfile.gettempdir()
        self._disk: Arena | None = None
        self._untrimmed: set[Arena] = set()

        self._copies: weakref.WeakValueDictionary[int, Block] = (
            weakref.WeakValueDictionary()
        )  # by their originals
        self._transfers: dict[int, Promise] = {}
        self.messenger.handlers |= {
            "allocate": self._give_block,
            "copy": self._give_copy,
            "read": self._read,
            "keep copy": self._keep_copy,
        }

    def close(self) -> None:
        for arena in filter(None, (self.memory, self._disk)):
            arena.close()

    # Blocks

    def allocate(self, size: int) -> Block:
        self.messenger.run_deferred()  # which may free some
        offset = self.memory.allocate(size)
        if offset is not None:
            return Block(self, self.memory, offset, size)
        try:
            return self._spill(size)
        except OSError as problem:
            raise ObjectStoreFullError(
                f"a value of {size:,} bytes does not fit in what is left of the store's {self._capacity:,} "
                f"on node {self.node}, and cannot be spilled to {self._spill_folder}: {problem.strerror}; "
                "drop references, or give init() another object_store_memory or object_spilling_directory"
            ) from None

    def _spill(self, size: int) -> Block:
        for arena in self._untrimmed - {self.memory}:
            arena.trim()
        if shutil.disk_usage(self._spill_folder).free < size + DISK_RESERVE_BYTES:
            raise OSError(0, "less than 1 GiB would be left on its disk")
        if self._disk is None:
            with tempfile.TemporaryFile(dir=self._spill_folder) as file:
                self._disk = Arena(os.dup(file.fileno()), 1 << 62)

        offset = self._disk.allocate(size)
        assert offset is not None
        block = Block(self, self._disk, offset, size)
        os.posix_fallocate(self._disk.fd, offset, size)
        return block

    def free(self, arena: Arena, offset: int, size: int) -> None:
        arena.free(offset, size)
        if not self._untrimmed:
            self.messenger.call_later(TRIM_S, self._trim)
        self._untrimmed.add(arena)

    def _trim(self) -> None:
        while self._untrimmed:
            self._untrimmed.pop().trim()

    def _give_block(self, link: Link, number: int, size: int) -> None:
        try:
            value = self.allocate(size).as_value()
        except ObjectStoreFullError as problem:
            value = pack_error(problem)
        link.answer(number, self.references.offer(link, [value]))

    # Copies of other nodes' blocks

    def _give_copy(self, link: Link, number: int, owner: Contact, id: int, size: int, node: str) -> None:
        copy = self._transfers.get(id) or Promise()
        copy.add_callback(lambda: link.answer(number, self.references.offer(link, [copy.value or b""])))
        if block := self._copies.get(id):
            copy.resolve(block.as_value())
        elif id not in self._transfers:
            self._transfers[id] = copy
            try:
                Transfer(self.messenger.link_to(owner), id, node, self.allocate(size), self._finish).start()
            except ObjectStoreFullError as problem:
                self._transfers.pop(id).resolve(pack_error(problem))

    def _finish(self, transfer: "Transfer", failure: Value | None) -> None:
        value = failure or transfer.block.as_value()
        if not failure:
            self._copies[transfer.id] = transfer.block
            transfer.source.send("keep copy", transfer.id, self.references.offer(transfer.source, [value]))
        self._transfers.pop(transfer.id).resolve(value)

    # Originals

    def _read(self, link: Link, number: int, id: int, offset: int) -> None:
        block = self.references.shared.get(id)
        if isinstance(block, Block):
            link.answer(
                number, os.pread(block.arena.fd, min(PIECE_BYTES, block.size - offset), block.offset + offset)
            )
        else:
            link.answer(number, Ending(0, "it freed the value when it lost touch with those who held it"))

    def _keep_copy(self, link: Link, id: int, offer: tuple[int, Sequence[Packed]]) -> None:
        block = self.references.shared.get(id)
        self.references.accept(link, offer, (block.copies if isinstance(block, Block) else []).extend)


class Transfer:
    """Fills `block` from the block `id` of another store."""

    def __init__(
        self,
        source: Link,
        id: int,
        node: str,
        block: Block,
        finish: Callable[["Transfer", Value | None], None],
    ) -> None:
        self.source, self.id, self.block, self._node, self._finish = source, id, block, node, finish
        self._offsets = iter(range(0, block.size, PIECE_BYTES))
        self._received, self._has_failed = 0, False

    def start(self) -> None:
        for _ in range(PIECES_IN_FLIGHT):
            self._ask()

    def _ask(self) -> None:
        offset = next(self._offsets, None)
        if offset is not None:
            self.source.ask(self._take, "read", self.id, offset)

    def _take(self, piece: bytes | Ending) -> None:
        if self._has_failed:
            return
        if isinstance(piece, Ending):
            self._has_failed = True
            self._finish(self, lost_with_store(self._node, piece.why))
            return

        os.pwrite(self.block.arena.fd, piece, self.block.offset + self._received)
        self._received += len(piece)
        self._ask()
        if self._received == self.block.size:
            self._finish(self, None)
