"""Notices workers whose weights or settings have drifted apart, as when state is missing from `keep`."""

from collections.abc import Callable

from ..errors import Refused
from . import transfers
from .group import Group
from .memory import digest, heads_of
from .models import Parameters
from .optimizers import Optimizers

CHECK_EVERY = 64  # steps; and after a regroup, at each power of two up to that


class Replicas:
    def __init__(self, parameters: Parameters, optimizers: Optimizers, group: Group) -> None:
        self._parameters, self._optimizers, self._group = parameters, optimizers, group
        self._generation = self._steps = 0

    def _begin_digest(self) -> Callable[[], int]:
        """Only the result's call waits for a GPU."""
        if self._group.most == 1:
            return int
        sums = transfers.download(self._parameters.checksums())
        settings = heads_of(self._optimizers.settings())

        def finish() -> int:
            transfers.wait()
            return hash((*sums.tolist(), digest(settings)))

        return finish

    def begin_digest_if_due(self) -> Callable[[], int]:
        """For a step's vote. A generation's workers have all made the same number of those."""
        self._steps = self._steps + 1 if self._generation == self._group.generation else 1
        self._generation = self._group.generation
        is_due = self._steps % CHECK_EVERY == 0 or self._steps.bit_count() == 1
        return self._begin_digest() if is_due and self._group.world_size > 1 else int

    def are_alike(self, operation: str) -> bool:
        """An operation."""
        return self._group.agrees(operation, self._begin_digest()())

    def require(self, are_alike: bool) -> None:
        if not are_alike:
            raise Refused(
                "the workers' weights or learning rates have come to differ; forward or training_step must "
                "not change a weight, as an embedding's max_norm or a teacher's moving average does, so do "
                "that after the step; and all other code must do the same on every worker, on one kind of "
                "processor, with whatever it counts or changes in keep= or a callback's state"
            )
