"""What a hyperparameter may be, and the values that a trial gets."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..errors import Refused

if TYPE_CHECKING:
    import optuna

STORABLE = type(None), bool, int, float, str


@dataclass(frozen=True)
class Space:
    suggest: Callable[["optuna.Trial", str], Any]  # of a trial and the parameter's name


def check_range(name: str, low: Any, high: Any, kind: type = numbers.Real) -> None:
    if not (isinstance(low, kind) and isinstance(high, kind) and -math.inf < low < high < math.inf):  # type: ignore[operator]
        what = "numbers" if kind is numbers.Real else "whole numbers"
        raise Refused(f"{name}: expected two {what}, the lower first, found {low!r} and {high!r}")


def uniform(low: float, high: float) -> Space:
    check_range("uniform", low, high)
    return Space(lambda trial, name: trial.suggest_float(name, low, high))


def loguniform(low: float, high: float) -> Space:
    check_range("loguniform", low, high)
    if low <= 0:
        raise Refused(f"loguniform: expected numbers above 0, found {low!r}")
    return Space(lambda trial, name: trial.suggest_float(name, low, high, log=True))


def randint(low: int, high: int) -> Space:
    """From `low` to `high` - 1, as in Ray Tune."""
    check_range("randint", low, high, numbers.Integral)
    return Space(lambda trial, name: trial.suggest_int(name, int(low), int(high) - 1))


def choice(options: Iterable[Any]) -> Space:
    """A study can store only scalars, so it has any other option by its name or its repr."""
    listed = [] if isinstance(options, str) else list(options)
    labels = [
        each if type(each) in STORABLE else getattr(each, "__name__", None) or repr(each) for each in listed
    ]
    if not labels or len(set(labels)) < len(labels):
        raise Refused(f"choice: expected a list of options that differ, found {options!r}")
    return Space(lambda trial, name: listed[labels.index(trial.suggest_categorical(name, labels))])


def sample(space: Mapping[str, Any], trial: "optuna.Trial", prefix: str = "") -> dict[str, Any]:
    """Whatever is not a Space stays as it is. One in an inner dict has a dotted name in the study."""

    def value_of(name: str, value: Any) -> Any:
        if isinstance(value, Space):
            return value.suggest(trial, name)
        return sample(value, trial, f"{name}.") if type(value) is dict else value

    return {key: value_of(f"{prefix}{key}", value) for key, value in space.items()}
