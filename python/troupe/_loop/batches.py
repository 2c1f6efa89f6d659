"""Makes this worker's batches from a source's items, and takes them to its device."""

import copy
import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate

from .group import Group
from .seeds import seed_generators
from .source import Counted, Source


def map_tensors(batch: Any, convert: Callable[[Any], Any]) -> Any:
    """A batch of the same form. `convert` gets each tensor or array, and anything else that has `to`."""
    if isinstance(batch, (torch.Tensor, np.ndarray)):
        return convert(batch)
    if isinstance(batch, (list, tuple)):
        parts = [map_tensors(each, convert) for each in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)

    if isinstance(batch, MutableMapping):
        result = copy.copy(batch)
        result.update({key: map_tensors(each, convert) for key, each in batch.items()})
        return result
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        twin = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(twin, field.name, map_tensors(getattr(batch, field.name), convert))
        return twin
    return convert(batch) if callable(getattr(batch, "to", None)) else batch


def copy_batch(batch: Any) -> Any:
    """A pass may change its batch in place, and the step may be made again."""
    return map_tensors(batch, lambda each: each.clone() if torch.is_tensor(each) else copy.deepcopy(each))


def lengths_in(batch: Any, axis: int = 0) -> set[int]:
    if isinstance(batch, (torch.Tensor, np.ndarray)):
        return set(batch.shape[axis : axis + 1])
    if isinstance(batch, (list, tuple)) and all(isinstance(each, (str, int, float)) for each in batch):
        return set() if axis else {len(batch)}
    if dataclasses.is_dataclass(batch):
        batch = vars(batch)
    parts = (
        batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, (list, tuple)) else ()
    )
    return set().union(*(lengths_in(each, axis) for each in parts))


def count_samples(batch: Any) -> int | None:
    """For a batch that was not collated from samples: the length that all its parts have, if there is one."""
    lengths = lengths_in(batch)
    return lengths.pop() if len(lengths) == 1 else None


def count_collated(batch: Any, given: int) -> int:
    """A collate_fn may drop some of the samples. Or it may put time first, and the samples second."""
    found = count_samples(batch)
    return found if found is not None and found < given and given not in lengths_in(batch, 1) else given


def seed_and_return(key: int, item: Any) -> Any:
    seed_generators(key)
    return item


@dataclass
class Request:
    """An item, and the seed for whatever is drawn in loading it."""

    key: int
    item: Any

    def __reduce__(self) -> Any:
        """A DataLoader's worker unpickles each item just before it loads it, and so is seeded for that."""
        return seed_and_return, (self.key, self.item)


class Requests:
    """A sampler that is given its items as time goes on."""

    def __init__(self) -> None:
        self.waiting: deque[Request] = deque()

    def __iter__(self) -> "Requests":
        return self

    def __next__(self) -> Request:
        if not self.waiting:
            raise StopIteration
        return self.waiting.popleft()


class Prefetcher:
    """The loader's own workers, which load what this worker expects to need."""

    SETTINGS = (
        *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn"),
        *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
    )

    def __init__(self, source: Source) -> None:
        self._requests = Requests()
        settings: dict[str, Any] = {name: getattr(source.loader, name) for name in self.SETTINGS}
        if source.has_batch_sampler:
            settings |= {"batch_sampler": self._requests}
        else:
            settings |= {"sampler": self._requests, "batch_size": None}
        self._loader = DataLoader(source.loader.dataset, generator=torch.Generator(), **settings)
        self._batches: Iterator[Any] | None = None
        self._keys: deque[int] = deque()  # of the batches to come

    def plan(self, requests: Sequence[Request]) -> None:
        """It starts afresh unless these continue the last plan, as they do not after a regroup."""
        continues = bool(self._keys) and list(self._keys) == [
            each.key for each in requests[: len(self._keys)]
        ]
        if not continues:
            self.stop()
        for request in requests[len(self._keys) :]:
            self._keys.append(request.key)
            self._requests.waiting.append(request)
        if not continues and requests:
            self._batches = iter(self._loader)

    def take(self) -> Any:
        assert self._batches is not None
        self._keys.popleft()
        return next(self._batches)

    def stop(self) -> None:
        self._keys.clear()
        self._requests.waiting.clear()
        self._batches = None


class Batches:
    def __init__(self, source: Source, group: Group) -> None:
        self._source, self._group = source, group
        self._prefetcher = Prefetcher(source) if source.is_indexed and source.loader.num_workers > 0 else None
        self._peeked: dict[int, Counted] = {}  # by their requests' keys

    def load(self, requests: Sequence[Request], count: int) -> Iterator[Counted]:
        """The first `count`. The rest are expected next."""
        peeked, self._peeked = self._peeked, {}
        if self._prefetcher:
            with self._group.loading():
                self._prefetcher.plan([each for each in requests if each.key not in peeked])
        return (peeked.get(each.key) or self._load(each) for each in itertools.islice(requests, count))

    def peek(self, requests: Sequence[Request], count: int) -> list[Counted]:
        """The same, and the next `load` does not load them again."""
        loaded = list(self.load(requests, count))
        self._peeked = {request.key: each for request, each in zip(requests, loaded, strict=False)}
        return loaded

    def stop(self) -> None:
        if self._prefetcher:
            self._prefetcher.stop()

    def load_unplanned(self, request: Request) -> Counted:
        return self._load(request, is_planned=False)

    def _load(self, request: Request, is_planned: bool = True) -> Counted:
        if self._source.is_indexed:
            batch = self._prefetcher.take() if self._prefetcher and is_planned else self._fetch(request)
            samples = len(request.item) if self._source.has_batch_sampler else None
        else:
            batch, samples = request.item.batch, request.item.samples

        device = self._group.device
        if device.type != "cpu":
            batch = map_tensors(batch, lambda each: move(each, device))
        elif not self._source.is_indexed and self._group.most > 1:
            batch = copy_batch(batch)
        return Counted(batch, count_samples(batch) if samples is None else count_collated(batch, samples))

    def _fetch(self, request: Request) -> Any:
        loader, item = self._source.loader, request.item
        dataset = loader.dataset
        if (
            self._source.has_batch_sampler
            and type(dataset) is TensorDataset
            and loader.collate_fn is default_collate
            and min(item) >= 0
        ):
            chosen = torch.from_numpy(np.array(item, np.int64))
            return [each.index_select(0, chosen.to(each.device)) for each in dataset.tensors]

        seed_generators(request.key)
        with self._group.loading():
            if not self._source.has_batch_sampler:
                return loader.collate_fn(dataset[item])
            load_all = getattr(dataset, "__getitems__", None)
            return loader.collate_fn(load_all(item) if load_all else [dataset[index] for index in item])


def move(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=True)
    return value.copy() if isinstance(value, np.ndarray) else value.to(device)
