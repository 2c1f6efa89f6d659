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
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, TensorDataset, default_collate

from . import cuda, transfers
from .group import Group
from .memory import is_dense
from .seeds import generators_kept, seed_generators
from .source import Counted, Source


def map_tensors(batch: Any, convert: Callable[[Any], Any], whole: type = torch.Tensor) -> Any:
    """A batch of the same form. `convert` gets each tensor or array, and anything else that has `to`.

    A container of the class `whole` is not taken apart.
    """
    if isinstance(batch, (torch.Tensor, np.ndarray, whole)):
        return convert(batch)
    if isinstance(batch, (list, tuple)):
        parts = [map_tensors(each, convert, whole) for each in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)

    if isinstance(batch, MutableMapping):
        result = copy.copy(batch)
        result.update({key: map_tensors(each, convert, whole) for key, each in batch.items()})
        return result
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        twin = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(twin, field.name, map_tensors(getattr(batch, field.name), convert, whole))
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


class Upload:
    """A batch on its way to a GPU, from pinned memory, beside the stream that computes."""

    def __init__(self, batch: Any, device: torch.device, copies_resident: bool) -> None:
        """With `copies_resident`, a tensor that is there already is copied too."""
        self._device, self._copies_resident = device, copies_resident
        self._under_way: dict[int, torch.Tensor] = {}  # by their ids
        self._batch = map_tensors(batch, self._begin, PackedSequence)

    def _begin(self, value: Any) -> Any:
        is_plain = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested
        if not (is_plain and value.is_cpu) or value.requires_grad or value.is_quantized:
            return value
        moved = cuda.upload_aside(cuda.pinned(value if is_dense(value) else value.contiguous()), self._device)
        self._under_way[id(moved)] = moved
        return moved

    def _finish(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value.copy()
        if id(value) in self._under_way:
            return value
        is_tensor = isinstance(value, torch.Tensor)
        return value.to(self._device, copy=self._copies_resident) if is_tensor else value.to(self._device)

    def finish(self) -> Any:
        """For the current stream, which also moves whatever is not a plain tensor."""
        if self._under_way:
            cuda.await_uploads(list(self._under_way.values()), self._device)
        return map_tensors(self._batch, self._finish, PackedSequence)


@dataclass
class Ahead:
    """A batch that was loaded before its turn."""

    key: int
    loaded: Counted | Exception  # which is raised when that turn comes


class Batches:
    def __init__(self, source: Source, group: Group) -> None:
        self._source, self._group = source, group
        self._prefetcher = Prefetcher(source) if source.is_indexed and source.loader.num_workers > 0 else None
        self._peeked: dict[int, Counted] = {}  # by their requests' keys
        self._loads_ahead = group.is_on_gpu and source.may_load_ahead()
        self._expected: deque[Request] = deque()  # that are still to be loaded, in their order
        self._ahead: Ahead | None = None
        self._may_repeat = group.most > 1  # a step's passes

    def load(self, requests: Sequence[Request], count: int) -> Iterator[Counted]:
        """The first `count`. The rest are expected next."""
        peeked, self._peeked = self._peeked, {}
        self._may_repeat |= self._group.is_on_gpu and count > 1  # if a count was assumed wrongly
        self._expected = deque(each for each in requests if each.key not in peeked)
        if ahead := self._ahead:
            if self._expected and self._expected[0].key == ahead.key:
                self._expected.popleft()
            else:
                self._ahead = None
        if self._prefetcher:
            with self._group.loading():
                self._prefetcher.plan(list(self._expected))
        return (peeked.get(each.key) or self._load_next() for each in itertools.islice(requests, count))

    def load_ahead(self) -> None:
        """Just before the host waits for a GPU, which is then still busy."""
        if not self._loads_ahead or self._ahead or not self._expected:
            return
        request = self._expected.popleft()
        with generators_kept(self._group.device):
            try:
                loaded: Counted | Exception = self._begin(request, is_planned=True)
            except Exception as problem:
                loaded = problem
        self._ahead = Ahead(request.key, loaded)

    def peek(self, requests: Sequence[Request], count: int) -> list[Counted]:
        """The same as `load`, and the next `load` does not load them again."""
        loaded = list(self.load(requests, count))
        self._peeked = {request.key: each for request, each in zip(requests, loaded, strict=False)}
        return loaded

    def stop(self) -> None:
        self._expected, self._ahead = deque(), None
        if self._prefetcher:
            self._prefetcher.stop()

    def load_unplanned(self, request: Request) -> Counted:
        return self._finish(self._begin(request, is_planned=False))

    def _load_next(self) -> Counted:
        ahead, self._ahead = self._ahead, None
        loaded = ahead.loaded if ahead else self._begin(self._expected.popleft(), is_planned=True)
        if isinstance(loaded, Exception):
            raise loaded
        return self._finish(loaded)

    def _begin(self, request: Request, is_planned: bool) -> Counted:
        """The result's batch may be an Upload."""
        if self._source.is_indexed:
            batch = self._prefetcher.take() if self._prefetcher and is_planned else self._fetch(request)
            given = len(request.item) if self._source.has_batch_sampler else None
        else:
            batch, given = request.item.batch, request.item.samples

        samples = count_samples(batch) if given is None else count_collated(batch, given)
        may_be_used_again = not self._source.is_indexed and self._may_repeat
        if self._group.is_on_gpu and self._group.moves_batches:
            return Counted(Upload(batch, self._group.device, may_be_used_again), samples, on_host=batch)
        return Counted(copy_batch(batch) if may_be_used_again else batch, samples)

    def _finish(self, begun: Counted) -> Counted:
        if isinstance(begun.batch, Upload):
            begun.batch = begun.batch.finish()
        return begun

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
            return [each.index_select(0, transfers.upload(chosen, each.device)) for each in dataset.tensors]

        seed_generators(request.key)
        with self._group.loading():
            if not self._source.has_batch_sampler:
                return loader.collate_fn(dataset[item])
            load_all = getattr(dataset, "__getitems__", None)
            return loader.collate_fn(load_all(item) if load_all else [dataset[index] for index in item])
