"""What the program has asked to keep. It is restored in place, so that its own names still lead to it."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..errors import Refused

VALUES = (type(None), bool, int, float, complex, str, bytes, tuple, np.generic, torch.Tensor, np.ndarray)


@dataclass
class StateDict:
    """In place of an object that has one. Checkpoints hold this class by its name."""

    state: Any


def is_stateful(value: object) -> bool:
    return not isinstance(value, type) and hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def items_of(value: Any) -> Iterable[tuple[Any, Any]]:
    return value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()


def merge(ours: Any, theirs: Any) -> Any:
    """The saved value: in our array, if we have one of its form."""
    is_same_form = type(ours) is type(theirs) or (torch.is_tensor(ours) and torch.is_tensor(theirs))
    if not isinstance(ours, (torch.Tensor, np.ndarray)) or not is_same_form:
        return theirs
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return theirs
    (ours.data if isinstance(ours, torch.Tensor) else ours)[...] = theirs
    return ours


def address_of(value: object) -> int | None:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return value.data_ptr()
    return value.ctypes.data if isinstance(value, np.ndarray) else None


def with_inner_schedulers(objects: Iterable[Any]) -> list[Any]:
    """And those that a SequentialLR or a ChainedScheduler holds, however deep."""
    found = list(objects)
    for each in found:  # which grows
        found += getattr(each, "_schedulers", ())
    return found


class Keep:
    def __init__(self, kept: Any, managed: Iterable[object]) -> None:
        """`managed` are the models and the optimizers, whose state the Loop has anyway."""
        self.root: Any = {} if kept is None else list(kept) if isinstance(kept, tuple) else kept
        self._managed = {id(each) for each in managed}
        if not isinstance(self.root, (dict, list)) and not is_stateful(self.root):
            raise Refused(
                f"keep: expected a dict, as in {{'scheduler': scheduler}}, found a {type(kept).__name__}"
            )
        for name, value in items_of(self.root):
            if not isinstance(value, (dict, list, *VALUES)) and not is_stateful(value):
                raise Refused(
                    f"keep[{name!r}] is a {type(value).__name__}, which cannot be restored in place; "
                    "give it state_dict and load_state_dict, or keep its contents in a dict or a list"
                )

    def objects(self) -> Iterator[Any]:
        """The stateful ones, however deep."""
        waiting = [self.root]
        for value in waiting:
            if is_stateful(value):
                yield value
            waiting += (each for _, each in items_of(value) if not isinstance(each, VALUES))

    def state(self) -> Any:
        return self._capture(self.root)

    def _capture(self, value: Any) -> Any:
        if is_stateful(value):
            return StateDict(None if id(value) in self._managed else value.state_dict())
        if not isinstance(value, (dict, list)):
            return value

        captured = copy.copy(value)
        if isinstance(captured, defaultdict) and not isinstance(captured.default_factory, type):
            captured.default_factory = None  # a lambda cannot be pickled, and the program has its own
        for key, each in items_of(value):
            captured[key] = self._capture(each)
        return captured

    def set_state(self, saved: Any, in_use: set[int | None], is_last_chance: bool) -> None:
        """`in_use` has the addresses of arrays that no entry may be written into, though it may be an alias.

        An object that the program has not made yet is passed over, unless this `is_last_chance`.
        """
        self._written = set(in_use)
        self._is_last_chance = is_last_chance
        added = {
            key: each for key, each in items_of(self.root) if isinstance(saved, dict) and key not in saved
        }
        if isinstance(self.root, dict) != isinstance(saved, dict):
            raise Refused("keep has another form than it had in the checkpoint")
        self._restore(self.root, saved, "keep")
        if isinstance(self.root, dict):  # a program that resumes may have added some
            self.root.update(added)

    def _restore(self, ours: Any, theirs: Any, name: str) -> Any:
        if isinstance(theirs, StateDict):
            if is_stateful(ours) and id(ours) not in self._managed:
                ours.load_state_dict(theirs.state)
            elif not is_stateful(ours) and self._is_last_chance:
                raise Refused(
                    f"the job has state for {name}, but this program has no such object; "
                    "make it before the training loop, since a worker that joins runs no earlier epoch"
                )
            return ours

        if isinstance(theirs, (dict, list)):
            present = dict(items_of(ours)) if type(ours) is type(theirs) else {}
            for key, each in list(items_of(theirs)):
                if isinstance(each, (StateDict, dict, list, torch.Tensor, np.ndarray)):
                    theirs[key] = self._restore(present.get(key), each, f"{name}[{key!r}]")
            if type(ours) is not type(theirs):
                return theirs
            ours.clear()
            ours.update(theirs) if isinstance(ours, dict) else ours.extend(theirs)
            return ours

        address = address_of(ours)
        if address is None or address in self._written:
            return theirs
        self._written.add(address)
        return merge(ours, theirs)
