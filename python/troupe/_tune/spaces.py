"""What a hyperparameter may be, and the values that a trial gets."""

import math
import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..errors import Refused

if TYPE_CHECKING:
    import optuna

STORABLE = type(None), bool, int, float, str


@dataclass(frozen=True)
class Space:
    suggest: Callable[["optuna.Trial", str], Any]  # of a trial and the parameter's name


def check_range(name: str, low: Any, high: Any, kind: Any = numbers.Real) -> None:
    if not (isinstance(low, kind) and isinstance(high, kind) and -math.inf < low < high < math.inf):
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


def label_of(option: Any, index: int) -> Any:
    """A study can store only scalars, and they must be the same when the search continues."""
    if type(option) in STORABLE:
        return option
    text = getattr(option, "__name__", None) or repr(option)
    return f"option {index}" if text == "<lambda>" or " at 0x" in text else text


def choice(options: Iterable[Any]) -> Space:
    listed = [] if isinstance(options, str) else list(options)
    labels = [label_of(option, index) for index, option in enumerate(listed)]
    if not labels:
        raise Refused(f"choice: expected a list of options, found {options!r}")
    if len(set(labels)) < len(labels):
        labels = [f"option {index}" for index in range(len(listed))]
    return Space(lambda trial, name: listed[labels.index(trial.suggest_categorical(name, labels))])


def sample(space: Any, trial: "optuna.Trial", name: str = "") -> Any:
    """Whatever is not a Space stays as it is. One inside a dict or a list has a dotted name in the study."""
    prefix = f"{name}." if name else ""
    if isinstance(space, Space):
        return sample(space.suggest(trial, name), trial, f"{name}.chosen")
    if type(space) in (list, tuple):
        return type(space)(sample(each, trial, f"{prefix}{index}") for index, each in enumerate(space))
    if type(space) is dict:
        return {key: sample(value, trial, f"{prefix}{key}") for key, value in space.items()}
    return space
