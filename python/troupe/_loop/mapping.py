"""loop.map: shares a loader's batches among the workers, and gives each of them every result."""

import pickle
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .. import _engine
from ..errors import Refused
from . import serialization
from .batches import Batches, Request
from .group import Group
from .memory import digest
from .seeds import Use, key_of, seed_generators
from .source import Counted, Pass, Source
from .state import State

STREAM_WINDOW = 8  # batches for each worker that are held at once, in case they must be shared out again
OPERATION = "loop.map"

Window = tuple[int, list[Any], list[Any]]  # the index of its first item, its items, and the next one's


class Map:
    def __init__(self, function: Callable[[Any], Any], loader: Any, state: State, group: Group) -> None:
        self._function, self._state, self._group = function, state, group
        self._source = Source(loader, "loop.map's loader")
        self._batches = Batches(self._source, group)
        self.name = f"loop.map over {self._source.describe()}"
        self.digest = digest(self.name)
        self.window = STREAM_WINDOW * max(group.most, state.reader.batches_per_step)
        self._key = state.seeds.key(Use.MAP, group.step, self.digest)

    def run(self, is_shared: bool) -> list[bytearray]:
        """Each batch's result, packed."""
        results: list[bytearray] = []
        for first, items, _ in self.windows(is_shared, None if self._source.is_indexed else self.window):
            results += self.share_out(items, first)
        return results

    def windows(self, is_shared: bool, size: int | None, limit: int | None = None) -> Iterator[Window]:
        """Reads up to `limit` items, `size` at a time."""
        self._is_shared = is_shared
        reading = Pass(self._source, self._state.seeds, self._group, self._key, is_first=True)
        try:
            if self._source.is_indexed:
                items = self._first_workers(reading.read(limit))
                size = size or len(items) or 1
                for first in range(0, len(items), size):
                    yield first, items[first : first + size], items[first + size : first + 2 * size]
                return

            first, size = 0, size or self.window
            while not reading.has_ended and first != limit:
                items = self._agreed(reading.read(size if limit is None else min(size, limit - first)))
                yield first, items, []
                first += len(items)
        finally:
            self._batches.stop()

    def _first_workers(self, indices: list[Any]) -> list[Any]:
        """A newcomer's sampler has not been through the earlier epochs, so all take one worker's indices."""
        while self._is_shared and self._group.world_size > 1:
            if first := self._group.all_gather(
                OPERATION, pickle.dumps(indices) if self._group.rank == 0 else b""
            )[0]:
                return list(pickle.loads(first))
        return indices

    def _agreed(self, items: list[Any]) -> list[Any]:
        if self._is_shared and not self._group.agrees(OPERATION, self._source.digest(items)):
            raise Refused(self._source.disagreement())
        return items

    def share_out(self, items: list[Any], first: int, later: Sequence[Any] = ()) -> list[bytearray]:
        """It goes round again only for what a lost worker had. The `later` items are prefetched."""
        group, done = self._group, dict[int, bytearray]()
        buffers = self._packed_buffers()
        while missing := [index for index in range(len(items)) if index not in done]:
            if self._is_shared:
                self._state.placement.end_reads(OPERATION)
            share = slice(group.rank, None, group.world_size) if self._is_shared else slice(None)
            mine, both = missing[share], [*items, *later]
            requests = [
                Request(key_of(self._key, first + index, 0), both[index])
                for index in [*mine, *range(len(items), len(both))[share]]
            ]
            ours = (
                self._apply(loaded, first + index)
                for index, loaded in zip(mine, self._batches.load(requests, len(mine)), strict=True)
            )
            results = self._attempt(ours)
            if results is None:
                continue

            done |= zip(mine, results, strict=True)
            if self._is_shared:
                for part in group.all_gather(OPERATION, pickle.dumps({index: done[index] for index in mine})):
                    done |= pickle.loads(part)

        if buffers != self._packed_buffers():
            raise Refused(
                "loop.map: the function changed the model's buffers, as batch norm does in train mode, "
                "and each worker has seen only its own batches; call model.eval() first"
            )
        return [done[index] for index in range(len(items))]

    def _attempt(self, results: Iterator[bytearray]) -> list[bytearray] | None:
        """Computes them. At stage 3 that needs the other workers, so a failure voids it."""
        state = self._state
        if not (self._is_shared and state.placement.is_sharded):
            return list(results)
        with state.gathering.attempt():
            computed = list(results)
            state.gathering.serve()
        return computed if self._group.end_attempt(OPERATION, array("d")) else None

    def _packed_buffers(self) -> bytes:
        return serialization.dumps(self._state.modules.buffers()) if self._group.most > 1 else b""

    def _compute(self, loaded: Counted, index: int) -> Any:
        return self._state.hooks.score(self._function, loaded.batch, index)

    def _apply(self, loaded: Counted, index: int) -> bytearray:
        _engine.enter_phase("validation")  # which also shows that the worker makes progress
        seed_generators(key_of(self._key, index, 1))
        with torch.no_grad():
            result = self._compute(loaded, index)
        self._batches.load_ahead()
        try:
            return bytearray().join(serialization.dump_pieces(result))
        except (pickle.PicklingError, AttributeError, TypeError) as problem:
            raise Refused(f"loop.map: the function's results must pickle: {problem}") from problem
