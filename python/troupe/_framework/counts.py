"""Reads the counts by which a loss was divided. On a GPU that would wait for forward, before backward began.

So a count that has always been what its tensor's shape suggests, as when no target is ignored, is assumed to
be so again. It is checked before the vote. If it was wrong the step is made again, and from then on every
count is read at once. Either way the step has the same bits.
"""

from collections.abc import Callable
from typing import Any

import torch

from .._loop import transfers

TRUSTED_AFTER = 2  # right guesses, so that a masked loss need not make its first step twice

Checks = list[Callable[[], bool]]  # that are called after the step's wait


class Counts:
    def __init__(self) -> None:
        self._right_guesses, self._has_guessed_wrong = 0, False
        self.begin_pass(None, is_only_pass=False)

    def begin_pass(self, checks: Checks | None, is_only_pass: bool) -> None:
        """`checks` is None if the pass cannot be made again."""
        self._checks, self._is_only_pass = checks, is_only_pass
        self._known: dict[int, tuple[float, torch.Tensor]] = {}  # by address, which the tensor keeps taken
        self.expected_targets: int | None = None  # if a framework has counted them

    def note(self, tensor: torch.Tensor, count: float) -> float:
        self._known[tensor.data_ptr()] = count, tensor
        return count

    def of_targets(self, node: Any) -> float:
        """Of an NLL loss, without those that it ignores."""
        count = node._saved_total_weight
        if count.is_cpu:
            return float(count)
        return self._read(count, self.expected_targets or node._saved_target.numel())

    def of_divisor(self, divisor: Any) -> float:
        return self._read(divisor, None) if transfers.is_on_gpu(divisor) else float(divisor)

    def _read(self, tensor: torch.Tensor, guess: int | None) -> float:
        if known := self._known.get(tensor.data_ptr()):
            return known[0]
        if self._is_only_pass:  # there is no other to weigh it against
            return guess or 1

        is_trusted = self._right_guesses >= TRUSTED_AFTER and not self._has_guessed_wrong
        if guess is not None and is_trusted and self._checks is not None:
            on_host = transfers.download(tensor)
            self._checks.append(lambda: self._confirm(float(on_host), guess))
            return self.note(tensor, guess)

        count = float(tensor)
        if guess is not None:
            self._confirm(count, guess)
        return self.note(tensor, count)

    def _confirm(self, count: float, guess: int) -> bool:
        self._right_guesses += count == guess
        self._has_guessed_wrong |= count != guess
        return count == guess
