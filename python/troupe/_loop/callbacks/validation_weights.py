"""What a validation's start hooks have done to the weights, such as putting an average in their place.

The program's own code runs between the scoring and the end hooks. It may save the weights or change them, so
for that time those changes are undone.
"""

from collections.abc import Callable

import torch

from ...errors import Refused
from ...notices import say_once
from ..memory import bytes_of

NOTICE = (
    "validation scores the weights that a callback has put in place, but the program's own "
    "checkpoints have the trained ones; the callback best_model keeps those that scored best"
)


class Write:
    """Of one parameter. It is made before the hook writes."""

    def __init__(self, name: str, parameter: torch.Tensor) -> None:
        self._name, self._parameter = name, parameter
        self._before = self._hidden = bytes_of(parameter).clone()

    def exchange(self) -> None:
        shown = bytes_of(self._parameter)
        hidden, self._hidden = self._hidden, shown.clone()
        shown.copy_(hidden)

    def finish(self) -> None:
        """An end hook puts back what it had read, which the program may have changed since."""
        shown = bytes_of(self._parameter)
        if torch.equal(self._hidden, self._before):
            return
        if not torch.equal(shown, self._before):
            raise Refused(
                f"a callback changed {self._name} as a validation began, and the program changed it before "
                "that ended; let the callback make a lasting change in another hook"
            )
        shown.copy_(self._hidden)


class ValidationWeights:
    def __init__(self) -> None:
        self._exchanges: list[Callable[[], None]] = []  # each undoes itself
        self._writes: dict[str, Write] = {}
        self._is_hidden = False

    def note_swap(self, swap: Callable[[], None]) -> None:
        self._exchanges.append(swap)

    def note_write(self, name: str, parameter: torch.Tensor) -> None:
        if name not in self._writes:
            self._writes[name] = write = Write(name, parameter)
            self._exchanges.append(write.exchange)

    def hide(self, is_main: bool) -> None:
        """An operation, as is `show`."""
        if self._exchanges and is_main:
            say_once(NOTICE)
        if not self._is_hidden:
            self._is_hidden = True
            for exchange in reversed(self._exchanges):
                exchange()

    def show(self) -> None:
        if self._is_hidden:
            self._is_hidden = False
            for exchange in self._exchanges:
                exchange()

    def finish(self) -> None:
        """After the end hooks."""
        self._exchanges.clear()
        while self._writes:
            self._writes.popitem()[1].finish()
