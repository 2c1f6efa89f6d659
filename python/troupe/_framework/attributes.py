"""Records and undoes what a pass does to the attributes of an object, and does it again on every worker."""

import copy
import math
import operator
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler

from .._loop import transfers
from ..errors import Refused
from .combining import is_scalar
from .inspection import accumulators, is_users

SCALARS = (type(None), bool, int, float, complex, str, bytes, PurePath, np.generic)
CONTAINERS = (dict, list, set, deque)
MODULE_FIELDS = frozenset(vars(nn.Module()))
LARGE = 4096  # items, beyond which a container that is there from the start is taken for constant data
FOLLOWED_ITEMS = 64  # the longest list whose items are looked into
DEPTH = 4
FLOAT32_ROUNDING = 2**-22

Path = tuple[Any, ...]


class Change(NamedTuple):
    path: Path
    kind: Literal["extend", "set", "refill", "delete", "set if"]  # the last has a condition: see `confirmed`
    value: Any


class Loss(NamedTuple):
    """Of a pass."""

    value: float
    samples: int
    share: float  # in the step's


def is_plain(value: Any) -> bool:
    """Whether a copy in another process means the same."""
    if isinstance(value, dict):
        return all(map(is_plain, value)) and all(map(is_plain, value.values()))
    if isinstance(value, (*CONTAINERS, tuple)):
        return all(map(is_plain, value))
    return isinstance(value, (*SCALARS, np.ndarray)) or type(value) is torch.Tensor


def is_record(value: Any) -> bool:
    """An object of the user's own that holds figures, such as an average meter."""
    if isinstance(value, (nn.Module, Dataset, DataLoader, Sampler, type)) or callable(value):
        return False
    has_users_class = is_users(cast(type, type(value))) and hasattr(value, "__dict__")
    return has_users_class or isinstance(value, SimpleNamespace)


def contents_of(owner: Any) -> Any:
    return owner if isinstance(owner, CONTAINERS) else vars(owner)


def is_large(value: Any) -> bool:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return bool(np.prod(value.shape) > 64 * LARGE)
    return isinstance(value, CONTAINERS) and len(value) > LARGE


def are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, (torch.Tensor, np.ndarray)):
        return bool(one.shape == other.shape and ((one == other) | (one != one)).all())
    return type(one) is type(other) and isinstance(one, SCALARS) and bool(one == other)


def may_compare_later(tensor: Any, before: Any) -> bool:
    """On a GPU, to compare now would wait. It then takes its old values back, even if they are the same."""
    is_writable = transfers.is_on_gpu(tensor) and tensor.is_contiguous() and not tensor.is_inference()
    return is_writable and tensor.shape == before.shape


def confirmed(changes: list[Change]) -> list[Change]:
    """After transfers.wait."""
    kept = [each for each in changes if each.kind != "set if" or each.value[0]]
    return [Change(each.path, "set", each.value[1]) if each.kind == "set if" else each for each in kept]


class Snapshot:
    """Of a container or an object, and of those within it."""

    def __init__(
        self, owner: Any, is_watched: Callable[[Any], bool], constant: set[int], depth: int = 0
    ) -> None:
        self._live, self._is_watched = contents_of(owner), is_watched
        self._is_object = not isinstance(owner, CONTAINERS)
        self._old = copy.copy(self._live)
        self._inner: dict[Any, Snapshot] = {}
        self._arrays: dict[Any, Any] = {}
        for key, value in self._watched_items():
            if isinstance(value, SCALARS) or id(value) in constant or key == "params":  # as an optimizer's
                continue
            if type(value) is torch.Tensor or isinstance(value, np.ndarray):
                if isinstance(self._live, dict) and not is_large(value):  # it may be changed in place
                    self._arrays[key] = value.detach().clone() if torch.is_tensor(value) else value.copy()
            elif depth < DEPTH and (isinstance(value, CONTAINERS) or is_record(value)):
                self._inner[key] = Snapshot(value, lambda _: True, constant, depth + 1)

    def _watched_items(self) -> Iterator[tuple[Any, Any]]:
        if isinstance(self._live, dict):
            yield from (each for each in self._live.items() if self._is_watched(each[0]))
        elif isinstance(self._live, list) and len(self._live) <= FOLLOWED_ITEMS:
            yield from enumerate(self._live)

    def undo(self, path: Path) -> list[Change]:
        changes = [change for key, each in self._inner.items() for change in each.undo((*path, key))]
        own = self._undo_keys(path) if isinstance(self._live, dict) else self._undo_items(path)
        return [*changes, *own]

    def _undo_items(self, path: Path) -> Iterator[Change]:
        live, old = self._live, self._old
        if isinstance(live, set):
            has_grown, added = live >= old, list(live - old)
        else:
            has_grown = len(live) >= len(old) and all(map(operator.is_, old, live))
            added = list(live)[len(old) :]
        if has_grown and not added:
            return
        yield Change(path, "extend", added) if has_grown else Change(path, "refill", list(live))
        refill(live, old)

    def _undo_keys(self, path: Path) -> Iterator[Change]:
        live, old = self._live, self._old
        for key, before in self._arrays.items():
            if may_compare_later(array := old[key], before):
                if live.get(key) is array:
                    differs = transfers.download(((array != before) & (array == array)).any())
                    yield Change((*path, key), "set if", (differs, array.detach().clone()))
                array.data.copy_(before)
            elif not are_equal(array, before):
                if live.get(key) is array:
                    live[key] = array.detach().clone() if torch.is_tensor(array) else array.copy()
                (array.data if torch.is_tensor(array) else array)[...] = before

        for key, value in list(live.items()):
            is_same = key in old and (
                value is old[key] or (isinstance(value, SCALARS) and are_equal(value, old[key]))
            )
            if is_same or not self._is_watched(key):
                continue
            if isinstance(value, list) and key not in old and not self._is_object:
                yield Change((*path, key), "extend", value)
            elif is_plain(value):
                yield Change((*path, key), "set", value)
            else:  # such as a file that it has opened, which each worker must have for itself
                continue
            live.__setitem__(key, old[key]) if key in old else live.pop(key)

        for key in filter(self._is_watched, old.keys() - live.keys()):
            yield Change((*path, key), "delete", None)
            live[key] = old[key]


def refill(container: Any, items: Any) -> None:
    container.clear()
    extend(container, items)


def extend(container: Any, items: Any) -> None:
    container.update(items) if isinstance(container, (set, dict)) else container.extend(items)


def holder_of(owners: Sequence[Any], path: Path) -> Any:
    holder: Any = list(owners)
    for key in path[:-1]:
        holder = contents_of(holder)[key]
    return holder


def replay(owners: Sequence[Any], passes: Sequence[list[Change]], losses: Sequence[Loss]) -> None:
    """Lists get the items of every pass, and counts their sums. Anything else follows the first batch."""
    values: dict[Path, list[Any]] = {}
    for index, changes in enumerate(passes):
        for path, kind, value in changes:
            contents, key = contents_of(holder_of(owners, path)), path[-1]
            if kind == "extend":
                extend(contents.setdefault(key, []) if isinstance(contents, dict) else contents[key], value)
            elif kind == "set":
                values.setdefault(path, []).append(value)
            elif index == 0:
                refill(contents[key], value) if kind == "refill" else contents.pop(key, None)

    for path, each in values.items():
        holder = holder_of(owners, path)
        contents_of(holder)[path[-1]] = each[0] if len(each) == 1 else merged(holder, path[-1], each, losses)


def merged(holder: Any, key: Any, values: list[Any], losses: Sequence[Loss]) -> Any:
    """What one pass over all the batches would have made of an attribute."""
    is_tally = isinstance(holder, (Counter, defaultdict))
    sums = {} if isinstance(holder, dict) else accumulators(cast(type, type(holder)))
    old = contents_of(holder).get(key, 0)
    if not (is_tally or key in sums) or not all(map(is_numeric, [old, *values])):
        return values[0]

    steps = [each - old for each in values]
    is_whole = not any(torch.as_tensor(each).is_floating_point() for each in steps)
    if is_whole and not (
        sums.get(key) and all(are_equal(each, steps[0]) and abs(each) == 1 for each in steps)
    ):
        return sum(steps, old)
    is_ambiguous = all(each.samples == 1 for each in losses)
    if (
        len(losses) == len(steps)
        and not is_ambiguous
        and (total := added_loss(old, steps, losses)) is not None
    ):
        return old + total
    if all(are_equal(each, values[0]) for each in values):
        return values[0]
    raise Refused(
        f"the training step adds a number from its batch to {type(holder).__name__}.{key}, and troupe cannot "
        "tell whether the workers' are sums or means; log it with on_epoch=True, keep it in a torchmetrics "
        "Metric, or append it to a list"
    )


def added_loss(old: Any, steps: list[Any], losses: Sequence[Loss]) -> Any:
    """What one pass would have added, if each has added its loss, or its loss times its samples."""
    if not all(is_scalar(each) for each in steps):
        return None
    rounding = FLOAT32_ROUNDING * abs(float(old)) if torch.is_tensor(steps[0]) else 0

    def have_added(amounts: Iterable[float]) -> bool:
        pairs = zip(map(float, steps), amounts, strict=True)
        return all(math.isclose(*pair, rel_tol=1e-5, abs_tol=rounding + 1e-9) for pair in pairs)

    if have_added(each.value for each in losses):
        return sum(step * each.share for step, each in zip(steps, losses, strict=True))
    if have_added(each.value * each.samples for each in losses):
        samples = sum(each.samples for each in losses)
        return sum(
            step * (each.share * samples / each.samples) for step, each in zip(steps, losses, strict=True)
        )
    return None


def is_numeric(value: Any) -> bool:
    return isinstance(value, (int, float, np.number, np.ndarray, torch.Tensor))
