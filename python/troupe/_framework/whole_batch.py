"""The batch of all the workers together, for hooks that read it. Every worker then loads all of it."""

from collections.abc import Callable, Sequence
from typing import Any

from .._loop.batches import Request
from .._loop.memory import digest
from .._loop.seeds import Use, key_of, seed_generators
from .._loop.source import Counted
from ..errors import Refused
from .combining import Mismatch, concatenate, cut
from .loop import FrameworkLoop


def step_samples(loop: FrameworkLoop) -> int:
    """Without loading them."""
    assert loop.iteration.upcoming
    source, items = loop.state.reader.source, loop.iteration.upcoming[0]
    if not source.is_indexed:
        return sum(each.samples or 1 for each in items)
    return sum(map(len, items)) if source.has_batch_sampler else len(items)


class WholeBatch:
    def __init__(
        self, loop: FrameworkLoop, prepare: Callable[[Any], Any], is_own_share: bool = False
    ) -> None:
        """`prepare` is applied to each part. With `is_own_share`, the parts are only this worker's."""
        assert loop.iteration.upcoming
        self._loop, self._prepare = loop, prepare
        requests = loop.passes.requests(loop.iteration.upcoming, of_all_workers=not is_own_share)
        count = len(loop.passes.requests(loop.iteration.upcoming[:1], of_all_workers=not is_own_share))
        self._requests = requests[:count]
        self.parts = [
            self._prepared(request, each)
            for request, each in zip(self._requests, loop.passes.batches.load(requests, count), strict=True)
        ]
        self.is_joined, self.is_whole = False, True
        self.batch = self._join() if self.parts else None
        self._digest = None if self.is_joined else digest(self.batch)
        loop.state.seeds.reseed(Use.STEP, loop.state.reader.passes, loop.state.position.step)

    def _prepared(self, request: Request, loaded: Counted) -> Counted:
        seed_generators(key_of(request.key, 1))
        return Counted(self._prepare(loaded.batch), loaded.samples)

    def _join(self) -> Any:
        try:
            whole, self.is_joined = concatenate(self.parts), True
            return whole
        except Mismatch:
            source = self._loop.state.reader.source
        if not (source.is_indexed and source.has_batch_sampler):
            self.is_whole = False
            return self.parts[0].batch
        request = Request(self._requests[0].key, [index for each in self._requests for index in each.item])
        return self._prepared(request, self._loop.passes.batches.load_unplanned(request)).batch

    def for_passes(self) -> Sequence[Counted]:
        """With any changes that hooks have made to the whole."""
        if len(self.parts) == 1 or not self.is_joined:
            if not self.is_joined and digest(self.batch) != self._digest:
                raise Refused(
                    "a hook changed the step's batch, whose parts differ in shape, so they cannot take the "
                    "change; make it in training_step or on_after_batch_transfer"
                )
            return self.parts

        sizes = [each.samples or 0 for each in self.parts]
        return [
            Counted(cut(self.batch, sum(sizes[:index]), size, sum(sizes)), size)
            for index, size in enumerate(sizes)
        ]
