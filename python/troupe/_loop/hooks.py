"""The places in a Loop at which hooks fire. This class serves a Loop with no callbacks: see callbacks/."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from .state_files import StateFiles


class Hooks:
    # A worker's beginning and end

    def set_up(self) -> None:
        """Once the Loop is whole."""

    def tear_down(self) -> None:
        """At the program's end, with the other workers."""

    def close(self, problem: BaseException | None) -> None:
        """Last, and alone, however the program has ended."""

    def require_all_workers(self, operation: str) -> None:
        """Refuses an operation inside a hook that only some of them fire."""

    # What reaches newcomers and checkpoints

    def save(self, files: StateFiles) -> Any:
        """Inside a call to the engine."""

    def load(self, saved: Any, is_last_time: bool) -> None:
        """Twice, as state.py explains."""

    # Sections, epochs and validation

    def begin_fit(self, epochs: range | None) -> None:
        """`epochs` is None for `loop.steps` by itself."""

    def begin_epoch(self) -> None:
        """Before the program's own code for it."""

    def begin_validation(self) -> None:
        """Before a `loop.map`."""

    def score(self, function: Callable[[Any], Any], batch: Any, index: int) -> Any:
        return function(batch)

    def end_scoring(self) -> None:
        """After a `loop.map`, before the program's own code."""

    def end_epoch(self) -> None:
        """If one is open."""

    def end_fit(self) -> None:
        """Once the section's checkpoint is stored."""

    # Steps

    def before_passes(self) -> None:
        """Before each inner loop's boundary, since no other operation may come between those."""

    def has_requests(self) -> bool:
        """For the step's vote."""
        return False

    def after_passes(self, has_requests: bool) -> None:
        """Straight after that vote, which says whether any worker has some."""

    def after_backward(self, scale: float) -> None:
        """The step is recorded. `scale` is what its loss and gradient have been multiplied by."""

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        """On a worker that has arrived."""

    def end_step(self) -> None:
        """For a framework, which knows when the step's own code is over."""

    def catch_up_with_program(self) -> None:
        """Ends the validation, and any step that the program has left."""

    @property
    def is_stopping(self) -> bool:
        return False
