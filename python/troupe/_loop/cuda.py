"""All that a Loop asks of torch.cuda. tests/gpu/programs/emulated_gpu.py replaces these functions.

Callers go through the module's name, and take any device but the CPU for a GPU.
"""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch


def visible_index(index: int) -> int:
    """A GPU that workers share, as in tests, is listed only once."""
    is_shared = index > 0 and os.environ.get("TROUPE_GPU_SHARING")
    return index % len(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")) if is_shared else index


def device_at(index: int) -> torch.device:
    return torch.device("cuda", visible_index(index))


def start(device: torch.device) -> None:
    """Before anything is seeded, since the GPU's generators exist only from here on."""
    torch.cuda.init()  # type: ignore[no-untyped-call]
    torch.cuda.set_device(device)


def seed(key: int) -> None:
    """A DataLoader's forked worker counts as not initialized."""
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.default_generators[torch.cuda.current_device()].manual_seed(key)


@contextmanager
def deterministic() -> Iterator[None]:
    """An operation that has no deterministic kernel then raises, unless the program asked for a warning."""
    cudnn, was_on = torch.backends.cudnn, torch.are_deterministic_algorithms_enabled()
    was_timing, cudnn.benchmark = cudnn.benchmark, False  # each worker might find another kernel fastest
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if not was_on:
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        cudnn.benchmark = was_timing
        if not was_on:
            torch.use_deterministic_algorithms(False)


# Streams


def current_stream(device: torch.device) -> Any:
    return torch.cuda.current_stream(device)


@functools.cache
def copy_stream(device: torch.device) -> Any:
    """One for the process, since the allocator keeps a pool for each stream."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch does not reuse the memory until the copies from it are done."""
    return tensor.pin_memory()


def upload_aside(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Of a pinned tensor, while the current stream computes. `await_uploads` comes before its use."""
    with torch.cuda.stream(copy_stream(device)):
        return tensor.to(device, non_blocking=True)


def await_uploads(tensors: list[torch.Tensor], device: torch.device) -> None:
    """The current stream waits, and the host does not."""
    stream = current_stream(device)
    stream.wait_stream(copy_stream(device))
    for tensor in tensors:
        tensor.record_stream(stream)  # or the next upload could take its memory while a kernel reads it


# Memory


def allocate(size: int, device: torch.device) -> int:
    """From PyTorch's caching allocator. Returns the address, or 0 if there is not that much."""
    try:
        return int(torch.cuda.caching_allocator_alloc(size, device))
    except torch.OutOfMemoryError:
        return 0


def release(address: int) -> None:
    torch.cuda.caching_allocator_delete(address)  # type: ignore[no-untyped-call]


def trim() -> None:
    torch.cuda.empty_cache()


def view(address: int, size: int, device: torch.device) -> torch.Tensor:
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


def peak_memory(device: torch.device) -> int:
    """With the engine's buffers."""
    return torch.cuda.max_memory_allocated(device)
