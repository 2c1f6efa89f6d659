"""Sums the passes' gradients over the workers, in the engine's buffers. holder_sums.py serves stage 3."""

import torch

from .. import _engine
from .group import Group
from .memory import view_of
from .models import Parameters

ALIGNMENT = 16  # bytes, which CUDA's vector loads need. The engine's small tensors may have only 4.


def sum_type(tensor: torch.Tensor) -> torch.dtype:
    return torch.complex64 if tensor.is_complex() else torch.float32


class Sums:
    has_fixed_order = True  # of its reductions, which any collective of the program's must keep to

    def __init__(self, parameters: Parameters, group: Group) -> None:
        self._tensors, self._group = parameters.tensors, group
        self._views: dict[tuple[int, int], torch.Tensor] = {}  # by tensor and address
        self._generation = 0

    def begin_attempt(self) -> None:
        if self._generation != self._group.generation:
            self._generation = self._group.generation
            self._views.clear()

    def begin_round(self, number: int, rounds: int) -> None:
        _engine.begin_round(number, rounds)

    def add(self, index: int, gradient: torch.Tensor, weight: float) -> bool:
        """It may keep and change the gradient. False if the attempt has failed."""
        address, accumulates = _engine.acquire_gradient(index)
        if not address:
            return False
        view, gradient = self._view(index, address), self._as_stored(gradient)
        if accumulates:
            view.add_(gradient, alpha=weight)
        elif gradient.dtype == view.dtype:
            torch.mul(gradient, weight, out=view)
        else:
            view.copy_(gradient).mul_(weight)
        return True

    def release(self, index: int) -> None:
        _engine.release_gradient(index)

    def end_pass(self) -> None:
        """Or what stands for one, on a worker that has no batch."""

    def end_round(self, is_last: bool) -> None:
        self._group.share_stream()
        _engine.end_round(is_last)

    def mean(self, index: int, total_weight: float, may_lend: bool) -> torch.Tensor | None:
        """After the vote. None if it is elsewhere. With `may_lend`, it may be the engine's memory."""
        if not (address := _engine.summed_gradient(index)):
            return None
        total, dtype = self._view(index, address), self._tensors[index].dtype
        is_aligned = not (self._group.is_on_gpu and address % ALIGNMENT)
        if may_lend and total_weight == 1 and total.dtype == dtype and is_aligned:
            return total
        mean = torch.div(total, total_weight)
        return (torch.view_as_complex(mean) if dtype.is_complex and not mean.is_complex() else mean).to(dtype)

    def _view(self, index: int, address: int) -> torch.Tensor:
        """The engine's floats, in the order of the parameter's own memory. It lasts until a boundary.

        PyTorch's elementwise kernels check alignment, but only beyond an element's own. So on a GPU, complex
        numbers are pairs of floats.
        """
        view = self._views.get((index, address))
        if view is None:
            form = self._as_stored(self._tensors[index].detach())
            dtype = sum_type(form)
            flat = view_of(address, form.numel() * dtype.itemsize, self._group.device).view(dtype)
            view = self._views[index, address] = flat.as_strided(form.shape, form.stride())
        return view

    def _as_stored(self, tensor: torch.Tensor) -> torch.Tensor:
        is_paired = self._group.is_on_gpu and tensor.is_complex()
        return torch.view_as_real(tensor.resolve_conj()) if is_paired else tensor
