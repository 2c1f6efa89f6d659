"""At stage 2 only a tensor's holders have its gradient, so from the vote until zero_grad, `.grad` raises.

A tensor's `.grad` cannot be overridden, but its class's can. So for that time the parameter gets a subclass.
"""

import functools
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..errors import Refused

GRAD: Any = torch.Tensor.grad  # the descriptor, which no subclass hides
gradient_of = GRAD.__get__
set_gradient = GRAD.__set__

SHOWN: dict[type, type] = {}  # by each of our subclasses: its base
STALE: set[type] = set()


def read_hidden(parameter: torch.Tensor) -> Any:
    # The zero_grad of a module or an optimizer looks at each gradient before it clears it.
    if sys._getframe(1).f_code.co_name != "zero_grad":
        raise Refused(
            "at trainer.zero_stage 2 no worker has the whole gradient, so .grad cannot be read; clip with "
            "loop.clip_grad_norm_, or use stage 1 for anything else that reads it, such as a GradScaler"
        )
    reveal([parameter])
    return parameter.grad


def write_hidden(parameter: torch.Tensor, gradient: torch.Tensor | None) -> None:
    reveal([parameter])
    parameter.grad = gradient


@functools.cache
def subclass_of(base: type, is_stale: bool) -> type:
    subclass = type(base.__name__, (base,), {"__slots__": (), "grad": property(read_hidden, write_hidden)})
    SHOWN[subclass] = base
    if is_stale:
        STALE.add(subclass)
    return subclass


def is_hidden(parameter: torch.Tensor) -> bool:
    return type(parameter) in SHOWN


def hide(parameter: torch.Tensor, gradient: torch.Tensor | None, is_stale: bool) -> None:
    """A stale gradient would, in one process, include an earlier step's, which its holders may not have."""
    set_gradient(parameter, gradient)
    parameter.__class__ = subclass_of(SHOWN.get(type(parameter), type(parameter)), is_stale)


def reveal(parameters: Iterable[torch.Tensor]) -> None:
    for parameter in filter(is_hidden, parameters):
        parameter.__class__ = SHOWN[type(parameter)]


def current_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    if type(parameter) in STALE:
        raise Refused(
            "at trainer.zero_stage 2 gradients do not add up over steps; call zero_grad in every step, "
            "and accumulate with batches_per_step"
        )
    gradient: torch.Tensor | None = gradient_of(parameter)
    return gradient


def current_gradients(parameters: Iterable[torch.Tensor]) -> dict[int, torch.Tensor]:
    """Those that this worker has, by index."""
    return {index: each for index, each in enumerate(map(current_gradient, parameters)) if each is not None}


@contextmanager
def revealed(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """For an optimizer's step, which skips the tensors that have no gradient here."""
    classes = [(each, type(each)) for each in parameters if is_hidden(each)]
    for parameter, _ in classes:
        current_gradient(parameter)
    reveal(each for each, _ in classes)
    yield
    for parameter, subclass in classes:
        parameter.__class__ = subclass
