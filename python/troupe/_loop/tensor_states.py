"""Plugins' tensor states. Each tensor's are part of its block, so they go with its optimizer state."""

from collections.abc import Iterator
from typing import Any

import torch

from ..errors import Refused
from .group import Group
from .models import Parameters
from .partitioned import as_it_lies
from .placement import Placement

TYPES = {torch.float32: 1, torch.bfloat16: 3, torch.float16: 4}  # as in <troupe/matrix.h>
UNROUNDED = "#unrounded"  # ends the name of a state's copy, while a 16-bit parameter has the state


class TensorStates:
    def __init__(self, parameters: Parameters, placement: Placement, group: Group) -> None:
        self._parameters, self._placement, self._group = parameters, placement, group
        self.declared: dict[str, bool] = {}  # by name: whether it starts as the weights
        self._blocks: dict[int, dict[str, torch.Tensor]] = {}

    def block(self, tensor: int) -> dict[str, torch.Tensor]:
        return self._blocks.get(tensor, {})

    def set_block(self, tensor: int, block: dict[Any, Any]) -> None:
        """A job that resumes may have dropped a callback."""
        self._blocks[tensor] = {
            name: each.to(self._group.device)
            for name, each in block.items()
            if str(name).removesuffix(UNROUNDED) in self.declared
        }

    def start(self) -> None:
        """All of a tensor's holders give it its states before the same update."""
        for index, parameter in enumerate(self._parameters.tensors if self.declared else ()):
            if parameter.requires_grad and self._group.holds(index):
                block = self._blocks.setdefault(index, {})
                for name in self.declared.keys() - block.keys():
                    with as_it_lies():
                        block[name] = self.first_values(index, name)

    def first_values(self, tensor: int, name: str) -> torch.Tensor:
        parameter = self._parameters.tensors[tensor].detach()
        if parameter.dtype not in TYPES:
            raise Refused(
                f"{self._parameters.names[tensor]} is {parameter.dtype}, and the tensor state {name} is for "
                "float32, bfloat16 and float16"
            )
        values = torch.zeros_like(parameter, dtype=torch.float32)
        return values.copy_(parameter) if self.declared[name] else values

    def held(self, name: str) -> Iterator[tuple[int, torch.Tensor]]:
        return ((index, block[name]) for index, block in sorted(self._blocks.items()) if name in block)

    def swap(self, name: str, is_back: bool) -> None:
        """An operation."""
        with self._placement.updating("the swap of a tensor state"):
            if not is_back:
                self.start()
            for index, state in list(self.held(name)):
                self._swap_tensor(index, name, state, is_back)

    def _swap_tensor(self, tensor: int, name: str, state: torch.Tensor, is_back: bool) -> None:
        weights, block = self._parameters.tensors[tensor].data, self._blocks[tensor]
        block[name] = weights.to(torch.float32, copy=True)
        if (unrounded := block.pop(name + UNROUNDED, None)) is not None:
            torch.where(unrounded.to(weights.dtype) == weights, unrounded, block[name], out=block[name])
        if not is_back and weights.dtype != state.dtype:
            block[name + UNROUNDED] = state
        weights.copy_(state)
