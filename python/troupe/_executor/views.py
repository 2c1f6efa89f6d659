"""Makes a module's parameters and gradients views of troupe's flat buffers."""

import ctypes
import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch import nn

from . import abi


def view_of(address: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
        return torch.frombuffer(memory, dtype=dtype).view(tuple(shape))
    interface = {
        "shape": tuple(shape),
        "typestr": f"<f{dtype.itemsize}",
        "data": (address, False),
        "version": 2,
    }
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


class Views:
    """Autograd adds each gradient straight into troupe's buffer, which can leave while backward goes on."""

    def __init__(
        self, learners: dict[str, nn.Parameter], frozen: dict[str, nn.Parameter], device: torch.device
    ) -> None:
        self.names, self.parameters = list(learners), list(learners.values())
        self.frozen, self.device = frozen, device
        self.place = (0, 0)
        self.weights: list[torch.Tensor] = []
        self.gradients: dict[tuple[int, int], torch.Tensor] = {}  # by tensor and address
        self.backward: abi.Handle | None = None
        self.closed: set[int] = set()

        for index, parameter in enumerate(self.parameters):
            parameter.register_hook(functools.partial(self._open_gradient, index))  # type: ignore[no-untyped-call]
            parameter.register_post_accumulate_grad_hook(  # type: ignore[no-untyped-call]
                functools.partial(self._close_gradient, index)
            )

    def follow(self, scene: abi.Scene) -> None:
        """The buffers are new in each generation, and the old ones are gone."""
        if self.place == (scene.generation, scene.parameters):
            return
        self.place = scene.generation, scene.parameters
        self.gradients.clear()
        self.weights.clear()
        for index, parameter in enumerate(self.parameters):
            address = scene.parameters + 4 * abi.library().troupe_guest_offset(index)
            self.weights.append(view_of(address, parameter.shape, torch.float32, self.device))
            parameter.data, parameter.grad = self.weights[-1], None

    def reclaim(self) -> None:
        """Takes back a parameter whose data the module has replaced, as RNNs do on a GPU."""
        for parameter, weight in zip(self.parameters, self.weights, strict=True):
            if parameter.data_ptr() != weight.data_ptr():
                parameter.data = weight.copy_(parameter.data)

    def begin_backward(self, handle: abi.Handle) -> None:
        self.reclaim()
        self.backward = handle
        self.closed.clear()
        for name, parameter in self.frozen.items():
            if parameter.requires_grad:
                raise RuntimeError(
                    f"{name} was frozen when fit was called, so it has no optimizer state; "
                    "to thaw it later, freeze it in on_fit_start"
                )

    def _open_gradient(self, index: int, gradient: torch.Tensor | None) -> None:
        if self.backward is None or gradient is None:  # as in torch.autograd.grad
            return
        if index in self.closed:
            raise RuntimeError(
                f"{self.names[index]} got two gradients in one pass; checkpoint with use_reentrant=False"
            )
        matrix = self.backward.call("gradient", index)
        if not matrix.data:
            raise abi.Abandoned

        view = self.gradients.get((index, matrix.data))
        if view is None:
            view = view_of(matrix.data, self.parameters[index].shape, torch.float32, self.device)
            self.gradients[index, matrix.data] = view
        if not matrix.flags & abi.ACCUMULATE:
            self._clear(view)
        self.parameters[index].grad = view

    def _clear(self, view: torch.Tensor) -> None:
        """Unlike zero_, memset does not first fetch what it overwrites from a peer's cache."""
        if view.is_cpu:
            ctypes.memset(view.data_ptr(), 0, view.nbytes)
        else:
            view.zero_()

    def _close_gradient(self, index: int, parameter: nn.Parameter) -> None:
        parameter.grad = None
        if self.backward is None:
            raise RuntimeError("troupe calls backward itself; manual optimization is not supported")
        self.closed.add(index)
        self.backward.call("gradient_done", index)

    @contextmanager
    def summed_gradients(self, trainer: abi.Handle) -> Iterator[None]:
        """The sums are spread over the workers, so a hook that may look at them gets copies."""
        copies = []
        for name, parameter in zip(self.names, self.parameters, strict=True):
            copy = torch.empty(parameter.shape)
            trainer.call("read_gradient", name.encode(), copy.data_ptr(), copy.numel())
            copies.append(copy.to(self.device))

        for parameter, copy in zip(self.parameters, copies, strict=True):
            parameter.grad = copy.clone()
        try:
            yield
            for name, parameter, copy in zip(self.names, self.parameters, copies, strict=True):
                if parameter.grad is None or not torch.equal(
                    parameter.grad.view(torch.int32), copy.view(torch.int32)
                ):
                    raise RuntimeError(
                        f"a hook may read the gradient of {name}, but not change it; see clip_grad_norm"
                    )
        finally:
            for parameter in self.parameters:
                parameter.grad = None
