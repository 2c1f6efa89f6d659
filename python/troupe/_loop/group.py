"""The live workers, and the operations that they make together. See worker/elastic/engine.h."""

import sys
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from .. import _engine, _rank
from . import cuda
from .transfers import CPU

DIGEST_VALUES = 1 << 20  # so that sums of their squares are exact in a double


def ballot_of(digest: int) -> tuple[int, int, int]:
    """Three numbers for a vote, whose sums tell every worker whether all had that digest."""
    small = hash((digest,)) % DIGEST_VALUES
    return 1, small, small * small


def is_unanimous(count: float, total: float, squares: float) -> bool:
    return count * squares == total * total


def set_logging_rank(rank: int) -> None:
    """The rank by which `rank_zero_only` goes, under both of Lightning's names."""
    if utilities := sys.modules.get("lightning_utilities.core.rank_zero"):
        utilities.rank_zero_only.rank = rank


class Group:
    def __init__(self, device: torch.device, least: int, most: int) -> None:
        self.device, self.least, self.most = device, least, most
        self.is_on_gpu = device != CPU
        self.generation, self.rank, self.world_size = 0, 0, 1
        self.view = 0, 1  # the rank and the world size, but after all_gather those that go with its parts
        self.local_rank = 0  # among the workers of its node, as of the latest boundary
        self.step = 0  # those taken
        self.held: bytes | None = None  # by tensor, whether this worker has its optimizer state; None for all
        self.has_stayed_main = True  # since the program last reset it
        self.is_loading = False  # a loader is written for one process, and must see a group of one
        self.is_hidden = False  # so must a framework, outside its passes
        self.moves_batches = True  # to the GPU, unless a framework's hooks must see them on the host
        self.on_new_rank: Callable[[], None] = lambda: set_logging_rank(self.rank)

        # At stage 3 each attempt begins with this: see sharded.py. If it is false, so is the attempt.
        self.serve_reads: Callable[[], bool] = lambda: True
        self.is_at_boundary = False  # with the others, and no vote has passed since
        self._holders: list[list[int]] = []

    def begin(self, is_newcomer: bool) -> None:
        """Once the engine has joined."""
        self.step, self.is_at_boundary = _engine.step(), is_newcomer
        self._follow_boundary()
        self.on_new_rank()

    def holds(self, tensor: int) -> bool:
        return not self.held or bool(self.held[tensor])

    @property
    def holders(self) -> list[list[int]]:
        self._holders = self._holders or _engine.holders()
        return self._holders

    def stream(self) -> int:
        return cuda.current_stream(self.device).cuda_stream if self.is_on_gpu else 0

    def share_stream(self) -> None:
        """Before the engine, or PyTorch, uses memory that the other may have. Nothing waits on the host.

        The engine then queues its work on PyTorch's current stream, which follows any that it had before.
        """
        if self.is_on_gpu:
            _engine.set_stream(self.stream())

    def _follow(self) -> None:
        earlier, generation = self.rank, self.generation
        self.generation, self.rank, self.world_size = _engine.group()
        _rank.latest = self.rank
        if self.generation != generation:
            self._follow_shards()
        self.view = self.rank, self.world_size
        self.has_stayed_main &= self.rank == 0
        if self.rank != earlier:
            self.on_new_rank()

    def _follow_boundary(self) -> None:
        self._follow()
        self._follow_shards()
        self.local_rank = _engine.local_rank()

    def _follow_shards(self) -> None:
        self.held, self._holders = _engine.held_tensors(), []

    def boundary(self, is_inside_step: bool) -> None:
        self.share_stream()
        _engine.boundary(is_inside_step)
        self.is_at_boundary = True
        self._follow_boundary()

    def rest(self, is_stored: bool) -> None:
        self.share_stream()
        _engine.rest(is_stored)
        self.is_at_boundary = False
        self._follow_boundary()

    def vote(self, operation: str, values: "array[float]") -> bool:
        """An operation with no attempt of its own."""
        return self.serve_reads() and self.end_attempt(operation, values)

    def end_attempt(self, operation: str, values: "array[float]", is_step: bool = False) -> bool:
        """Votes. If that passes, the values become their sums. Otherwise all must try again."""
        self.share_stream()
        has_passed = _engine.vote(operation, values, is_step)
        self.is_at_boundary &= not has_passed
        self._follow()
        return has_passed

    def all_gather(self, operation: str, ours: bytes) -> list[bytearray]:
        """By rank. It may hold the part of a worker that has been lost since it gave that."""
        while True:
            if not self.serve_reads():
                continue
            parts, rank = _engine.all_gather(operation, ours), self.rank
            if self.end_attempt(operation, array("d")):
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
            _engine.gather_parameters()
            if self.end_attempt("optimizer.step()", array("d")):
                return

    @contextmanager
    def loading(self) -> Iterator[None]:
        self.is_loading = True
        try:
            yield
        finally:
            self.is_loading = False
