"""Decides who answers a collective of torch.distributed, and so which rank and world size the program sees.

Every collective is one all-gather of what each worker gives. Between steps the live workers answer it, or the
record does for a newcomer. In a pass, those with a batch in that round do. A loader is a group of one,
and so is a framework between its passes.
"""

import os
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from .. import _engine
from ..errors import GroupChanged, Refused
from . import serialization
from .iteration import Iteration
from .parts import Parts

PREFIX = "torch.distributed."
COMBINING = tuple(PREFIX + each for each in ("all_", "gather", "reduce"))
REGROUPED = (
    "follows a change of workers, so it covers the {} that are here, and nothing that a lost one had "
    "counted; loop.map covers every batch"
)

# What a worker took to be so as it made the call: its rank, the world size, and how many workers its
# arguments have places for, or 0. Checkpoints hold these.
HEADER = struct.Struct("<3i")


@dataclass
class Answer:
    name: str
    rank: int
    values: list[Any]  # by rank
    is_void: bool  # nobody else answered, so this worker's value stands in for theirs

    def fill(self, output: torch.Tensor, value: torch.Tensor | None) -> None:
        """Unseen by autograd, as with any backend."""
        if value is not None and (value.numel(), value.dtype) == (output.numel(), output.dtype):
            output.data.copy_(value.reshape(output.shape))
        elif not self.is_void:
            found = "nothing" if value is None else describe(value)
            raise Refused(f"{self.name}: its output is {describe(output)}, but a worker gave {found}")


def describe(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


class Exchange:
    def __init__(self, parts: Parts, iteration: Iteration) -> None:
        self._group, self._passes, self._record = parts.group, parts.passes, parts.state.record
        self._iteration, self._pid, self._thread = iteration, os.getpid(), threading.get_native_id()
        self.is_mapping = False
        self._replayed_size = 0
        self._generation = parts.group.generation  # of which the user knows
        self._first_step = self._group.step
        self._rank_read: tuple[int, int] | None = None  # the latest that the program was given, and the step
        self._latest = "", 0, 0  # the collective, its step, and how many answered it

    # What the program sees

    @property
    def _is_alone(self) -> bool:
        return self._group.is_loading or (self._group.is_hidden and not self._passes.current)

    def view(self) -> tuple[int, int]:
        """The rank and the world size. A newcomer sees the size at which the record was made."""
        group = self._group
        if self._is_alone:
            return 0, 1
        if self._passes.current:
            return group.rank, self._passes.round_size if group.least == group.most else group.world_size
        if threading.get_native_id() == self._thread:  # it may regroup, so it comes before a list is sized
            self._iteration.close_left_section()
        if self._iteration.is_catching_up and (size := self._recorded_size()):
            return min(group.rank, size - 1), size
        return group.view

    def _recorded_size(self) -> int:
        match self._record.peek():
            case name, parts if name.startswith(PREFIX):
                return int(HEADER.unpack_from(parts[0])[1])
        return self._replayed_size

    def note_rank(self, rank: int) -> int:
        """The program is given it, and may decide by it who is a collective's root."""
        if not self._is_alone:
            self._rank_read = rank, self._group.step
        return rank

    def assumed_rank(self) -> int:
        """A program that has read its rank only before training keeps it. Others read it at each step."""
        rank, _ = self.view()
        if self._rank_read and not self._is_alone:
            read, step = self._rank_read
            return read if step in (self._first_step, self._group.step) else rank
        return rank

    @property
    def is_catching_up(self) -> bool:
        return self._iteration.is_catching_up

    def latest_size(self, collective: str) -> int:
        """How many answered it, if no other collective and no step has come since. Otherwise 0."""
        return self._latest[2] if self._latest[:2] == (collective, self._group.step) else 0

    @contextmanager
    def mapping(self) -> Iterator[None]:
        self.is_mapping = True
        try:
            yield
        finally:
            self.is_mapping = False

    # Collectives

    def run(
        self, collective: str, value: Any, *terms: str, root: int | None = None, places: int = 0
    ) -> Answer:
        """All workers must have the same `terms` and `root`. If the group has changed, all raise alike."""
        terms += () if root is None else (f"root {root}",)
        name = PREFIX + collective + (f"({', '.join(terms)})" if terms else "")
        rank, size = self.view()
        ours = HEADER.pack(self.assumed_rank(), size, places) + serialization.dumps(value)

        parts, is_void = [bytearray(ours)], False
        if self._is_alone:
            pass
        elif os.getpid() != self._pid:
            raise Refused(
                f"{name} was called in a child process, such as a DataLoader's; call it in the program"
            )
        elif self.is_mapping:
            raise Refused(
                f"{name} was called inside loop.map's function, which each worker calls for other batches; "
                "return the value, and combine the list that loop.map gives"
            )
        elif self._passes.current:
            parts, is_void = self._passes.all_gather(name, ours), _engine.has_failed_attempt()
        elif shared := self._between_steps(name, ours):
            parts, rank = shared, min(self._group.view[0], len(shared) - 1)
        else:
            parts, is_void = parts * size, True

        if not is_void:
            check_assumptions(name, [HEADER.unpack_from(part) for part in parts], root)
        self._latest = collective, self._group.step, len(parts)
        values = [serialization.loads(part[HEADER.size :], self._group.device) for part in parts]
        return Answer(name, rank, values, is_void)

    def _between_steps(self, name: str, ours: bytes) -> list[bytearray]:
        """Empty if a newcomer makes a collective that the others did not."""
        group = self._group

        def together() -> list[bytearray]:
            parts = group.all_gather(name, ours)
            if self._generation != group.generation and name.startswith(COMBINING):
                self._generation = group.generation
                if group.rank == 0:
                    print(f"troupe: {name} {REGROUPED.format(len(parts))}", file=sys.stderr)
            return parts

        parts = self._iteration.share(name, together, list)
        self._replayed_size = len(parts) or self._replayed_size
        return parts


def check_assumptions(name: str, headers: list[tuple[int, ...]], root: int | None) -> None:
    size = len(headers)
    if stale := [places for _, _, places in headers if places not in (0, size)]:
        raise GroupChanged(
            f"{name} was given places for {stale[0]} workers, but the group has {size}, as when one has been "
            "lost or added; call get_world_size() just before, or use all_gather_object or loop.map, "
            "which go on through a loss"
        )
    if root is not None and not (root < size and headers[root][0] == root):
        raise GroupChanged(
            f"{name}: the group has {size} workers, and none of them had the rank {root} when the program "
            "last read it, as when that worker has been lost; compute the value on every worker, or catch "
            "troupe.GroupChanged, read the rank and make the call again"
        )
