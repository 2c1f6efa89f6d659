"""Sums the passes' gradients at stage 3: each in autograd's own memory, straight to its tensor's owner.

A gradient leaves in the first of gathering.py's rounds in which every worker has finished it. After the
step's last pass, owners send the sums on to their mirrors.
"""

from collections.abc import Iterator, Sequence

import torch

from .. import _engine
from .group import Group
from .models import Parameters
from .sums import Sums, sum_type

# A bit for each tensor: that this worker has a gradient of, and that it has finished.
Report = tuple[int, int]
ALL = -1


def bits_of(mask: int) -> Iterator[int]:
    while mask:
        yield (lowest := mask & -mask).bit_length() - 1
        mask ^= lowest


def buffer_of(rank: int, tensor: torch.Tensor) -> tuple[int, int, int]:
    return rank, tensor.data_ptr(), tensor.nbytes


class HolderSums(Sums):
    has_fixed_order = False

    def __init__(self, parameters: Parameters, group: Group, is_exact: bool) -> None:
        super().__init__(parameters, group)
        self._is_exact = is_exact
        self._own: dict[int, torch.Tensor] = {}  # of this worker's pass, until they leave
        self._finished = 0
        self._leaving: dict[int, torch.Tensor] = {}
        self._ticket = 0
        self._sums: dict[int, torch.Tensor] = {}  # of the passes so far
        self._summed: set[int] = set()  # by any worker

    def begin_attempt(self) -> None:
        self._own, self._sums, self._summed = {}, {}, set()

    def begin_round(self, number: int, rounds: int) -> None:
        self._finished = 0

    def _new(self, index: int) -> torch.Tensor:
        return torch.empty_like(self._tensors[index], dtype=sum_type(self._tensors[index]))

    def add(self, index: int, gradient: torch.Tensor, weight: float) -> bool:
        if index in self._own:
            self._own[index].add_(gradient, alpha=weight)
            return True
        is_fit = gradient.dtype == sum_type(gradient) and gradient.stride() == self._tensors[index].stride()
        own = gradient.resolve_conj() if is_fit else self._new(index).copy_(gradient)
        self._own[index] = own if weight == 1 else own.mul_(weight)
        return True

    def release(self, index: int) -> None:
        self._finished |= 1 << index

    def end_pass(self) -> None:
        self._finished = ALL

    # In a round of gathering.py

    def report(self) -> Report:
        if _engine.has_failed_attempt():
            self._own.clear()
        return sum(1 << index for index in self._own), self._finished

    def start(self, reports: Sequence[Report]) -> None:
        had, finished = 0, ALL
        for theirs, their_finished in reports:
            had, finished = had | theirs, finished & their_finished
        ready = list(bits_of(had & finished))
        self._summed.update(ready)
        if self._is_exact:
            for rank, (theirs, _) in enumerate(reports):
                self._add_in_order(rank, [index for index in ready if theirs >> index & 1])
        elif ready:
            for index in ready:
                self._leaving[index] = (
                    self._own.pop(index) if index in self._own else self._new(index).zero_()
                )
            holders = self._group.holders
            self._ticket = _engine.start_sums(
                [buffer_of(holders[i][0], each) for i, each in self._leaving.items()]
            )

    def complete(self) -> None:
        _engine.wait_for(self._ticket)
        self._ticket = 0
        self._take_owned(self._leaving)

    def _take_owned(self, gradients: dict[int, torch.Tensor]) -> None:
        while gradients:
            index, gradient = gradients.popitem()
            if self._group.holders[index][0] == self._group.rank:
                self._sums[index] = self._sums[index].add_(gradient) if index in self._sums else gradient

    def _add_in_order(self, rank: int, tensors: list[int]) -> None:
        """One worker's gradients, after those of the ranks before it. A reduction promises no order."""
        ours, sends, receives, gradients = self._group.rank, [], [], {}
        for index in tensors:
            owner = self._group.holders[index][0]
            if ours in (rank, owner):
                gradients[index] = self._own.pop(index) if ours == rank else self._new(index)
            if ours == rank != owner:
                sends.append(buffer_of(owner, gradients[index]))
            elif ours == owner != rank:
                receives.append(buffer_of(rank, gradients[index]))
        _engine.wait_for(_engine.start_transfers(sends, receives))
        self._take_owned(gradients)

    # After the passes

    def end_round(self, is_last: bool) -> None:
        if not is_last or _engine.has_failed_attempt():
            return
        sends, receives = [], []
        for index in sorted(self._summed):
            owner, *mirrors = self._group.holders[index]
            if owner == self._group.rank:
                sends += [buffer_of(mirror, self._sums[index]) for mirror in mirrors]
            elif self._group.rank in mirrors:
                self._sums[index] = self._new(index)
                receives.append(buffer_of(owner, self._sums[index]))
        self._group.share_stream()
        _engine.wait_for(_engine.start_transfers(sends, receives))

    def mean(self, index: int, total_weight: float, may_lend: bool) -> torch.Tensor | None:
        total = self._sums.pop(index, None)
        return None if total is None else total.div_(total_weight).to(self._tensors[index].dtype)
