"""loop.map: shares a loader's batches among the workers, and gives each of them every result."""

import pickle
from collections.abc import Callable
from typing import Any

import torch

from .. import _engine
from ..errors import Refused
from . import serialization
from .batches import Batches, Request
from .group import Group
from .memory import digest
from .seeds import Use, key_of, seed_generators
from .source import Pass, Source
from .state import State

STREAM_WINDOW = 8  # batches for each worker that are held at once, in case they must be shared out again
OPERATION = "loop.map"


class Map:
    def __init__(self, function: Callable[[Any], Any], loader: Any, state: State, group: Group) -> None:
        self._function, self._state, self._group = function, state, group
        self._source = Source(loader, "loop.map's loader")
        self._batches = Batches(self._source, group)
        self.name = f"loop.map over {self._source.describe()}"
        self.digest = digest(self.name)
        self._key = state.seeds.key(Use.MAP, group.step, self.digest)

    def run(self, is_shared: bool) -> list[bytearray]:
        """Each batch's result, packed."""
        self._is_shared = is_shared
        state, source = self._state, self._source
        buffers = serialization.dumps(state.modules.buffers()) if self._group.most > 1 else None
        reading = Pass(source, state.seeds, self._group, self._key, is_first=True)
        results: list[bytearray] = []
        while not reading.has_ended:
            if source.is_indexed:
                items = self._first_workers(reading.read(None))
            else:
                items = self._agreed(reading.read(STREAM_WINDOW * state.reader.batches_per_step))
            results += self._share_out(items, len(results))
        self._batches.stop()

        if buffers and buffers != serialization.dumps(state.modules.buffers()):
            raise Refused(
                "loop.map: the function changed the model's buffers, as batch norm does in train mode, "
                "and each worker has seen only its own batches; call model.eval() first"
            )
        return results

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

    def _share_out(self, items: list[Any], first: int) -> list[bytearray]:
        """It goes round again only for what a lost worker had."""
        done: dict[int, bytearray] = {}
        while missing := [index for index in range(len(items)) if index not in done]:
            mine = missing[self._group.rank :: self._group.world_size] if self._is_shared else missing
            requests = [Request(key_of(self._key, first + index, 0), items[index]) for index in mine]
            for index, loaded in zip(mine, self._batches.load(requests, len(mine)), strict=True):
                done[index] = self._apply(loaded.batch, first + index)

            if self._is_shared:
                for part in self._group.all_gather(
                    OPERATION, pickle.dumps({index: done[index] for index in mine})
                ):
                    done |= pickle.loads(part)
        return [done[index] for index in range(len(items))]

    def _apply(self, batch: Any, index: int) -> bytearray:
        _engine.enter_phase("validation")  # which also shows that the worker makes progress
        seed_generators(key_of(self._key, index, 1))
        with torch.no_grad():
            result = self._state.hooks.score(self._function, batch, index)
        try:
            return bytearray().join(serialization.dump_pieces(result))
        except (pickle.PicklingError, AttributeError, TypeError) as problem:
            raise Refused(f"loop.map: the function's results must pickle: {problem}") from problem
