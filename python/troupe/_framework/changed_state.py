"""Carries to newcomers and checkpoints the attributes that training has changed in a module or a callback."""

import functools
import os
from collections.abc import Callable, Iterator
from numbers import Real
from pathlib import Path, PurePath
from typing import Any, cast

import numpy as np
import torch
from torch import nn
from torch.utils.data import IterableDataset

from .._loop.keep_history import refilled
from .._loop.memory import digest
from .._loop.saved_tensors import address_of_storage
from .._loop.source import parts_of
from . import metric_updates
from .attributes import CONTAINERS, DEPTH, MODULE_FIELDS, SCALARS, is_large, is_plain, is_record
from .inspection import is_users


def version_of(value: Any) -> Any:
    """It differs once the value has changed."""
    if isinstance(value, SCALARS):
        return repr(value)
    if torch.is_tensor(value):
        return id(value), value.is_inference() or value._version
    if isinstance(value, np.ndarray):
        return id(value), digest(value)
    if not isinstance(value, (*CONTAINERS, tuple)):
        return id(value)
    if is_large(value):
        return id(value), len(value)
    return [version_of(each) for each in (value.items() if isinstance(value, dict) else value)]


def relocated(value: Any, old: str, new: str) -> Any:
    """With its paths in the one folder moved to the other, as from one node's copy to another's."""
    if old == new:
        return value
    if isinstance(value, (str, PurePath)) and Path(value).is_relative_to(old):
        return type(value)(Path(new, Path(value).relative_to(old)))
    if type(value) is dict:
        return {relocated(key, old, new): relocated(each, old, new) for key, each in value.items()}
    return [relocated(each, old, new) for each in value] if type(value) is list else value


class ChangedFields:
    """An object's own attributes. A module's parameters and buffers are not among them."""

    def __init__(self, owner: Any, is_watched: Callable[[str], bool] = lambda _: True) -> None:
        self._owner, self._is_watched = owner, is_watched
        self._first = {name: version_of(each) for name, each in self.all()}

    def all(self) -> Iterator[tuple[str, Any]]:
        ignored = MODULE_FIELDS if isinstance(self._owner, nn.Module) else ()
        fields = vars(self._owner).items()
        return ((name, each) for name, each in fields if name not in ignored and self._is_watched(name))

    def changed(self, may_travel: Callable[[Any], bool]) -> dict[str, Any]:
        changed = (
            (name, each) for name, each in self.all() if self._first.get(name, self) != version_of(each)
        )
        return {name: each for name, each in changed if may_travel(each)}

    def set(self, values: dict[str, Any]) -> None:
        fields = vars(self._owner)
        for name, value in values.items():
            fields[name] = refilled(fields.get(name), value)


class DatasetState:
    """The settings of a loader's map-style datasets, which a curriculum may change. Not their caches."""

    def __init__(self, loader: Any) -> None:
        parts = parts_of(loader)
        datasets = (
            each for each in parts if hasattr(each, "__getitem__") and is_users(cast(type, type(each)))
        )
        self._fields = [ChangedFields(each) for each in datasets if not isinstance(each, IterableDataset)]

    def state_dict(self) -> dict[int, Any]:
        return dict(enumerate(each.changed(lambda value: isinstance(value, Real)) for each in self._fields))

    def load_state_dict(self, state: dict[int, Any]) -> None:
        for fields, values in zip(self._fields, state.values(), strict=False):
            fields.set(values)


class ChangedState:
    """Of plain data, of torchmetrics, and of modules that are not the model's, such as a moving average.

    That of the model itself covers the attributes of its submodules.
    """

    def __init__(
        self, owner: Any, model: nn.Module, is_watched: Callable[[str], bool] = lambda _: True, depth: int = 0
    ) -> None:
        self._owner, self._model, self._fields = owner, model, ChangedFields(owner, is_watched)
        self._records = {
            name: ChangedState(each, model, depth=depth + 1)
            for name, each in self._fields.all()
            if depth < DEPTH and is_record(each)
        }
        parts = model.named_modules() if owner is model else ()
        self._submodules = {
            name: ChangedFields(each) for name, each in parts if name and not metric_updates.is_metric(each)
        }

    def _metrics(self) -> list[Any]:
        loose = [each for _, each in self._fields.all() if not is_large(each) and each is not self._model]
        return list(metric_updates.metrics_in([self._owner, *loose]))

    def _other_modules(self) -> dict[str, nn.Module]:
        found = {name: each for name, each in self._fields.all() if isinstance(each, nn.Module)}
        ours = set(self._model.modules()) if found else ()
        return {
            name: each
            for name, each in found.items()
            if ours and not any(part in ours for part in each.modules())
        }

    def state_dict(self) -> dict[str, Any]:
        weights = functools.cache(lambda: {address_of_storage(each) for each in self._model.parameters()})

        def may_travel(value: Any) -> bool:
            """A view of a weight must stay one."""
            is_dense = torch.is_tensor(value) and not value.is_sparse
            return is_plain(value) and not (is_dense and address_of_storage(value) in weights())

        def is_no_activation(value: Any) -> bool:
            return may_travel(value) and not getattr(value, "requires_grad", False)

        submodules = {name: each.changed(is_no_activation) for name, each in self._submodules.items()}
        return {
            "folder": os.getcwd(),
            "fields": self._fields.changed(may_travel),
            "submodules": {name: each for name, each in submodules.items() if each},
            "records": {name: each.state_dict() for name, each in self._records.items()},
            "metrics": [metric_updates.state_of(each) for each in self._metrics()],
            "modules": {name: each.state_dict() for name, each in self._other_modules().items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """What the program has not made yet is passed over, since a newcomer is given its state twice."""
        self._fields.set(relocated(state["fields"], state["folder"], os.getcwd()))
        for name in self._submodules.keys() & state["submodules"].keys():
            self._submodules[name].set(state["submodules"][name])
        for name in self._records.keys() & state["records"].keys():
            self._records[name].load_state_dict(state["records"][name])
        if len(metrics := self._metrics()) == len(state["metrics"]):
            for metric, saved in zip(metrics, state["metrics"], strict=True):
                metric_updates.set_state(metric, saved)
        for name, module in self._other_modules().items():
            if name in state["modules"]:
                module.load_state_dict(state["modules"][name])
