"""accelerate's loaders, as a Loop takes them and as transformers' Trainer must see them."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher
from torch.utils.data import DataLoader

from .._framework.evaluation import Result
from .._loop.batches import Prefetcher


def unwrapped(loader: Any) -> Any:
    return getattr(loader, "base_dataloader", loader)


class WholeGroups:
    """A batch sampler's first batches, as many as fill groups of `size`."""

    def __init__(self, batch_sampler: Any, size: int) -> None:
        self.batch_sampler, self._size = batch_sampler, size

    def __len__(self) -> int:
        return len(self.batch_sampler) // self._size * self._size

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.batch_sampler, len(self))


def for_training(prepared: Any, size: int) -> Any:
    """It gives the samples that one process would get in batches of `size` times the size."""
    loader = unwrapped(prepared)
    batch_sampler = getattr(loader, "batch_sampler", None)
    if type(sampler := getattr(batch_sampler, "sampler", None)).__name__ == "LengthGroupedSampler":
        sampler.batch_size *= size  # type: ignore[union-attr]
    if (
        size == 1
        or not getattr(batch_sampler, "drop_last", False)
        or not hasattr(loader.dataset, "__getitem__")
    ):
        return loader
    settings = {name: getattr(loader, name) for name in Prefetcher.SETTINGS}
    return DataLoader(loader.dataset, batch_sampler=WholeGroups(batch_sampler, size), **settings)


class Grouped:
    """Has the length of a loader whose batches are `size` times as large."""

    def __init__(self, loader: Any, size: int) -> None:
        self._loader, self._size = loader, size

    def __len__(self) -> int:
        return -(-len(self._loader) // self._size)

    @property
    def dataset(self) -> Any:
        return self._loader.dataset


class Replayed(Grouped):
    """Gives an evaluation's results in place of its batches, and tells accelerate which is the last."""

    def __init__(self, loader: Any, results: Iterator[Callable[[], Result]]) -> None:
        super().__init__(loader, 1)
        self._results = results
        self.current: Result  # of the batch that was last given

    def __iter__(self) -> Iterator[Any]:
        loader, is_accelerates = self._loader, hasattr(self._loader, "end_of_dataloader")
        if is_accelerates:
            loader.begin()
        for compute, following in itertools.pairwise(itertools.chain(self._results, [None])):
            result = self.current = compute()  # type: ignore[misc]
            if is_accelerates and following is None:  # it then cuts the losses to the last batch's samples
                loader.end_of_dataloader = True
                if isinstance(loader, DataLoaderDispatcher):
                    loader.remainder = result.samples
            yield {"": torch.empty(result.samples, 0)} if result.batch is None else result.batch
        if is_accelerates:
            loader.end()
