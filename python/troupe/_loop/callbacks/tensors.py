"""The parameters as callbacks see them: by name, as floats on the host, and as a file."""

from array import array

import safetensors.torch
import torch

from .. import partitioned, serialization
from ..group import Group
from ..state import State
from ..transfers import CPU

METADATA = {"format": "pt", "troupe_format": "1"}


class Tensors:
    def __init__(self, state: State, group: Group) -> None:
        self._state, self._group = state, group
        self.by_name = dict(zip(state.parameters.names, state.parameters.tensors, strict=True))

        # Plugins hold on to the addresses of these.
        self.names = [name.encode() for name in self.by_name]
        self.shapes = {name: array("Q", each.shape).tobytes() for name, each in self.by_name.items()}

    def gradient(self, name: str, operation: str) -> torch.Tensor:
        """Zeros if it has none. At stage 2 it is an operation."""
        parameter = self.by_name[name]
        gradient = partitioned.current_gradient(parameter)
        if self._state.gradients.are_partitioned:
            parts = self._group.all_gather(
                operation, b"" if gradient is None else serialization.dumps(gradient)
            )
            gradient = next((serialization.loads(part, self._group.device) for part in parts if part), None)
        return torch.zeros_like(parameter) if gradient is None else gradient.detach()

    def as_file(self) -> bytes:
        """With the buffers, and a tied parameter under its first name."""
        tensors = {
            name: each.detach().to(CPU, copy=True, memory_format=torch.contiguous_format)
            for name, each in (self.by_name | self._state.modules.buffers()).items()
            if torch.is_tensor(each)
        }
        return safetensors.torch.save(tensors, METADATA)
