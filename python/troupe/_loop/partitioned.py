"""What a parameter does when part of it is on other workers.

From stage 2 only a tensor's holders have its gradient, so from the vote until zero_grad, `.grad` raises. At
stage 3 only they have its values, so any use of those first gathers them.

A tensor's attributes cannot be overridden, but its class's can. So for those times it gets a subclass.
"""

import copy
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from ..errors import Refused

GRAD: Any = torch.Tensor.grad  # the descriptor, which no subclass hides
gradient_of = GRAD.__get__
set_gradient = GRAD.__set__

as_it_lies: Any = torch._C.DisableTorchFunctionSubclass  # a context in which no use gathers a parameter

# Of a tensor's attributes only these lead to its values, and of the functions all but those that follow.
VALUES = {"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
WITHOUT_VALUES = {
    *(
        "size",
        "dim",
        "ndimension",
        "numel",
        "nelement",
        "__len__",
        "stride",
        "storage_offset",
        "element_size",
    ),
    *("is_contiguous", "is_complex", "is_floating_point", "get_device", "requires_grad_", "grad", "backward"),
    *("register_hook", "register_post_accumulate_grad_hook", "empty_like", "zeros_like", "ones_like"),
    *("new_empty", "new_zeros", "new_ones", "new_full"),
}


class Style(NamedTuple):
    base: type
    hides_gradient: bool = False
    is_stale: bool = False  # see `hide`
    gather: Callable[[list[torch.Tensor]], None] | None = None  # which must unguard them


STYLES: dict[type, Style] = {}  # by each of our subclasses


def style_of(parameter: object) -> Style:
    return STYLES.get(type(parameter)) or Style(type(parameter))


@functools.cache
def class_of(style: Style) -> type:
    members: dict[str, Any] = {}
    if style.hides_gradient:
        members["grad"] = property(read_hidden, write_hidden)
    if style.gather:
        members["__torch_function__"] = classmethod(gather_and_call)
        members["__deepcopy__"] = lambda self, memo: copy.deepcopy(gathered(self), memo)
        members["__reduce_ex__"] = lambda self, protocol: gathered(self).__reduce_ex__(protocol)
    if not members:
        return style.base
    subclass = type(style.base.__name__, (style.base,), {"__slots__": (), **members})
    STYLES[subclass] = style
    return subclass


# The values


def guard(parameter: torch.Tensor, gather: Callable[[list[torch.Tensor]], None] | None) -> None:
    """With None, its values are here."""
    parameter.__class__ = class_of(Style(*style_of(parameter)[:-1], gather))


def gathered(value: Any) -> Any:
    guarded = [each for each in tree_leaves(value) if type(each) in STYLES and style_of(each).gather]
    if guarded and (gather := style_of(guarded[0]).gather):
        gather(guarded)
    return value


def gather_and_call(_: type, function: Any, __: Any, arguments: Any = (), keywords: Any = None) -> Any:
    name = getattr(function, "__name__", "")
    if function.__self__.__name__ in VALUES if name in ("__get__", "__set__") else name not in WITHOUT_VALUES:
        gathered((arguments, keywords))
    with as_it_lies():
        return function(*arguments, **keywords or {})


# The gradient


def read_hidden(parameter: torch.Tensor) -> Any:
    # The zero_grad of a module or an optimizer looks at each gradient before it clears it.
    if sys._getframe(1).f_code.co_name != "zero_grad":
        raise Refused(
            "from trainer.zero_stage 2 no worker has the whole gradient, so .grad cannot be read; clip with "
            "loop.clip_grad_norm_, or use stage 1 for anything else that reads it, such as a GradScaler"
        )
    reveal([parameter])
    return parameter.grad


def write_hidden(parameter: torch.Tensor, gradient: torch.Tensor | None) -> None:
    reveal([parameter])
    parameter.grad = gradient


def is_hidden(parameter: torch.Tensor) -> bool:
    return type(parameter) in STYLES and style_of(parameter).hides_gradient


def set_hidden(parameter: torch.Tensor, hides_gradient: bool, is_stale: bool = False) -> None:
    style = style_of(parameter)
    parameter.__class__ = class_of(Style(style.base, hides_gradient, is_stale, style.gather))


def hide(parameter: torch.Tensor, gradient: torch.Tensor | None, is_stale: bool) -> None:
    """A stale gradient would, in one process, include an earlier step's, which its holders may not have."""
    set_gradient(parameter, gradient)
    set_hidden(parameter, True, is_stale)


def reveal(parameters: Iterable[torch.Tensor]) -> None:
    for parameter in filter(is_hidden, parameters):
        set_hidden(parameter, False)


def current_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    if type(parameter) in STYLES and style_of(parameter).is_stale:
        raise Refused(
            "from trainer.zero_stage 2 gradients do not add up over steps; call zero_grad in every step, "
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
    hidden = list(filter(is_hidden, parameters))
    for parameter in hidden:
        current_gradient(parameter)
    reveal(hidden)
    yield
    for parameter in hidden:
        set_hidden(parameter, True)
