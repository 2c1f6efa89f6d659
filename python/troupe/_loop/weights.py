"""Files of weights, in the format of model.safetensors.

They are made a tensor at a time, since at stage 3 no worker has them all. The safetensors library takes only
tensors that are all in memory.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .. import _engine
from ..errors import Refused
from .memory import bytes_of
from .transfers import CPU

METADATA = {"format": "pt", "troupe_format": "1"}
LENGTH_BYTES = 8  # of the header's length, and what the header is padded to a multiple of
TYPE_NAMES = {
    **{"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "complex64": "C64"},
    **{"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "bool": "BOOL"},
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}

Tensors = Mapping[str, torch.Tensor]
Reader = Callable[[torch.Tensor], torch.Tensor]  # gives a tensor's values, on the host and contiguous


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(CPU, copy=True, memory_format=torch.contiguous_format)


def header_of(tensors: Tensors) -> bytes:
    entries: dict[str, Any] = {"__metadata__": METADATA}
    offset = 0
    for name, each in tensors.items():
        if not (type_name := TYPE_NAMES.get(str(each.dtype).removeprefix("torch."))):
            raise Refused(f"{name} is {each.dtype}, which a safetensors file cannot hold")
        span = offset, offset + each.nbytes
        offset += each.nbytes
        entries[name] = {"dtype": type_name, "shape": each.shape, "data_offsets": span}

    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def pieces_of_file(tensors: Tensors, read: Reader) -> Iterator[memoryview]:
    """The widest types go first, so that every tensor is aligned."""
    tensors = dict(sorted(tensors.items(), key=lambda item: (-item[1].element_size(), item[0])))
    yield memoryview(header_of(tensors))
    for each in tensors.values():
        yield bytes_of(read(each)).numpy().data


def send_weights(name: str | None, tensors: Tensors, read: Reader) -> None:
    """To the job's results. With no name, they are its model."""
    offset = 0
    for piece in pieces_of_file(tensors, read):
        _engine.send_weights(name, piece, offset, False)
        offset += len(piece)
    _engine.send_weights(name, b"", offset, True)
