"""What `fit` was given as data, checked and dealt to lanes."""

import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from .errors import Refused


def is_stream(source: object) -> bool:
    """As opposed to a map-style dataset."""
    return isinstance(source, IterableDataset) or not hasattr(source, "__getitem__")


@dataclass
class Lane:
    sources: list[Any]
    count: int
    is_cut: bool = False  # it goes on, but the job ends first
    dropped: int = 0  # in each epoch, beside `count`


@dataclass
class Data:
    name: str
    sources: list[Any] = field(default_factory=list)
    collate: Callable[[list[Any]], Any] = default_collate
    lanes: list[Lane] = field(default_factory=list)

    # What DataLoaders said.
    batch_size: int | None = None
    shuffle: bool | None = None
    drops_last: bool = False
    seeds: list[int] = field(default_factory=list)  # of the generators that they shuffle with

    @property
    def samples(self) -> int:
        return sum(lane.count for lane in self.lanes)

    @property
    def has_streams(self) -> bool:
        return any(map(is_stream, self.sources))

    def with_set_epoch(self) -> list[Any]:
        """Each once, even inside a Subset or the like. One that has set_epoch answers for those inside it."""
        seen, waiting = {}, list(self.sources)
        while waiting:
            each = waiting.pop(0)
            if id(each) not in seen and not hasattr(each, "set_epoch"):
                several = getattr(each, "datasets", None)
                several = list(several.values()) if isinstance(several, dict) else several
                waiting += several if isinstance(several, (list, tuple)) else [getattr(each, "dataset", None)]
            seen[id(each)] = each
        return [each for each in seen.values() if hasattr(each, "set_epoch")]

    def deal(self, lanes: int, batch_size: int, most_steps: int | None) -> None:
        """Lane r reads sources r, r + lanes and so on. A stream with no length is read, to count it."""
        share = batch_size // lanes
        limit = None if most_steps is None else most_steps * share
        for first in range(lanes):
            sources = self.sources[first::lanes]
            counts = [count_samples(source, limit) for source in sources]
            is_cut = any(
                n == limit and not isinstance(s, Sized) for s, n in zip(sources, counts, strict=True)
            )
            self.lanes.append(Lane(sources, sum(counts), is_cut))

        for lane in self.lanes:
            lane.dropped = lane.count % share if self.drops_last else 0
            lane.count -= lane.dropped
        if self.sources and self.samples == 0:
            raise Refused(f"{self.name} has no samples{' in whole batches' if self.drops_last else ''}")


def count_samples(source: Any, limit: int | None) -> int:
    if isinstance(source, Sized):
        return len(source)
    count, patience = 0, time.monotonic() + 10
    for count, _ in enumerate(itertools.islice(source, limit), 1):  # noqa: B007
        if time.monotonic() > patience:
            patience = math.inf
            warnings.warn(
                f"still counting a {type(source).__name__}; give it __len__, "
                "or if it is for training, set max_steps",
                stacklevel=1,
            )
    return count


def unwrap(loader: DataLoader[Any], data: Data) -> object:
    sampler: object = loader.sampler
    shuffles = type(sampler) is RandomSampler and not sampler.replacement and sampler._num_samples is None
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise Refused(f"{data.name}: a {type(loader).__name__} with its own __iter__ is not supported")
    if loader.batch_size is None:
        raise Refused(
            f"{data.name}: a batch_sampler or batch_size=None is not supported; troupe makes the batches"
        )
    if not (shuffles or type(sampler) is SequentialSampler or is_stream(loader.dataset)):
        raise Refused(f"{data.name}: a {type(sampler).__name__} is not supported; troupe deals the samples")
    if loader.num_workers > 0 and loader.worker_init_fn is not None:
        raise Refused(f"{data.name}: a worker_init_fn is not supported; troupe starts no loader processes")
    if loader.num_workers > 1 and is_stream(loader.dataset):
        raise Refused(
            f"{data.name}: num_workers={loader.num_workers} is not supported for an iterable dataset, "
            "whose batches depend on it; use 0"
        )
    if loader.num_workers > 0:
        warnings.warn(
            f"{data.name}: num_workers has no effect; each worker loads its own samples", stacklevel=5
        )

    said = (loader.batch_size, shuffles, loader.collate_fn)
    if data.batch_size is not None and said != (data.batch_size, data.shuffle, data.collate):
        raise Refused(f"{data.name}: its DataLoaders differ in batch_size, shuffle or collate_fn")
    data.batch_size, data.shuffle, data.collate = said
    data.drops_last |= loader.drop_last
    if isinstance(sampler, RandomSampler) and sampler.generator is not None:
        data.seeds.append(sampler.generator.initial_seed())
    return loader.dataset


def check_source(source: object, name: str) -> None:
    kind = type(source).__name__
    if isinstance(source, tuple) and all(hasattr(each, "shape") for each in source):
        raise Refused(f"{name}: expected a dataset, found a tuple of arrays; use TensorDataset(x, y)")
    if isinstance(source, Iterator) and not isinstance(source, IterableDataset):
        raise Refused(f"{name}: a {kind} can be read only once; wrap what makes it in an IterableDataset")
    if isinstance(source, (str, bytes, dict)) or not isinstance(
        source, Iterable if is_stream(source) else Sized
    ):
        raise Refused(
            f"{name}: expected a dataset (with __len__ and __getitem__, or with __iter__), "
            f"a DataLoader or a list of them, found a {kind}"
        )


def is_list_of_sources(given: object) -> bool:
    """A list of samples is a dataset itself."""
    return isinstance(given, (list, tuple)) and all(
        isinstance(item, (Dataset, DataLoader)) or (isinstance(item, Iterable) and is_stream(item))
        for item in given
    )


def gather(given: Any, name: str) -> Data:
    data = Data(name)
    items: Sequence[Any] = [] if given is None else given if is_list_of_sources(given) else [given]
    for item in items:
        data.sources.append(unwrap(item, data) if isinstance(item, DataLoader) else item)
        check_source(data.sources[-1], name)
    return data
