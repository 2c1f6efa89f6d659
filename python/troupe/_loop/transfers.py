"""Copies between the host and a GPU for which the host does not wait.

Whatever a step needs on the host is downloaded as it comes up, and read after the one wait before the vote.
On the CPU nothing is copied.
"""

from typing import Any

import torch

from . import cuda

CPU = torch.device("cpu")
MOST_PINNED_BYTES = 1 << 20  # PyTorch keeps what it has pinned, and larger uploads are not a step's

_streams: set[Any] = set()  # on which downloads are under way

# Until a wait has shown that the GPU still works. After a sticky error, PyTorch 2.11 aborts the process if it
# frees pinned memory that a copy has used, which would hide the program's traceback.
_downloads: list[torch.Tensor] = []


def is_on_gpu(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_cpu


def download(tensor: torch.Tensor) -> torch.Tensor:
    """The result holds rubbish until `wait` has returned."""
    if tensor.is_cpu:
        return tensor
    _streams.add(cuda.current_stream(tensor.device))
    _downloads.append(tensor.detach().to(CPU, non_blocking=True))
    return _downloads[-1]


def wait() -> None:
    """For the downloads, if there are any."""
    while _streams:
        _streams.pop().synchronize()
    _downloads.clear()


def synchronize(device: torch.device) -> None:
    """Waits for all work on the current stream."""
    if device != CPU:
        _streams.add(cuda.current_stream(device))
        wait()


def copy_into(destination: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """A plain copy to a GPU would wait for all the work before it."""
    if destination.is_cpu or not source.is_cpu or source.nbytes > MOST_PINNED_BYTES:
        return destination.copy_(source)
    return destination.copy_(cuda.pinned(source), non_blocking=True)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor if device == CPU else copy_into(torch.empty_like(tensor, device=device), tensor)
