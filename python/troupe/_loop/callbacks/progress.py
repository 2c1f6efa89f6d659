"""What callbacks can learn of the job, and what they have asked of it. Checkpoints hold these by name."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass
class Requests:
    """One worker's, until all have seen everyone's."""

    stop: bool = False
    checkpoint: bool = False
    rate: float | None = None
    applied_rate: float | None = None  # at once, since the update comes before the next exchange
    written: int = 0  # a digest of what has been written to parameters

    def __bool__(self) -> bool:
        return self != Requests()


@dataclass
class Metric:
    value: float
    step: int
    is_frequent: bool  # in every step, so that on_log gets it only every trainer.log_every


@dataclass
class Progress:
    step: int = 0  # the last one taken
    epoch: int = 0
    losses: list[float] = field(default_factory=list)  # of this epoch's steps
    owes_join_post: bool = False
    owes_after_optimizer_step: bool = False
    swapped: tuple[str, ...] = ()  # the tensor states that are swapped in since the last update, in order
    is_stopping: bool = False
    first_stopped_section: int = sys.maxsize  # which began when that was true already

    requests: Requests = field(default_factory=Requests)
    proportions: list[float] = field(default_factory=list)  # see rates.py

    metrics: dict[str, Metric] = field(default_factory=dict)  # the latest
    unreported: dict[tuple[int, int], dict[str, Metric]] = field(default_factory=dict)  # by epoch and step

    def take_rows(self, log_every: int) -> Iterator[tuple[int, int, dict[str, float]]]:
        """Each epoch and step that on_log has yet to hear of, with its metrics."""
        unreported, self.unreported = self.unreported, {}
        for (epoch, step), metrics in unreported.items():
            is_due = step % log_every == 0
            if row := {name: each.value for name, each in metrics.items() if is_due or not each.is_frequent}:
                yield epoch, step, row
