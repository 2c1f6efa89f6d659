"""Carries to newcomers and checkpoints the attributes that training has changed in a module or a callback."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import nn

from .._loop.keep_history import refilled
from .._loop.memory import digest
from . import metric_updates
from .attributes import CONTAINERS, DEPTH, MODULE_FIELDS, SCALARS, is_large, is_plain, is_record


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


class ChangedState:
    """Of plain data, of torchmetrics, and of modules that are not the model's, such as a moving average."""

    def __init__(
        self, owner: Any, model: nn.Module, is_watched: Callable[[str], bool] = lambda _: True, depth: int = 0
    ) -> None:
        self._owner, self._model, self._is_watched = owner, model, is_watched
        self._first = {name: version_of(each) for name, each in self._fields()}
        self._records = {
            name: ChangedState(each, model, depth=depth + 1)
            for name, each in self._fields()
            if depth < DEPTH and is_record(each)
        }

    def _fields(self) -> Iterator[tuple[str, Any]]:
        ignored = MODULE_FIELDS if isinstance(self._owner, nn.Module) else ()
        return (
            (name, each)
            for name, each in vars(self._owner).items()
            if name not in ignored and self._is_watched(name)
        )

    def _metrics(self) -> list[Any]:
        loose = [each for _, each in self._fields() if not is_large(each) and each is not self._model]
        return list(metric_updates.metrics_in([self._owner, *loose]))

    def _other_modules(self) -> dict[str, nn.Module]:
        found = {name: each for name, each in self._fields() if isinstance(each, nn.Module)}
        ours = set(self._model.modules()) if found else ()
        return {
            name: each
            for name, each in found.items()
            if ours and not any(part in ours for part in each.modules())
        }

    def state_dict(self) -> dict[str, Any]:
        changed = {
            name: each
            for name, each in self._fields()
            if self._first.get(name, self) != version_of(each) and is_plain(each)
        }
        if any(map(torch.is_tensor, changed.values())):  # a view of a weight must stay one
            weights = {each.untyped_storage().data_ptr() for each in self._model.parameters()}
            changed = {
                name: each
                for name, each in changed.items()
                if not torch.is_tensor(each)
                or each.is_sparse
                or each.untyped_storage().data_ptr() not in weights
            }
        return {
            "folder": os.getcwd(),
            "fields": changed,
            "records": {name: each.state_dict() for name, each in self._records.items()},
            "metrics": [metric_updates.state_of(each) for each in self._metrics()],
            "modules": {name: each.state_dict() for name, each in self._other_modules().items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """What the program has not made yet is passed over, since a newcomer is given its state twice."""
        fields = vars(self._owner)
        for name, value in relocated(state["fields"], state["folder"], os.getcwd()).items():
            fields[name] = refilled(fields.get(name), value)
        for name in self._records.keys() & state["records"].keys():
            self._records[name].load_state_dict(state["records"][name])
        if len(metrics := self._metrics()) == len(state["metrics"]):
            for metric, saved in zip(metrics, state["metrics"], strict=True):
                metric_updates.set_state(metric, saved)
        for name, module in self._other_modules().items():
            if name in state["modules"]:
                module.load_state_dict(state["modules"][name])
