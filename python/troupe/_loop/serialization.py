"""Pickles in which tensors lie apart as raw bytes, so that they keep their strides and are not copied twice.

A tensor that was on a GPU arrives on the reader's device. Checkpoints hold these, so the names of `tensor_at`
and of this module are part of a stored format.
"""

import copyreg
import io
import pickle
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

import torch

from . import transfers
from .memory import bytes_of, is_dense

LENGTH_BYTES = 8


def tensor_at(*_: Any) -> torch.Tensor:
    """Stands in a pickle for a tensor. Unpickler puts its own method in its place."""
    raise pickle.UnpicklingError("this pickle's tensors lie elsewhere")


class Pickler(pickle.Pickler):
    reducers: Mapping[type, Any] = copyreg.dispatch_table

    def __init__(self, file: io.BytesIO) -> None:
        self.arrays: list[torch.Tensor] = []
        arrays = self.arrays  # a bound method would make a cycle, and keep them until the next collection

        def reduce_tensor(tensor: torch.Tensor) -> Any:
            if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
                return tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)  # type: ignore[no-untyped-call]
            plain = tensor.detach().resolve_conj().resolve_neg()
            plain = plain if is_dense(plain) else plain.contiguous()
            arrays.append(bytes_of(plain))
            form = tuple(plain.shape), plain.stride(), plain.dtype, plain.is_cpu
            return tensor_at, (len(arrays) - 1, *form, tensor.is_leaf and tensor.requires_grad)

        self.dispatch_table = {**self.reducers, torch.Tensor: reduce_tensor}
        super().__init__(file, pickle.HIGHEST_PROTOCOL)


def allow_code_by_value() -> None:
    """For a program whose classes came in a pickle, and so cannot be found by their names."""
    import cloudpickle

    def reducer_override(_: Pickler, thing: Any) -> Any:
        return by_value.reducer_override(thing) if isinstance(thing, (type, FunctionType)) else NotImplemented

    by_value = cloudpickle.Pickler(io.BytesIO())
    Pickler.reducer_override = reducer_override  # type: ignore[assignment, method-assign]
    Pickler.reducers = dict(cloudpickle.Pickler.dispatch_table)


class Unpickler(pickle.Unpickler):
    def __init__(self, description: bytes, arrays: Sequence[torch.Tensor], device: torch.device) -> None:
        super().__init__(io.BytesIO(description))
        self._arrays, self._device = arrays, device

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != (__name__, tensor_at.__name__):
            return super().find_class(module, name)
        arrays, device = self._arrays, self._device

        def copy_tensor(index: int, shape: Any, strides: Any, dtype: Any, is_cpu: bool, learns: bool) -> Any:
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu" if is_cpu else device)
            transfers.copy_into(bytes_of(tensor), arrays[index])
            return tensor.requires_grad_(learns)

        return copy_tensor


def flatten(value: Any) -> tuple[bytes, list[torch.Tensor]]:
    """The arrays are views of the value's own tensors."""
    file = io.BytesIO()
    pickler = Pickler(file)
    pickler.dump(value)
    return file.getvalue(), pickler.arrays


def unflatten(description: bytes, arrays: Sequence[torch.Tensor], device: torch.device) -> Any:
    """Its tensors are copies."""
    return Unpickler(description, arrays, device).load()


def dump_pieces(value: Any) -> list[Any]:
    return pieces_of(*flatten(value))


def pieces_of(description: bytes, arrays: Sequence[torch.Tensor]) -> list[Any]:
    """Buffers that `loads` reads once they are joined: a header's length, the header, and the arrays."""
    header = pickle.dumps((description, [len(each) for each in arrays]))
    on_host = [transfers.download(each) for each in arrays]
    if arrays:  # one that is on the host may be a download too
        transfers.wait()
    return [len(header).to_bytes(LENGTH_BYTES, "little"), header, *(each.numpy() for each in on_host)]


def dumps(value: Any) -> bytes:
    return b"".join(dump_pieces(value))


def loads(packed: bytearray, device: torch.device) -> Any:
    start = LENGTH_BYTES + int.from_bytes(packed[:LENGTH_BYTES], "little")
    description, sizes = pickle.loads(memoryview(packed)[LENGTH_BYTES:start])
    arrays = torch.frombuffer(packed, dtype=torch.uint8)[start:].split_with_sizes(sizes) if sizes else ()
    return unflatten(description, arrays, device)
