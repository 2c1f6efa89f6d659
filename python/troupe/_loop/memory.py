"""Tensors as raw memory: views of the engine's, bytes of PyTorch's, and digests of either."""

import ctypes
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from . import cuda, transfers
from .transfers import CPU

DIGESTED_BYTES = 1 << 16  # of each array


def view_of(address: int, size: int, device: torch.device) -> torch.Tensor:
    """Bytes that PyTorch does not own. The view must never reach the user's code."""
    if size == 0:
        return torch.empty(0, dtype=torch.uint8, device=device)
    if device == CPU:
        return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
    return cuda.view(address, size, device)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill one range of memory, in whatever order, as with channels_last."""
    return tensor.is_contiguous() or torch.empty_like(tensor, device="meta").stride() == tensor.stride()


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor's memory."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def head_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().flatten()[: DIGESTED_BYTES // tensor.element_size()].contiguous()


def digest(value: Any) -> int:
    """Of indices or a batch, the same in every process. It passes over what it does not know."""
    if isinstance(value, (list, tuple)):
        is_flat = all(type(each) is int for each in value)
        return hash(tuple(value if is_flat else map(digest, value)))
    if isinstance(value, Mapping):
        return sum(hash((digest(key), digest(each))) for key, each in value.items())
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return zlib.crc32(bytes_of(head_of(value)).cpu().numpy().data)
    if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
        return zlib.crc32(value.reshape(-1)[:DIGESTED_BYTES].tobytes())
    return zlib.crc32(ascii(value).encode()) if isinstance(value, (int, float, str, bytes)) else 0


def has_gpu_tensor(value: Any) -> bool:
    if isinstance(value, (list, tuple, Mapping)):
        return any(map(has_gpu_tensor, value.values() if isinstance(value, Mapping) else value))
    return transfers.is_on_gpu(value)


def heads_of(value: Any) -> Any:
    """What has the same digest, and nothing on a GPU. It is whole after transfers.wait."""
    if isinstance(value, (list, tuple)):
        return [heads_of(each) for each in value]
    if isinstance(value, Mapping):
        return {key: heads_of(each) for key, each in value.items()}
    is_remote = transfers.is_on_gpu(value) and value.layout == torch.strided
    return transfers.download(head_of(value)) if is_remote else value


def checksums(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Of every bit of tensors on one device, without moving them."""
    dense = (each if is_dense(each) else each.contiguous() for each in tensors)
    words = [bytes_of(each).view(torch.int32 if each.element_size() >= 4 else torch.uint8) for each in dense]
    return torch.stack([each.sum(dtype=each.dtype).int() for each in words])
