"""Gives values to a model that was built on the meta device, a module at a time.

At stage 3 a worker then keeps only the tensors that it holds, so it never has the whole model. Each module
draws from a seed of its own, so its values are the same on every worker and at every stage.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..errors import Refused
from .models import named_modules
from .seeds import Seeds, Use, generators_kept

Initialize = Callable[[str, nn.Module], object]  # of a module's name in the model, and the module


def reset_parameters(name: str, module: nn.Module) -> None:
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    if not reset:
        raise Refused(
            f"{name or 'the model'} is on the meta device, and a {type(module).__name__} has no "
            "reset_parameters; give the Loop initialize=, a function of a module's name and the module"
        )
    reset()


def own_tensors(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def free(tensor: torch.Tensor) -> None:
    tensor.data = torch.empty_like(tensor)
    tensor.untyped_storage().resize_(0)


def move_from_meta(tensor: torch.Tensor, device: torch.device) -> None:
    """It stays the same object, which an optimizer may have. It gets no memory yet."""
    real = torch.empty_like(tensor, device=device)
    real = nn.Parameter(real, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else real
    vars(real).update(vars(tensor))
    torch.utils.swap_tensors(tensor, real)  # type: ignore[no-untyped-call]
    free(tensor)


class AllocatingOnUse(TorchFunctionMode):
    """A module may also initialize its children's tensors, as nn.MultiheadAttention does."""

    def __init__(self, tensors: set[torch.Tensor]) -> None:
        super().__init__()
        self._tensors = tensors
        self.allocated: list[torch.Tensor] = []

    def allocate(self, values: Any) -> None:
        for each in filter(torch.is_tensor, tree_leaves(values)):
            if each in self._tensors and each.untyped_storage().nbytes() < each.nbytes:
                each.untyped_storage().resize_(each.nbytes).fill_(0)
                self.allocated.append(each)

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        self.allocate((arguments, keywords))
        return function(*arguments, **keywords or {})


class Initializer:
    def __init__(
        self, models: Sequence[nn.Module], initialize: Initialize | None, seeds: Seeds, device: torch.device
    ) -> None:
        self._initialize, self._seeds, self._device = initialize or reset_parameters, seeds, device
        self._modules = [  # children first, as when a model is built
            (prefix.removesuffix("."), module)
            for prefix, module in reversed(list(named_modules(models)))
            if any(each.is_meta for each in own_tensors(module))
        ]
        self._made = {each for _, module in self._modules for each in own_tensors(module) if each.is_meta}
        self.has_made_any = bool(self._made)
        if initialize and not self._made:
            raise Refused("initialize= is for a model that was built under `with torch.device('meta')`")
        for tensor in self._made:
            move_from_meta(tensor, device)

    def make_buffers(self) -> None:
        """Every worker has those."""
        self._make({each for each in self._made if not isinstance(each, nn.Parameter)})

    def make_held(self, is_held: Callable[[torch.Tensor], bool]) -> None:
        self._make({each for each in self._made if isinstance(each, nn.Parameter) and is_held(each)})

    def _make(self, wanted: set[torch.Tensor]) -> None:
        for index, (name, module) in enumerate(self._modules):
            if wanted.isdisjoint([*module.parameters(), *module.buffers()]):
                continue
            tensors, memory = set(own_tensors(module)), AllocatingOnUse(self._made)
            memory.allocate(list(tensors))
            with generators_kept(self._device), torch.no_grad(), memory:
                self._seeds.reseed(Use.INITIALIZING, index)
                self._initialize(name, module)

            if tensors != set(own_tensors(module)):
                raise Refused(f"initialize= replaced a tensor of {name}; write into it, as copy_ does")
            for each in set(memory.allocated) - wanted:
                free(each)
