"""Lightning is published under two names, each with classes of its own."""

import functools
import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Any

from ..errors import Refused

NAMES = ("lightning.pytorch", "pytorch_lightning")


def imported_names() -> tuple[str, ...]:
    """Or else the first that is installed."""
    if names := tuple(name for name in NAMES if name in sys.modules):
        return names
    for name in NAMES:
        if importlib.util.find_spec(name.partition(".")[0]):
            return (name,)
    raise Refused("troupe.lightning needs Lightning; install it with `pip install lightning`")


def package_of(thing: object) -> ModuleType | None:
    """The one from which its class derives."""
    for base in type(thing).__mro__:
        for name in NAMES:
            if base.__module__.startswith(f"{name}."):
                return sys.modules[name]
    return None


@functools.cache
def with_lightning_bases(ours: type, names: tuple[str, ...]) -> type:
    bases = [importlib.import_module(name).strategies.Strategy for name in names]
    return type(ours.__name__, (ours, *bases), {"__module__": ours.__module__, "_without_bases": ours})


def new_strategy(ours: type, names: tuple[str, ...]) -> Any:
    return object.__new__(with_lightning_bases(vars(ours).get("_without_bases", ours), names))
