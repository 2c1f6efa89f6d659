"""Stage 3, at which only a tensor's holders keep its values. gathering.py has the passes, and this the rest.

Between passes the program may use any parameter, on one worker or on all. That is a read. The other workers
answer it as they begin their next operation, unless they come to the same read first. The program may then
change the tensor, so every worker gets it, and keeps it until the next pass or update.
"""

import pickle
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from .. import _engine
from ..errors import GroupChanged, Refused
from . import partitioned, transfers
from .group import Group, ballot_of, is_unanimous
from .initializing import Initializer
from .memory import bytes_of, checksums, digest
from .models import Parameters
from .placement import Placement
from .replicas import require_alike
from .shards import Shards
from .weights import on_host

READING = "the reading of the parameters"
ONLY_HOLDERS = "at trainer.zero_stage 3 only some workers have {}"


class Reads(NamedTuple):
    """The tensors that one worker asks for."""

    shared: Sequence[int] = ()  # which every worker gets
    own: Sequence[int] = ()
    at_boundary: Sequence[int] = ()  # as by a newcomer, which cannot vote until it has caught up


class ShardedPlacement(Placement):
    is_sharded = True

    def __init__(self, parameters: Parameters, group: Group, initializer: Initializer) -> None:
        super().__init__(parameters, group)
        self.shards, self._initializer = Shards(self._tensors, group), initializer
        self.count = len(self._tensors)
        self.gather_for_pass: Callable[[list[int]], None] | None = None  # during an attempt at passes
        self._read: set[int] = set()  # which every worker has
        self._unguarded = set(range(self.count))
        self._is_updating = False
        self._why_unreadable = ""
        group.serve_reads = self._serve
        self.guard(range(self.count))

    def guard(self, tensors: Iterable[int]) -> None:
        for tensor in self._unguarded.intersection(tensors):
            partitioned.guard(self._tensors[tensor], self._gather)
            self._unguarded.remove(tensor)

    def unguard(self, tensors: Iterable[int]) -> None:
        for tensor in set(tensors) - self._unguarded:
            partitioned.guard(self._tensors[tensor], None)
            self._unguarded.add(tensor)

    def release(self) -> set[int]:
        """Frees what this worker does not hold. Returns what it could not, since the program has aliases."""
        self._read.clear()
        self.guard(self._unguarded)
        elsewhere = [each for each in self.shards.allocated if not self._group.holds(each)]
        return {each for each in elsewhere if not self.shards.free_unless_aliased(each)}

    # Reads

    def _gather(self, parameters: list[torch.Tensor]) -> None:
        tensors = [self._parameters.indices[each] for each in parameters]
        if self._why_unreadable:
            raise Refused(
                f"{ONLY_HOLDERS.format(self._parameters.names[tensors[0]])}, {self._why_unreadable}"
            )
        if self.gather_for_pass:
            self.gather_for_pass(tensors)
        elif self._is_updating:  # no worker would answer, and only the holders' results count
            self.shards.fill_with_stand_in(each for each in tensors if not self._group.holds(each))
            self.unguard(tensors)
        elif self._group.is_at_boundary:
            self._all_reads(Reads(at_boundary=sorted(set(tensors))))
            if _engine.has_failed_attempt():
                raise GroupChanged("a worker was lost as this one was catching up")
            self.unguard(tensors)
        else:
            while not self._read.issuperset(tensors):
                self._exchange(Reads(shared=tensors))

    def values(self, tensor: int) -> torch.Tensor:
        partitioned.gathered(self._tensors[tensor])
        return self.shards.values(tensor)

    def _all_reads(self, ours: Reads) -> list[Reads]:
        """By rank, once no worker waits for an answer at a boundary. Empty if the attempt has failed."""
        while True:
            parts = _engine.all_gather(READING, pickle.dumps(tuple(ours)) if any(ours) else b"")
            if _engine.has_failed_attempt():
                return []
            reads = [Reads(*pickle.loads(part)) if part else Reads() for part in parts]
            if not any(each.at_boundary for each in reads):
                return reads
            _engine.wait_for(self.shards.start_transfers([each.at_boundary for each in reads]))
            if ours.at_boundary:
                return []

    def serve_newcomers(self) -> None:
        """As passes begin."""
        if self._group.is_at_boundary:
            self._all_reads(Reads())

    def _exchange(self, ours: Reads) -> bool | None:
        """An attempt at the reads that workers are in. Says whether it passed; None if there are none."""
        reads = self._all_reads(ours)
        if _engine.has_failed_attempt():
            return self._group.end_attempt(READING, array("d"))
        if not any(map(any, reads)):
            return None

        for_all = {tensor for each in reads for tensor in each.shared}
        _engine.wait_for(self.shards.start_transfers([sorted(for_all.union(each.own)) for each in reads]))
        if has_passed := self._group.end_attempt(READING, array("d")):
            self._read |= for_all
            self.unguard(for_all)
        return has_passed

    def _serve(self) -> bool:
        """False after a regroup, which the caller's operation must see as its own."""
        generation = self._group.generation
        while self._exchange(Reads()) is not None:
            if self._group.generation != generation:
                return False
        return True

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """Only this worker gets it, and keeps no more than the copy."""
        index = self._parameters.indices.get(tensor)
        if (
            index is None
            or index in self._read
            or self.gather_for_pass
            or self._is_updating
            or self._group.is_at_boundary
            or self._why_unreadable
        ):
            return on_host(tensor)

        while not self._group.holds(index) and not self._exchange(Reads(own=[index])):
            pass
        copy = on_host(self.shards.values(index))
        if not self._group.holds(index) and index not in self._read:
            self.shards.free_unless_aliased(index)
        return copy

    def replicated(self) -> list[torch.Tensor]:
        return []

    def _digest_of_reads(self) -> int:
        if not self._read:
            return 0
        sums = transfers.download(checksums([self._tensors[each] for each in sorted(self._read)]))
        transfers.wait()
        return digest(sums.tolist())

    def end_reads(self, operation: str) -> None:
        """An operation. Only the holders' changes last, so every worker must have made the same."""
        while not self._group.serve_reads() or not self._group.end_attempt(
            operation, tally := array("d", ballot_of(self._digest_of_reads()))
        ):
            pass
        require_alike(is_unanimous(*tally))

    # Training

    def before_boundary(self) -> None:
        self._parameters.check_forms()
        if not self._group.is_at_boundary:
            self.end_reads("the end of the reads")
        self.release()

    @contextmanager
    def updating(self, operation: str) -> Iterator[None]:
        self.end_reads(operation)
        self.unguard(filter(self._group.holds, range(self.count)))
        self._is_updating = True
        try:
            yield
        finally:
            self._is_updating = False
        self.release()
        if aliased := list(filter(self.shards.is_aliased, self.shards.allocated)):
            self._gather([self._tensors[each] for each in aliased])

    @contextmanager
    def saving_state(self) -> Iterator[None]:
        self._why_unreadable = "so neither keep= nor a callback's state may read it; keep a copy"
        try:
            yield
        finally:
            self._why_unreadable = ""

    # The engine's blocks

    def arrays_of_block(self, tensor: int) -> list[torch.Tensor]:
        return [bytes_of(self.shards.values(tensor))]

    def set_block(self, tensor: int, arrays: list[torch.Tensor]) -> list[torch.Tensor]:
        self.shards.allocate(tensor)
        transfers.copy_into(bytes_of(self.shards.values(tensor)), arrays[0])
        return arrays[1:]

    def drop_block(self, tensor: int) -> None:
        if tensor in self._read:  # by a job that was resuming, and has started again
            self.release()
        self.shards.free_unless_aliased(tensor)

    # The beginning and the end

    def begin(self, is_start: bool) -> None:
        if is_start:
            with partitioned.as_it_lies():
                self._initializer.make_held(lambda each: self._group.holds(self._parameters.indices[each]))
        self.release()

    def arrive(self) -> None:
        self.release()

    def finish(self, is_program_over: bool) -> None:
        """A program that goes on gets its model back, if that was whole at its start."""
        if not is_program_over and not self._initializer.has_made_any:
            self._gather(self._tensors)
        _engine.note_done()
        self._group.agrees("the end of its program", 0)

    def close(self) -> None:
        self._why_unreadable = "and the Loop has ended; use it before that, or save it with loop.save_model"
