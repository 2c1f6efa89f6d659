"""The live workers, and the operations that they make together. See worker/elastic/engine.h."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from .. import _engine
from .memory import Streams

DIGEST_VALUES = 1 << 20  # so that sums of their squares are exact in a double


def ballot_of(digest: int) -> tuple[int, int, int]:
    """Three numbers for a vote, whose sums tell every worker whether all had that digest."""
    small = hash((digest,)) % DIGEST_VALUES
    return 1, small, small * small


def is_unanimous(count: float, total: float, squares: float) -> bool:
    return count * squares == total * total


class Group:
    def __init__(self, device: torch.device, least: int, most: int) -> None:
        self.device, self.least, self.most = device, least, most
        self.generation, self.rank, self.world_size = 0, 0, 1
        self.view = 0, 1  # the rank and the world size, but after all_gather those that go with its parts
        self.step = 0  # those taken
        self.held: bytes | None = None  # by tensor, whether this worker has its optimizer state; None for all
        self.has_stayed_main = True  # since the program last reset it
        self.is_loading = False  # a loader is written for one process, and must see a group of one
        self.is_hidden = False  # so must a framework, outside its passes
        self.on_new_rank: Callable[[], None] = lambda: None

    def begin(self) -> None:
        """Once the engine has joined."""
        self.streams = Streams(self.device, _engine.stream())
        self.streams.torch_follows()
        self.step = _engine.step()
        self._follow_boundary()

    def _follow(self) -> None:
        earlier = self.rank
        self.generation, self.rank, self.world_size = _engine.group()
        self.view = self.rank, self.world_size
        self.has_stayed_main &= self.rank == 0
        if self.rank != earlier:
            self.on_new_rank()

    def _follow_boundary(self) -> None:
        self._follow()
        self.held = _engine.held_tensors()

    def boundary(self, is_inside_step: bool) -> None:
        self.streams.engine_follows()
        _engine.boundary(is_inside_step)
        self._follow_boundary()

    def rest(self, is_stored: bool) -> None:
        self.streams.engine_follows()
        _engine.rest(is_stored)
        self._follow_boundary()

    def vote(self, operation: str, values: "array[float]", is_step: bool = False) -> bool:
        """Ends an attempt. If it passes, the values become their sums. Otherwise all must try again."""
        has_passed = _engine.vote(operation, values, is_step)
        self.streams.torch_follows()
        self._follow()
        return has_passed

    def all_gather(self, operation: str, ours: bytes) -> list[bytearray]:
        """By rank. It may hold the part of a worker that has been lost since it gave that."""
        while True:
            parts, rank = _engine.all_gather(operation, ours), self.rank
            if self.vote(operation, array("d")):
                self.view = rank, len(parts)
                return parts

    def tally(self, operation: str, ours: Callable[[], Sequence[float]]) -> "array[float]":
        """Votes until that passes. `ours` is asked each time, since a regroup may change it."""
        while not self.vote(operation, values := array("d", ours())):
            pass
        return values

    def agrees(self, operation: str, digest: int) -> bool:
        return is_unanimous(*self.tally(operation, lambda: ballot_of(digest)))

    def majority(self, operation: str, digest: int) -> int | None:
        """The digest that more nodes have than any other, if there is one."""
        parts = self.all_gather(operation, f"{_engine.node()} {digest}".encode())
        counts = Counter(int(part.split()[1]) for part in set(map(bytes, parts))).most_common(2)
        return counts[0][0] if len(counts) == 1 or counts[0][1] > counts[1][1] else None

    def gather_parameters(self) -> None:
        """Its transfers are between pairs, which would wait for ever on a worker that does something else."""
        self.agrees("optimizer.step()", 0)
        while True:
            self.streams.engine_follows()
            _engine.gather_parameters()
            if self.vote("optimizer.step()", array("d")):
                return

    @contextmanager
    def loading(self) -> Iterator[None]:
        self.is_loading = True
        try:
            yield
        finally:
            self.is_loading = False
