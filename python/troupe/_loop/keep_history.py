"""The plain values in `keep`, as they were after each section and at the start of the epoch under way.

A newcomer's program runs the code at those places, and may compute a variable there from what it has kept.
Tensors and objects may be large, so they are left out.
"""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .keep import items_of

Values = dict[tuple[Any, ...], Any]  # by the keys that lead to each, through dicts

SCALARS = (type(None), bool, int, float, str, np.number, np.bool_)


def is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, SCALARS)


def plain_values(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from plain_values(each, (*path, key))
    elif is_plain(value):
        yield path, value
    elif isinstance(value, list) and not path:
        for index, each in enumerate(value):
            yield from plain_values(each, (index,))


def copied(values: Values) -> Values:
    copy: Values = pickle.loads(pickle.dumps(values))
    return copy


def refilled(ours: Any, value: Any) -> Any:
    """The value, in our own dicts and lists where we have them, since the program may have names for them."""
    if ours is value or type(ours) is not type(value) or not isinstance(ours, (dict, list)):
        return value
    present = dict(items_of(ours))
    for key, each in items_of(value):
        value[key] = refilled(present.get(key), each)
    ours.clear()
    ours.update(value) if isinstance(ours, dict) else ours.extend(value)
    return ours


def put_back(values: Values, root: Any) -> None:
    for path, value in copied(values).items():
        holder, place, key = None, root, None
        for key in path:
            holder = place if isinstance(place, dict) or key in dict(items_of(place)) else None
            place = holder.setdefault(key, {}) if isinstance(holder, dict) else holder and holder[key]
        value = refilled(place, value)
        if holder is not None:
            holder[key] = value


@dataclass
class KeepHistory:
    """Checkpoints hold this class by its name."""

    at_epoch: Values = field(default_factory=dict)

    # By section: the values, and apart from them the new items of each list that has only grown.
    changes: dict[int, tuple[Values, Values]] = field(default_factory=dict)

    def after_section(self, section: int) -> Values:
        if section not in self.changes:
            return {}
        values: Values = {}
        for number, (replaced, appended) in self.changes.items():
            if number <= section:
                values = replaced | {path: values[path] + items for path, items in appended.items()}
        return values

    def note_epoch(self, root: Any) -> None:
        self.at_epoch = copied(dict(plain_values(root)))

    def note_section(self, section: int, root: Any) -> None:
        self.changes.pop(section, None)
        before, now = self.after_section(max(self.changes, default=-1)), dict(plain_values(root))
        appended = {
            path: now.pop(path)[len(old) :]
            for path, old in before.items()
            if isinstance(old, list) and isinstance(now.get(path), list) and now[path][: len(old)] == old
        }
        self.changes[section] = copied(now), copied(appended)
