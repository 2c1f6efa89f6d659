"""What `fit` was given as data, checked in its caller."""

import copy
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, SequentialSampler

from ..errors import Refused

COUNTING_S = 20


def is_stream(source: object) -> bool:
    """As opposed to a map-style dataset."""
    return isinstance(source, IterableDataset) or not hasattr(source, "__getitem__")


@dataclass
class Data:
    name: str
    sources: list[Any] = field(default_factory=list)
    loader: DataLoader[Any] | None = None  # the first, if they came in any

    @property
    def has_streams(self) -> bool:
        return any(map(is_stream, self.sources))

    @property
    def has_own_order(self) -> bool:
        """Whether a sampler or a batch sampler of the program's decides it."""
        return self.loader is not None and shuffles(self.loader) is None

    @property
    def batch_size(self) -> int | None:
        return None if self.loader is None else self.loader.batch_size


def shuffles(loader: DataLoader[Any]) -> bool | None:
    """None if it does neither that plainly, nor reads in order."""
    sampler: object = loader.sampler
    if loader.batch_size is None:
        return None
    if type(sampler) is RandomSampler and not sampler.replacement and sampler._num_samples is None:
        return True
    return False if type(sampler) is SequentialSampler or is_stream(loader.dataset) else None


def count_samples(source: Any, limit: int | None, remedy: str) -> int:
    """A stream with no length is read, as a copy."""
    if isinstance(source, Sized):
        return len(source)
    count, deadline = 0, time.monotonic() + COUNTING_S
    for count, _ in enumerate(itertools.islice(copy.deepcopy(source), limit), 1):  # noqa: B007
        if time.monotonic() > deadline:
            raise Refused(
                f"a {type(source).__name__} has not ended after {COUNTING_S} s, and may be endless; {remedy}"
            )
    return count


def take_loader(loader: DataLoader[Any], data: Data) -> object:
    if type(loader).__iter__ is not DataLoader.__iter__ or loader.batch_sampler is None:
        raise Refused(
            f"{data.name}: a {type(loader).__name__} that has its own __iter__ or batch_size=None cannot be "
            "split among the workers; use troupe.Loop or troupe.lightning.Strategy"
        )

    first = data.loader = loader if data.loader is None else data.loader
    if first is not loader and shuffles(first) is None:
        raise Refused(f"{data.name}: a DataLoader with a sampler of its own must be the only one")
    if len({(each.batch_size, shuffles(each), each.collate_fn) for each in (first, loader)}) > 1:
        raise Refused(f"{data.name}: its DataLoaders differ in batch_size, shuffle or collate_fn")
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
        data.sources.append(take_loader(item, data) if isinstance(item, DataLoader) else item)
        check_source(data.sources[-1], name)
    if data.sources and all(isinstance(each, Sized) and len(each) == 0 for each in data.sources):
        raise Refused(f"{name} has no samples")
    return data
