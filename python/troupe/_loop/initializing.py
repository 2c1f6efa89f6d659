"""Gives values to a model that was built on the meta device, a module at a time.

At stage 3 a worker then keeps only the tensors that it holds, so it never has the whole model. Each module
draws from a seed of its own, so its values are the same on every worker and at every stage.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..errors import Refused
from .models import named_modules
from .seeds import Seeds, Use, generators_kept
from .shards import allocate_storage

Initialize = Callable[[str, nn.Module], object]  # of a module's name in the model, and the module
NAN_BYTE, UNWRITTEN_BYTE = 0xFF, 0xA5  # in memory that nothing has written yet


class Entry(NamedTuple):
    number: int  # for its seed
    name: str
    module: nn.Module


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


def allocate_unwritten(tensor: torch.Tensor) -> None:
    allocate_storage(storage := tensor.untyped_storage(), tensor.nbytes)
    byte = NAN_BYTE if can_be_nan(tensor) else UNWRITTEN_BYTE
    tensor.new_empty(0, dtype=torch.uint8).set_(storage).fill_(byte)


def can_be_nan(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_unwritten(tensor: torch.Tensor) -> bool:
    if can_be_nan(tensor):
        return bool(tensor.isnan().any())
    return tensor.numel() > 0 and bool((tensor.reshape(-1).view(torch.uint8) == UNWRITTEN_BYTE).all())


class AllocatingOnUse(TorchFunctionMode):
    """A module's function may also use its children's tensors, which this worker need not have."""

    def __init__(self, tensors: set[torch.Tensor]) -> None:
        super().__init__()
        self._tensors = tensors
        self.allocated: set[torch.Tensor] = set()

    def allocate(self, values: Any) -> None:
        for each in filter(torch.is_tensor, tree_leaves(values)):
            if each in self._tensors and each.untyped_storage().nbytes() < each.nbytes:
                allocate_unwritten(each)
                self.allocated.add(each)

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        self.allocate((arguments, keywords))
        return function(*arguments, **keywords or {})


class Initializer:
    def __init__(
        self, models: Sequence[nn.Module], initialize: Initialize | None, seeds: Seeds, device: torch.device
    ) -> None:
        self._initialize, self._seeds, self._device = initialize or reset_parameters, seeds, device
        found = [  # children first, as when a model is built
            (prefix.removesuffix("."), module)
            for prefix, module in reversed(list(named_modules(models)))
            if any(each.is_meta for each in own_tensors(module))
        ]
        self._entries = [Entry(number, *each) for number, each in enumerate(found)]
        self._made = {each for _, module in found for each in own_tensors(module) if each.is_meta}
        self.has_made_any = bool(self._made)
        if initialize and not self._made:
            raise Refused("initialize= is for a model that was built under `with torch.device('meta')`")
        for tensor in self._made:
            move_from_meta(tensor, device)

    def make_held(self, is_held: Callable[[torch.Tensor], bool]) -> None:
        """With the buffers, which every worker has."""
        wanted = {each for each in self._made if not isinstance(each, nn.Parameter) or is_held(each)}
        self._make(wanted, self._entries)
        for _, name, module in self._entries:
            for key, each in *module.named_parameters(name, False), *module.named_buffers(name, False):
                if each in wanted and is_unwritten(each):
                    raise Refused(
                        f"{key} was on the meta device, and its module's initialization has left it without "
                        "values; give the Loop an initialize= that writes every parameter and buffer"
                    )

    def _make(self, wanted: set[torch.Tensor], entries: list[Entry]) -> None:
        for entry in entries:
            if wanted.isdisjoint([*entry.module.parameters(), *entry.module.buffers()]):
                continue
            own, used = set(own_tensors(entry.module)), set[torch.Tensor]()
            # It may have read those, so it runs again once they are made.
            while lacking := self._run(entry) - own:
                used |= lacking
                below = set(entry.module.modules()) - {entry.module}
                self._make(wanted | used, [each for each in entries if each.module in below])
            for each in (own & self._made | used) - wanted:
                free(each)

    def _run(self, entry: Entry) -> set[torch.Tensor]:
        """Returns the tensors that it has used though they had no values."""
        own, memory = set(own_tensors(entry.module)), AllocatingOnUse(self._made)
        memory.allocate(list(own))
        try:
            with generators_kept(self._device), torch.no_grad(), memory:
                self._seeds.reseed(Use.INITIALIZING, entry.number)
                self._initialize(entry.name, entry.module)
        except Exception:
            if memory.allocated <= own:
                raise
        if own != set(own_tensors(entry.module)):
            raise Refused(f"initialize= replaced a tensor of {entry.name}; write into it, as copy_ does")
        return memory.allocated
