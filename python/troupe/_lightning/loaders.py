"""What Lightning iterates over in place of the program's loaders."""

import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from .._framework.combining import Mismatch, concatenate, cut
from .._loop.batches import lengths_in
from .._loop.source import Counted


class StandIn:
    """It has the real loader's attributes. `group` of that one's batches make one of its own."""

    def __init__(self, loader: Any, iterate: Callable[["StandIn"], Iterator[Any]], group: int = 1) -> None:
        self.loader, self._iterate, self._group = loader, iterate, group
        self.drops_last = bool(getattr(getattr(loader, "batch_sampler", None), "drop_last", False))

    def __getattr__(self, name: str) -> Any:
        """A stream's state is troupe's to keep."""
        if name.startswith("__") or name in ("loader", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader) // self._group if self.drops_last else -(-len(self.loader) // self._group)

    def __iter__(self) -> Iterator[Any]:
        """A program that reads `trainer.train_dataloader` itself gets real batches."""
        is_lightnings = sys._getframe(1).f_globals["__name__"].endswith(".utilities.combined_loader")
        return self._iterate(self) if is_lightnings else iter(self.loader)


@dataclass
class Group:
    """Batches of one loader, which one process would have got as one."""

    batches: list[Any]

    def spread(self, passes: int) -> list[Any]:
        """A batch for each, with the same mean if they can be joined."""
        if len(self.batches) == passes:
            return self.batches
        parts = [Counted(each, min(lengths_in(each), default=1)) for each in self.batches]
        try:
            whole, samples = concatenate(parts), sum(each.samples or 1 for each in parts)
        except Mismatch:
            return list(itertools.islice(itertools.cycle(self.batches), passes))
        if samples < passes:
            return [whole] * passes
        ends = itertools.pairwise(samples * index // passes for index in range(passes + 1))
        return [cut(whole, first, end - first, samples) for first, end in ends]


class Groups:
    def __init__(self, loader: Any, size: int) -> None:
        self._loader, self._size = StandIn(loader, iter, size), size

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Group]:
        batches, least = iter(self._loader.loader), self._size if self._loader.drops_last else 1
        while len(group := list(itertools.islice(batches, self._size))) >= least:
            yield Group(group)


class Combined:
    """Several training loaders as one stream. A short one begins again where it would in one process."""

    def __init__(self, combined: Any, mode: str, size: int) -> None:
        self._combined, self._mode, self._size = combined, mode, size
        self.datasets = list(combined.flattened)
        combined.flattened = [Groups(each, size) for each in self.datasets]

    def __iter__(self) -> Iterator[Any]:
        for step, *_ in self._combined:
            groups, form = tree_flatten(step)
            passes = max(len(each.batches) for each in groups if each)
            for batches in zip(
                *(each.spread(passes) if each else [None] * passes for each in groups), strict=True
            ):
                yield tree_unflatten(batches, form)

    def __len__(self) -> int:
        lengths = [len(each) for each in self._combined.flattened]
        return self._size * (min(lengths) if self._mode == "min_size" else max(lengths))


def of_size(samples: int) -> torch.Tensor:
    """In place of a batch that no hook reads. `self.log` finds its size."""
    return torch.empty(samples, 0)
