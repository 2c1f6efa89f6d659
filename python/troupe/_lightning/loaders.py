"""What Lightning iterates over in place of the program's loaders."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch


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


class Combined:
    """Several training loaders as one stream."""

    def __init__(self, combined: Any, mode: str) -> None:
        self._combined, self._mode, self.datasets = combined, mode, list(combined.flattened)

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, *_ in self._combined)

    def __len__(self) -> int:
        lengths = [len(each) for each in self.datasets]
        return min(lengths) if self._mode == "min_size" else max(lengths)


def of_size(samples: int) -> torch.Tensor:
    """In place of a batch that no hook reads. `self.log` finds its size."""
    return torch.empty(samples, 0)
