"""`optimizer.state` where it is partitioned. Another worker's part must not seem to be empty."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from ..errors import Refused


def refuse(what: str) -> NoReturn:
    raise Refused(
        f"{what} would hold only this worker's part of the state; call loop.optimizer_state_dict() on every "
        "worker, or set trainer.zero_stage to 0"
    )


class HeldState(defaultdict[Any, Any]):
    def __init__(self, state: Mapping[Any, Any], is_elsewhere: Callable[[Any], bool]) -> None:
        super().__init__(dict, state)
        self._is_elsewhere = is_elsewhere

    def _check(self, key: Any) -> None:
        if self._is_elsewhere(key):
            refuse("optimizer.state")

    def __missing__(self, key: Any) -> Any:
        self._check(key)
        return super().__missing__(key)

    def __contains__(self, key: Any) -> bool:
        self._check(key)
        return super().__contains__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        self._check(key)
        return super().get(key, default)

    def __reduce__(self) -> NoReturn:
        refuse("a copy of the optimizer")
