"""Where the parameters' values lie. This class serves the stages below 3, at which every worker has them all.

sharded.py has the one for stage 3.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .group import Group
from .memory import bytes_of
from .models import Parameters
from .transfers import CPU
from .weights import on_host


class Placement:
    is_sharded = False

    def __init__(self, parameters: Parameters, group: Group) -> None:
        self._parameters, self._tensors, self._group = parameters, parameters.tensors, group
        self._kept: list[torch.Tensor] = []

    # The beginning and the end

    def begin(self, is_start: bool) -> None:
        """Once the engine has joined. A worker that catches up may change the weights on its way."""
        if not is_start:
            self._kept = [bytes_of(each).to(CPU, copy=True) for each in self._tensors]

    def keep(self, tensor: int) -> None:
        """What a parameter has now is what it gets when this worker arrives."""
        if self._kept:
            self._kept[tensor].copy_(bytes_of(self._tensors[tensor]))

    def arrive(self) -> None:
        self._parameters.locate()
        for parameter, weights in zip(self._tensors, self._kept, strict=True):
            bytes_of(parameter.data).copy_(weights)
        self._kept = []

    def finish(self, is_program_over: bool) -> None:
        """Before the Loop's last operation."""

    def close(self) -> None:
        """However the Loop has ended."""

    # The engine's blocks

    def arrays_of_block(self, tensor: int) -> list[torch.Tensor]:
        """Those that come before the optimizer's."""
        return []

    def set_block(self, tensor: int, arrays: list[torch.Tensor]) -> list[torch.Tensor]:
        """Returns those that are the optimizer's."""
        return arrays

    def drop_block(self, tensor: int) -> None:
        pass

    # Training

    def end_reads(self, operation: str) -> None:
        """Before passes. At stage 3 it is an operation."""

    def before_boundary(self) -> None:
        self._parameters.locate()

    @contextmanager
    def updating(self, operation: str) -> Iterator[None]:
        """An operation, in which each worker changes the tensors that it holds."""
        yield
        if self._group.held:
            self._parameters.locate()
            self._group.gather_parameters()

    @contextmanager
    def saving_state(self) -> Iterator[None]:
        """Around `keep` and the callbacks, which one worker may save alone."""
        yield

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy on the host, of a parameter or of any other tensor. One worker may call it alone."""
        return on_host(tensor)

    def replicated(self) -> list[torch.Tensor]:
        """The parameters that must be the same on every worker."""
        return self._tensors
