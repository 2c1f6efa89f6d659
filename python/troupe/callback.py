"""Callbacks in Python: their hooks, and the check of their signatures."""

import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .errors import Refused, suggest

Form = tuple[str, ...]

# What stands in Python for the arguments that a hook takes in C, after `self` and the trainer.
C_EXTRAS = {
    "const troupe_outputs *": "outputs",
    "const char *": "exception",
    "const void *, size_t": "checkpoint",
    "const char *const *, const double *, size_t": "metrics",
    "int": "is_last_joiner",
}

# Lightning passes these, which C has no use for.
LIGHTNING_EXTRAS: dict[str, list[Form]] = {
    "setup": [("stage",)],
    "on_train_batch_start": [("batch", "batch_idx")],
    "on_before_optimizer_step": [("optimizer",)],
    "on_train_batch_end": [("outputs", "batch", "batch_idx")],
    "on_validation_batch_start": [("batch", "batch_idx"), ("batch", "batch_idx", "dataloader_idx")],
    "on_validation_batch_end": [
        ("outputs", "batch", "batch_idx"),
        ("outputs", "batch", "batch_idx", "dataloader_idx"),
    ],
    "on_save_checkpoint": [("checkpoint",)],
    "teardown": [("stage",)],
}
OTHER_LOOPS = ("on_test_", "on_predict_", "on_sanity_check_")  # which `fit` and `validate` do not run
LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")


class Callback:
    """A base for callbacks, though any object with hooks will do.

    Each worker runs a copy. Hooks are methods with the names of <troupe/callback.h>, and fire as it says.
    They take a troupe.Worker and the module, and optionally what Lightning passes after those. State that
    must reach a newcomer or a checkpoint goes through `state_dict` and `load_state_dict`.
    """


@dataclass(frozen=True)
class Hook:
    function: Callable[..., Any]
    extras: Form


@dataclass(frozen=True)
class Rule:
    forms: list[Form]  # in which it may take more than (trainer, module)
    is_joinables: bool


@functools.cache
def hook_table() -> dict[str, Rule]:
    """The table against which plugins are checked, in its order."""
    from . import _engine  # which `import troupe` does not load

    table = {}
    for name, c_forms, is_joinables in _engine.hooks():
        extras = [each.partition("troupe_trainer *")[2].strip(", )") for each in c_forms]
        forms = [(C_EXTRAS[each],) for each in extras if each] + LIGHTNING_EXTRAS.get(name, [])
        table[name] = Rule(forms, is_joinables)
    return table


def is_lightnings(thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] in LIGHTNING


def overrides(owner: object, name: str) -> bool:
    """Whether it has that method, other than from Lightning's base classes."""
    method = getattr(owner, name, None)
    return callable(method) and not is_lightnings(method)


def is_named_as(parameter: inspect.Parameter, extra: str) -> bool:
    return parameter.name.lstrip("_") in (extra, "")


def match(function: Callable[..., Any], name: str, leading: Form) -> Form | None:
    """The extras that it takes. They go by name, since a count cannot tell an older form from today's."""
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        return None
    parameters = inspect.signature(function).parameters.values()
    if any(each.kind == each.KEYWORD_ONLY and each.default is each.empty for each in parameters):
        return None

    named = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    first, rest = named[: len(leading)], named[len(leading) :]
    extras = {extra for rule in hook_table().values() for form in rule.forms for extra in form}
    if any(each.name in extras for each in first):
        return None
    if any(each.kind == each.VAR_POSITIONAL for each in parameters):
        if name == "on_train_epoch_end":  # it could mean either form
            return None
        forms = [form for form in [*hook_table()[name].forms, ()] if len(form) >= len(rest)]
    else:
        forms = [form for form in [(), *hook_table()[name].forms] if len(leading) + len(form) == len(named)]
    return next((form for form in forms if all(map(is_named_as, rest, form))), None)


def find_hooks(owner: object, is_module: bool = False) -> dict[str, Hook]:
    leading = () if is_module else ("trainer", "module")
    title = f"{'module' if is_module else 'callback'} {type(owner).__name__}"
    hooks = {}
    for name, rule in hook_table().items():
        if not overrides(owner, name):
            continue
        function = getattr(owner, name)
        extras = match(function, name, leading)
        if extras is None:
            expected = " or ".join(f"({', '.join(('self', *leading, *form))})" for form in [(), *rule.forms])
            found = inspect.signature(getattr(function, "__func__", function))
            raise Refused(f"{title}: hook {name}: expected a plain method {expected}, found {found}")
        hooks[name] = Hook(function, extras)

    joinable = [name for name, rule in hook_table().items() if rule.is_joinables]
    if 0 < len(hooks.keys() & joinable) < len(joinable):
        raise Refused(f"{title}: a joinable needs all of {', '.join(joinable[:-1])} and {joinable[-1]}")
    return hooks


def check_callback(callback: object) -> None:
    name = type(callback).__name__
    if isinstance(callback, type):
        raise Refused(f"callbacks: expected an instance, found the class {callback.__name__}")
    stock = [base for base in type(callback).__mro__ if is_lightnings(base) and base.__name__ != "Callback"]
    if stock:
        raise Refused(
            f"callback {name}: Lightning's {stock[0].__name__} needs a real LightningModule; "
            "use checkpoint={...}, or a stock callback such as {'plugin': 'early_stopping'} or 'best_model'"
        )

    known = hook_table()
    for method in dir(callback):
        is_unknown = method.startswith("on_") and method not in known and not method.startswith(OTHER_LOOPS)
        if is_unknown and overrides(callback, method):
            raise Refused(f"callback {name}: there is no hook {method}{suggest(method, known)}")
    if overrides(callback, "state_dict") != overrides(callback, "load_state_dict"):
        raise Refused(f"callback {name}: state_dict and load_state_dict go together")
    if not find_hooks(callback) and not overrides(callback, "state_dict"):
        raise Refused(f"callback {name} has no hook, such as on_train_epoch_end(self, trainer, module)")


def listed(callbacks: Any) -> list[Any]:
    return list(callbacks) if isinstance(callbacks, (list, tuple)) else [callbacks] if callbacks else []


def is_plugin(callback: object) -> bool:
    """As a job file names one."""
    return isinstance(callback, (str, dict, os.PathLike))


def split_callbacks(callbacks: Any) -> tuple[list[Any], list[Any]]:
    """The Python objects, which it checks, and the plugins."""
    objects, plugins = [], []
    for each in listed(callbacks):
        if is_plugin(each):
            plugins.append(each)
        else:
            check_callback(each)
            objects.append(each)
    return objects, plugins
