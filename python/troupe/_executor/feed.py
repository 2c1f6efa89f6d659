"""Makes batches from the samples that troupe deals."""

import bisect
import functools
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, TensorDataset, default_collate

from .._bundle import Plan
from .._data import Data, Lane, is_stream
from .chance import Strand, Use

END = object()


def read_through(source: Any) -> Iterator[Any]:
    return iter(source) if is_stream(source) else (source[index] for index in range(len(source)))


@functools.cache
def permutation(seed: int, lane: int, count: int) -> Any:
    return np.random.default_rng([seed, lane]).permutation(count)


class Cursor:
    """Reads a lane of streams in one epoch. It keeps the latest samples, in case their step is repeated."""

    def __init__(self, name: str, lane: Lane, memory: int, strand: Strand) -> None:
        self.name, self.lane, self.strand = name, lane, strand
        self.samples = itertools.chain.from_iterable(map(read_through, lane.sources))
        self.latest: deque[Any] = deque(maxlen=memory)
        self.position = 0

    @property
    def earliest(self) -> int:
        return self.position - len(self.latest)

    def take(self, first: int, count: int) -> list[Any]:
        with self.strand.resumed():
            for sample in itertools.islice(self.samples, max(0, first + count - self.position)):
                self.latest.append(sample)
                self.position += 1
            is_long = (
                self.position == self.lane.count
                and not (self.lane.is_cut or self.lane.dropped)
                and next(self.samples, END) is not END
            )

        if is_long or self.position < first + count:
            raise ValueError(
                f"{self.name}: an iterable dataset must give as many samples in every epoch; "
                f"expected {self.lane.count}, found {'more' if is_long else self.position}"
            )
        return list(itertools.islice(self.latest, first - self.earliest, first - self.earliest + count))


class Feed:
    def __init__(self, data: Data, plan: Plan, is_training: bool) -> None:
        self.data, self.plan, self.is_training = data, plan, is_training
        self.starts = [0, *itertools.accumulate(lane.count for lane in data.lanes)]
        self.cursors: dict[int, tuple[int, Cursor]] = {}  # by lane, with its epoch
        self.maps: dict[int, Any] = {
            index: lane.sources[0] if len(lane.sources) == 1 else ConcatDataset(lane.sources)
            for index, lane in enumerate(data.lanes)
            if lane.sources and not any(map(is_stream, lane.sources))
        }

    def _read_stream(self, lane: int, epoch: int, first: int, count: int) -> list[Any]:
        begun, cursor = self.cursors.get(lane, (-1, None))
        if cursor is None or begun != epoch or first < cursor.earliest:
            strand = Strand(self.plan.worker_seed, Use.STREAM, epoch, lane)
            cursor = Cursor(self.data.name, self.data.lanes[lane], 2 * self.plan.batch_size, strand)
            self.cursors[lane] = epoch, cursor
        return cursor.take(first, count)

    def batch(self, samples: list[int], epoch: int) -> Any:
        """The samples are of one lane, and numbered through all."""
        lane = bisect.bisect_right(self.starts, samples[0]) - 1
        indices = [sample - self.starts[lane] for sample in samples] if self.starts[lane] else samples
        if lane not in self.maps:
            return self.data.collate(self._read_stream(lane, epoch, indices[0], len(indices)))

        dataset = self.maps[lane]
        if self.data.lanes[lane].dropped and self.data.shuffle:  # so that each epoch drops others
            turn = hash((self.plan.seed, epoch, lane))
            indices = [(index + turn) % len(dataset) for index in indices]
        if self.is_training and self.plan.shuffle_seed:
            indices = permutation(self.plan.shuffle_seed, lane, len(dataset))[indices].tolist()
        if type(dataset) is TensorDataset and self.data.collate is default_collate:
            chosen = torch.tensor(indices)
            return [tensor.index_select(0, chosen) for tensor in dataset.tensors]
        read_many = getattr(dataset, "__getitems__", None)
        return self.data.collate(read_many(indices) if read_many else [dataset[index] for index in indices])
