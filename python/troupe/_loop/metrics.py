"""What the program logs. Each worker keeps its own values until all have seen everyone's."""

import math
import pickle
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from .. import _engine
from ..errors import Refused
from . import transfers
from .group import Group


class Metrics:
    def __init__(self, group: Group) -> None:
        self._group = group
        self.pending: list[tuple[int, str, Any]] = []  # each with its step; a value may still be on its way
        self.listener: Callable[[int, str, float], None] = lambda *_: None  # gets each that is published

    def log(self, step: int, name: str, value: Any) -> None:
        if (
            not isinstance(name, str)
            or not name
            or "\0" in name
            or name.encode(errors="replace").decode() != name
        ):
            raise Refused(f"log: expected a name, found {name!r}")
        if transfers.is_on_gpu(value) and value.numel() == 1 and not value.is_complex():
            self.pending.append((step, name, transfers.download(value)))
            return
        try:
            number = float(value.detach() if hasattr(value, "detach") else value)
        except (TypeError, ValueError, RuntimeError):
            raise Refused(f"log: {name} must be one number, and not this {type(value).__name__}") from None
        self.pending.append((step, name, number))

    def settled(self) -> list[tuple[int, str, float]]:
        """The pending values, as numbers."""
        if any(type(value) is not float for *_, value in self.pending):
            transfers.wait()
        return [(step, name, float(value)) for step, name, value in self.pending]

    def publish(self, operation: str = "loop.log") -> None:
        """An operation. The nth value of a step and a name is the mean over the workers that logged one."""
        values: dict[tuple[int, str, int], list[float]] = defaultdict(list)
        for part in self._group.all_gather(operation, pickle.dumps(self.settled())):
            seen: Counter[tuple[int, str]] = Counter()
            for step, name, value in pickle.loads(part):
                values[step, name, seen[step, name]].append(value)
                seen[step, name] += 1
        self.pending.clear()

        for (step, name, _), each in sorted(values.items(), key=lambda item: item[0][0]):
            mean = each[0] if min(each) == max(each) and not math.isnan(sum(each)) else sum(each) / len(each)
            _engine.record_metric(step, name, mean)
            self.listener(step, name, mean)
