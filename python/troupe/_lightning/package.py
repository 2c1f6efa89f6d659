"""Lightning is published under two names, each with classes of its own."""

import functools
import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Any

from ..errors import Refused

NAMES = ("lightning.pytorch", "pytorch_lightning")

# The hooks that expect a batch as its loader gave it.
TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device")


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


def recipe_of(kind: type) -> tuple[type, tuple[str, ...]]:
    """The arguments of `with_bases` that make it."""
    recipe: tuple[type, tuple[str, ...]] = vars(kind).get("_recipe", (kind, ()))
    return recipe


@functools.cache
def derive(ours: type, names: tuple[str, ...]) -> type:
    bases = [importlib.import_module(name).strategies.Strategy for name in names]
    fields = {"__module__": ours.__module__, "__doc__": ours.__doc__, "_recipe": (ours, names)}
    return type(ours.__name__.removesuffix("Mixin"), (ours, *bases), fields)


def with_bases(kind: Any, names: tuple[str, ...]) -> Any:
    """Our part of that class, on the Strategy of each package. `isinstance` takes it for `kind`."""
    derived = derive(recipe_of(kind)[0], names)
    if not (issubclass(derived, kind) or issubclass(kind, derived)):
        kind.register(derived)
    return derived


def new_strategy(ours: type, names: tuple[str, ...]) -> Any:
    return object.__new__(with_bases(ours, names))
