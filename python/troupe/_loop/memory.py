"""Tensors as raw memory: views of the engine's, bytes of PyTorch's, and digests of either."""

import ctypes
import zlib
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")
DIGESTED_BYTES = 1 << 16  # of each array


def view_of(address: int, size: int, device: torch.device) -> torch.Tensor:
    """Bytes that PyTorch does not own. The view must never reach the user's code."""
    if size == 0:
        return torch.empty(0, dtype=torch.uint8, device=device)
    if device.type == "cpu":
        return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill one range of memory, in whatever order, as with channels_last."""
    return tensor.is_contiguous() or torch.empty_like(tensor, device="meta").stride() == tensor.stride()


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor's memory."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def digest(value: Any) -> int:
    """Of indices or a batch, the same in every process. It passes over what it does not know."""
    if isinstance(value, (list, tuple)):
        is_flat = all(type(each) is int for each in value)
        return hash(tuple(value if is_flat else map(digest, value)))
    if isinstance(value, Mapping):
        return sum(hash((digest(key), digest(each))) for key, each in value.items())
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        start = value.detach().flatten()[: DIGESTED_BYTES // value.element_size()]
        return zlib.crc32(bytes_of(start.contiguous()).cpu().numpy().data)
    if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
        return zlib.crc32(value.reshape(-1)[:DIGESTED_BYTES].tobytes())
    return zlib.crc32(ascii(value).encode()) if isinstance(value, (int, float, str, bytes)) else 0


def checksum(tensors: list[torch.Tensor]) -> int:
    """Of every bit of dense tensors on one device, without moving them."""
    words = [
        bytes_of(each).view(torch.int32 if each.element_size() >= 4 else torch.uint8) for each in tensors
    ]
    return hash(tuple(torch.stack([each.sum(dtype=each.dtype).int() for each in words]).tolist()))


class Streams:
    """Orders PyTorch's work on a GPU with the engine's, which has a stream of its own. Neither call waits."""

    def __init__(self, device: torch.device, address: int) -> None:
        self._device = device
        self._engine: Any = None
        if device.type == "cuda":
            self._engine = torch.cuda.ExternalStream(address, device)  # type: ignore[no-untyped-call]

    def engine_follows(self) -> None:
        if self._engine is not None:
            self._engine.wait_stream(torch.cuda.current_stream(self._device))

    def torch_follows(self) -> None:
        if self._engine is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._engine)


def synchronize(device: torch.device) -> None:
    """Not the whole device: a collective with a lost peer runs on until this thread aborts it."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
