"""Reads what a user's code does from its signatures and its bytecode."""

import dis
import functools
import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path
from types import CodeType
from typing import Any

from ..errors import Refused


@functools.cache
def is_users(kind: type) -> bool:
    """Whether the class is not from Python or from an installed library."""
    module = sys.modules.get(kind.__module__)
    path = getattr(module, "__file__", None)
    if path is None or kind.__module__ == "__main__":
        return kind.__module__.partition(".")[0] not in sys.stdlib_module_names
    is_installed = {"site-packages", "dist-packages"} & set(Path(path).parts)
    is_ours = kind.__module__.partition(".")[0] == "troupe"
    return not (is_installed or is_ours or Path(path).is_relative_to(sysconfig.get_path("stdlib")))


def reads_argument(method: Callable[..., Any], position: int) -> bool:
    """Whether it may use what it is given at that position."""
    code: CodeType = inspect.unwrap(getattr(method, "__func__", method)).__code__
    index = min(position + inspect.ismethod(method), code.co_argcount)
    if index == code.co_argcount and not code.co_flags & inspect.CO_VARARGS:
        return False

    name = code.co_varnames[index + (code.co_kwonlyargcount if index == code.co_argcount else 0)]
    loaded = (each.argval for each in dis.get_instructions(code) if "LOAD_FAST" in each.opname)
    return name in code.co_cellvars or any(
        name in (each if isinstance(each, tuple) else [each]) for each in loaded
    )


def any_reads(methods: Iterable[Callable[..., Any]], position: int) -> bool:
    return any(not hasattr(each, "__code__") or reads_argument(each, position) for each in methods)


@functools.cache
def accumulators(kind: type) -> dict[str, bool]:
    """The attributes that its methods add to, as in `self.seen += n`. True if that is always a constant."""
    found: dict[str, bool] = {}
    methods = (each for base in kind.__mro__ for each in vars(base).values() if inspect.isfunction(each))
    for function in filter(inspect.isfunction, map(inspect.unwrap, methods)):
        steps = [each for each in dis.get_instructions(function) if not is_plumbing(each)]
        read = {(each.argval, line_of(each)) for each in steps if each.opname == "LOAD_ATTR"}
        for operand, operation, store in zip(steps, steps[1:], steps[2:], strict=False):
            is_sum = operation.opname == "BINARY_OP" and operation.argrepr in ("+", "+=", "-", "-=")
            if is_sum and store.opname == "STORE_ATTR" and (store.argval, line_of(store)) in read:
                is_constant = operand.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
                found[store.argval] = found.get(store.argval, True) and is_constant
    return found


def line_of(instruction: dis.Instruction) -> int | None:
    return instruction.positions.lineno if instruction.positions else None


def is_plumbing(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("SWAP", "EXTENDED_ARG") or instruction.argval == "self"


def check_signature(
    title: str, method: Callable[..., Any], expected: str, *arguments: str, **keywords: Any
) -> None:
    """That it can be called so. `arguments` are their names, which it must not have in another order."""
    found = inspect.signature(method)
    try:
        bound = found.bind(*arguments, **keywords).arguments
    except TypeError:
        bound = None
    known = {*arguments, "outputs", "output"}
    if bound is None or any(
        name in known and isinstance(given, str) and given.rstrip("s") != name.rstrip("s")
        for name, given in bound.items()
    ):
        raise Refused(
            f"{title}: expected {expected}, found {inspect.signature(getattr(method, '__func__', method))}"
        )


def require_attributes(framework: str, owner: object, names: Iterable[str]) -> None:
    """Dotted names that are no part of the framework's public interface."""
    for name in names:
        holder = owner
        for part in name.split("."):
            if part not in dir(holder):
                raise Refused(
                    f"{framework} has no {type(owner).__name__}.{name}, which troupe needs; "
                    "docs/compatibility.md lists the versions that work"
                )
            holder = getattr(holder, part)
