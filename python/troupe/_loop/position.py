"""Where a program is in its own code, and how a newcomer gets there.

A *section* is one use of `loop.epochs`, or of `loop.steps` outside any. A newcomer runs the program from its
top, and catches up: each loop passes over what is behind the job's position. The code between those loops
does run, so its shared operations are answered from a record of what the others got. It decides which loops
are entered, so it also sees the step and `keep` as the others did then: see keep_history.py.

The code between two sections is a *gap*. A section that the program leaves by `break` is closed some way into
the gap, so its checkpoint has the effects of the code before that place. A worker that restores it arrives
there, and not at the loop's end.
"""

from dataclasses import dataclass, field
from typing import Literal

Place = Literal["start", "before step", "in step", "end"]
Closer = Literal["its end", "a call", "the next section", "the exit"]
Answer = tuple[str, list[bytearray]]  # an operation's name, and every worker's part


@dataclass
class Position:
    """Checkpoints hold this class by its name."""

    place: Place = "start"  # of the latest boundary. At "end", `section` is the one that has ended.
    section: int = 0
    gap_steps: list[int] = field(default_factory=lambda: [0])  # the steps taken before each section so far
    epoch: int = 0
    passes: int = 0  # earlier calls of `steps` in this epoch
    pass_steps: list[int] = field(default_factory=list)  # the steps taken before each of those, and this one
    step: int = 0  # within this pass
    losses: list[float] = field(default_factory=list)  # of this step's inner loops so far
    accumulated: tuple[tuple[float, int], ...] = ()  # a framework's losses and samples, since its last update
    is_pass_open: bool = False  # at "end": the program left `steps` before the data ran out
    is_epoch_open: bool = False  # at "end": and `epochs` before the epoch's end
    closed_by: Closer = "its end"  # at "end"

    def is_past_a_section(self) -> bool:
        return self.section > 0 or self.place == "end"

    def of_pass(self) -> tuple[int, int, int]:
        return self.section, self.epoch, self.passes


class Record:
    """The answers that a newcomer could need: those outside any section, and those of this epoch and step."""

    def __init__(self) -> None:
        self.answers: dict[str, list[Answer]] = {}  # by scope
        self._scope = ""
        self._replayed: dict[str, int] = {}

    def enter(self, scope: str, is_afresh: bool = False) -> None:
        self._scope = scope
        if is_afresh:
            self.forget(scope)

    def add(self, name: str, parts: list[bytearray]) -> None:
        answers = self.answers.setdefault(self._scope, [])
        answers.append((name, parts))
        self._replayed[self._scope] = len(answers)

    def forget(self, *scopes: str) -> None:
        for scope in scopes:
            self.answers.pop(scope, None)

    def peek(self) -> Answer | None:
        answers, index = self.answers.get(self._scope, []), self._replayed.get(self._scope, 0)
        return answers[index] if index < len(answers) else None

    def replay(self, name: str) -> list[bytearray] | None:
        """The next answer of that name in this scope. A newcomer may not ask for all that the others did."""
        answers = self.answers.get(self._scope, [])
        for index in range(self._replayed.get(self._scope, 0), len(answers)):
            if answers[index][0] == name:
                self._replayed[self._scope] = index + 1
                return answers[index][1]
        return None
