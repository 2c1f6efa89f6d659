"""A loader as a sequence of items that every worker reads alike.

The items of a DataLoader over a map-style dataset are its sampler's indices, so a worker loads only its own
batches. Anything else is a stream, whose items are the batches themselves.
"""

import copy
import itertools
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    IterableDataset,
    Subset,
    TensorDataset,
)

from ..errors import Refused
from . import transfers
from .group import Group
from .keep import is_stateful
from .memory import bytes_of, digest, has_gpu_tensor, heads_of
from .seeds import Seeds, key_of, seed_generators

COMPARED_BYTES = 64 << 20  # of each tensor of a dataset, between workers
WRAPPED = ("dataset", "datasets", "batch_sampler", "sampler")  # the attributes in which a loader's parts lie
WITHOUT_MEMORY = ("torch.utils.data.", "builtins", "accelerate.data_loader", "troupe.")  # modules of samplers


@dataclass
class Counted:
    """A stream's batch, with the number of its samples if that is known."""

    batch: Any
    samples: int | None
    on_host: Any = field(default=None, kw_only=True)  # as its loader gave it, if it has gone to a GPU

    def pin_memory(self) -> "Counted":
        pin: Any = torch.utils.data._utils.pin_memory.pin_memory
        return Counted(pin(self.batch), self.samples)


@dataclass
class CountingCollate:
    collate: Callable[[list[Any]], Any]

    def __call__(self, samples: list[Any]) -> Counted:
        return Counted(self.collate(samples), len(samples))


@dataclass
class SplitLoader:
    """A loader whose every batch is a whole step. `split` cuts its indices, or its Counted, into passes."""

    loader: Any
    split: Callable[[Any], list[Any]]

    def __iter__(self) -> Iterator[Any]:
        yield from self.loader

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        """For a program that looks at `dataset` or `batch_size`."""
        if name.startswith("_") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)


def parts_of(whole: Any, stops_at: Callable[[Any], bool] = lambda _: False) -> list[Any]:
    """A loader, and the datasets and samplers within it, each once."""
    found, waiting = {}, [whole]
    while waiting:
        part = waiting.pop()
        if part is None or id(part) in found:
            continue
        found[id(part)] = part
        for name in () if stops_at(part) else WRAPPED:
            inner = getattr(part, "__dict__", {}).get(name)
            waiting += inner if name == "datasets" and isinstance(inner, list) else [inner]
    return list(found.values())


def has_set_epoch(part: Any) -> bool:
    return callable(getattr(part, "set_epoch", None))


def is_split_by_rank(part: Any) -> bool:
    """Whether it has taken a share for itself as it was made, as a DistributedSampler does."""
    fields = getattr(part, "__dict__", {})
    shares = fields.get("num_replicas", fields.get("world_size"))
    return "rank" in fields and isinstance(shares, int) and shares > 1


def describe_dataset(dataset: Any) -> Any:
    """What can be known of its contents without loading a sample."""
    if type(dataset) is Subset:
        return digest(dataset.indices), describe_dataset(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return [describe_dataset(each) for each in dataset.datasets]
    return [each[:1] for each in dataset.tensors] if type(dataset) is TensorDataset else None


def digest_of_tensors(loader: Any) -> int:
    """Of the samples that lie in TensorDatasets. Of a large tensor, it takes rows that are evenly spread."""
    tensors = [each for part in parts_of(loader) if type(part) is TensorDataset for each in part.tensors]
    dense = [each for each in tensors if each.layout == torch.strided and each.numel() > 0]
    rows = [each[:: -(-each.nbytes // COMPARED_BYTES)].detach().cpu().contiguous() for each in dense]
    return zlib.crc32(b"".join(zlib.crc32(bytes_of(each).numpy().data).to_bytes(4) for each in rows))


class Source:
    def __init__(self, loader: Any, name: str) -> None:
        self.split = loader.split if isinstance(loader, SplitLoader) else None
        loader = loader.loader if self.split else loader
        if not hasattr(loader, "__iter__") or isinstance(loader, (str, torch.Tensor)):
            raise Refused(
                f"{name}: expected a DataLoader or other iterable of batches, found a {type(loader).__name__}"
            )
        for part in parts_of(loader):
            if is_split_by_rank(part):
                raise Refused(
                    f"{name}: its {type(part).__name__} would split the data a second time; "
                    "write the loader as for one process"
                )

        is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
        self.loader, self.name, self._is_plain = loader, name, is_plain
        self.is_indexed = is_plain and not isinstance(loader.dataset, IterableDataset)
        self.has_batch_sampler = is_plain and loader.batch_sampler is not None
        self._items = loader
        if self.is_indexed:
            self._items = loader.batch_sampler if self.has_batch_sampler else loader.sampler
        elif self.has_batch_sampler:
            self._items = copy.copy(loader)
            self._items.collate_fn = CountingCollate(loader.collate_fn)

        # What can save a stream's position. A dataset in the loader's own workers is out of reach.
        owner = loader.dataset if is_plain and loader.num_workers == 0 else loader
        self.stateful = owner if is_stateful(owner) and not self.is_indexed else None

        generators = (getattr(part, "__dict__", {}).get("generator") for part in parts_of(loader))
        self._generators = list(
            {id(each): each for each in generators if isinstance(each, torch.Generator)}.values()
        )

    def describe(self) -> str:
        if not self.is_indexed:
            return "a stream"
        dataset = self.loader.dataset
        length = f"{len(dataset)} samples" if hasattr(dataset, "__len__") else "samples"
        size = getattr(self._items, "batch_size", None)
        return (
            f"{length} in batches of {size}, with the digest {digest(describe_dataset(dataset)) % 2**32:08x}"
        )

    def has_own_memory(self) -> bool:
        """Whether a pass may depend on earlier ones, other than through the generators."""
        sampler = self._items.sampler if type(self._items) is BatchSampler else self._items
        return not (self.is_indexed and type(sampler).__module__.startswith(WITHOUT_MEMORY))

    def may_load_ahead(self) -> bool:
        """Whether a batch may be loaded before the step in front of it has ended.

        A loader's own workers do that anyway. Without them, that step may change what comes next: a dataset's
        contents, a sampler's curriculum, or a generator that the sampler shares.
        """
        return self._is_plain and self.loader.num_workers > 0

    def generator_states(self) -> list[torch.Tensor]:
        return [each.get_state() for each in self._generators]

    def set_generator_states(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=False):
            generator.set_state(state)

    def set_epoch(self, epoch: int) -> None:
        """A part that has the method tells those within it."""
        for part in filter(has_set_epoch, parts_of(self.loader, stops_at=has_set_epoch)):
            part.set_epoch(epoch)

    def iterate(self, is_first_pass: bool) -> Iterator[Any]:
        """A DataLoader draws its workers' seed here. So does this, and the sampler gets the same numbers."""
        items = iter(self._items)
        if self.is_indexed and (is_first_pass or not self.loader.persistent_workers):
            torch.empty((), dtype=torch.int64).random_(generator=self.loader.generator)
        if self.is_indexed:
            return map(list, items) if self.has_batch_sampler else items  # a sampler may reuse its list
        return items if self.has_batch_sampler else (Counted(each, None) for each in items)

    def digest(self, items: list[Any]) -> int:
        if not self.is_indexed:
            return digest([len(items), *(each.batch for each in items[:1])])
        dataset = self.loader.dataset
        indices = items[0] if items and self.has_batch_sampler else items
        samples = [dataset[index] for index in indices[:1]] if type(dataset) is list else []  # none is loaded
        return digest([items, samples])

    def begin_digest(self, items: list[Any], is_on_gpu: bool, is_unsplit: bool = False) -> Callable[[], int]:
        """A stream may give batches that are on the GPU already. Only the result's call waits for that."""
        take = self.unsplit_digest if is_unsplit else self.digest
        if is_on_gpu and not self.is_indexed and items and has_gpu_tensor(items[0].batch):
            on_host = [Counted(heads_of(items[0].batch), items[0].samples), *items[1:]]

            def finish() -> int:
                transfers.wait()
                return take(on_host)

            return finish
        value = take(items)
        return lambda: value

    def unsplit_digest(self, items: list[Any]) -> int:
        """One that stays the same if a job resumes on other workers, which cut a step differently."""
        if not self.split:
            return self.digest(items)
        if self.is_indexed:
            return self.digest([[index for each in items for index in each]])
        return sum(each.samples or 1 for each in items)

    def disagreement(self) -> str:
        what = (
            "dataset or its sampler gave the workers different samples"
            if self.is_indexed
            else "batches differ between workers"
        )
        return (
            f"{self.name}: the {what}; it must give what it would in one process, "
            "so seed any generator of its own, let a sampler do the shuffling, and do not split it by rank"
        )


class Pass:
    """One iteration over a source, in chunks. What the source draws depends only on `key` and the chunk."""

    def __init__(self, source: Source, seeds: Seeds, group: Group, key: int, is_first: bool) -> None:
        self._source, self._seeds, self._group, self._key, self._is_first = (
            source,
            seeds,
            group,
            key,
            is_first,
        )
        self._items: Iterator[Any] | None = None
        self.chunks = 0  # that have been read, with any empty one at the end
        self.has_ended = False
        self._may_draw_later = source.has_own_memory()

    def read(self, size: int | None) -> list[Any]:
        """With no size, all that is left."""
        if self.chunks == 0 or self._may_draw_later:
            seed_generators(key_of(self._key, self.chunks))
        with self._group.loading():
            if self._items is None:
                with self._seeds.beginning_a_pass():
                    self._items = self._source.iterate(self._is_first)
                    chunk = list(itertools.islice(self._items, size))
            else:
                chunk = list(itertools.islice(self._items, size))
        self.chunks += 1
        self.has_ended = size is None or len(chunk) < size
        split = self._source.split
        return [part for item in chunk for part in split(item)] if split else chunk
