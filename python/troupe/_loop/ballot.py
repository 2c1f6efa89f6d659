"""What the workers add up in a step's vote."""

from array import array
from collections.abc import Sequence
from typing import Any

FLAGS = ("must_repeat", "wants_frozen", "has_collectives", "has_metrics", "has_requests")


class Ballot:
    """The numbers of a step's vote. Each batch has its own places, so that no sum depends on the workers."""

    def __init__(self, batches: int, tensors: int, numbers: int) -> None:
        sizes = {"flags": len(FLAGS), "data": 3, "replicas": 3}
        sizes |= {"weights": batches, "losses": batches, "samples": batches}
        sizes |= {"used": tensors, "cleared": tensors}
        sizes |= {f"numbers {index}": numbers for index in range(batches if numbers else 0)}
        self.values = array("d", bytes(8 * sum(sizes.values())))
        self._parts, rest = {}, memoryview(self.values)
        for name, size in sizes.items():
            self._parts[name], rest = rest[:size], rest[size:]

    def __getitem__(self, name: str) -> Any:
        return self._parts[name]

    def __setitem__(self, name: str, values: Sequence[float]) -> None:
        self._parts[name][: len(values)] = array("d", values)
