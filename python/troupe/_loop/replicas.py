"""Notices workers whose weights or settings have drifted apart, as when state is missing from `keep`."""

from collections.abc import Callable

from ..errors import Refused
from . import transfers
from .group import Group
from .memory import checksums, digest, heads_of
from .optimizers import Optimizers
from .placement import Placement

CHECK_EVERY = 64  # steps; and after a regroup, at each power of two up to that


def is_check_due(steps: int) -> bool:
    return steps % CHECK_EVERY == 0 or steps.bit_count() == 1


def require_alike(are_alike: bool) -> None:
    if not are_alike:
        raise Refused(
            "the workers' weights or learning rates have come to differ; forward or training_step must "
            "not change a weight, as an embedding's max_norm or a teacher's moving average does, so do "
            "that after the step; and all other code must do the same on every worker, on one kind of "
            "processor, with whatever it counts or changes in keep= or a callback's state"
        )


class Replicas:
    def __init__(self, placement: Placement, optimizers: Optimizers, group: Group) -> None:
        self._placement, self._optimizers, self._group = placement, optimizers, group
        self._generation = self._steps = 0

    def _begin_digest(self) -> Callable[[], int]:
        """Only the result's call waits for a GPU."""
        if self._group.most == 1:
            return int
        tensors = self._placement.replicated()
        sums = transfers.download(checksums(tensors)) if tensors else None
        settings = heads_of(self._optimizers.settings())

        def finish() -> int:
            transfers.wait()
            return hash((*(() if sums is None else sums.tolist()), digest(settings)))

        return finish

    def begin_digest_if_due(self) -> Callable[[], int]:
        """For a step's vote. A generation's workers have all made the same number of those."""
        self._steps = self._steps + 1 if self._generation == self._group.generation else 1
        self._generation = self._group.generation
        return self._begin_digest() if is_check_due(self._steps) and self._group.world_size > 1 else int

    def check(self, operation: str) -> None:
        """An operation."""
        require_alike(self._group.agrees(operation, self._begin_digest()()))
