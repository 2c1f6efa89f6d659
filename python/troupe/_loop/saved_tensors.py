"""What autograd keeps of a pass at stage 3. Of a parameter that is to be released, it keeps only the place.

So the memory has no other user, and can be freed. And backward says when it needs the values again, however
it has come there. Whatever is saved in another way stays an alias, and an alias is never freed.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from .partitioned import as_it_lies


class Place(NamedTuple):
    tensor: int
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]


class Kept(NamedTuple):
    values: torch.Tensor
    version: int  # which autograd does not check once there are hooks


def address_of_storage(tensor: torch.Tensor) -> int:
    return int(torch._C._storage_address(tensor))  # type: ignore[attr-defined]


def saving_places(
    find: Callable[[int], int | None], gather: Callable[[int], torch.Tensor]
) -> torch.autograd.graph.saved_tensors_hooks:
    """`find` gives the parameter that has the storage at some address, and `gather` that one's values."""

    def pack(saved: torch.Tensor) -> Place | Kept:
        with as_it_lies():
            is_plain = torch._C._has_storage(saved) and not (saved.is_conj() or saved.is_neg())
            if is_plain and (tensor := find(address_of_storage(saved))) is not None:
                return Place(tensor, saved.dtype, int(saved.storage_offset()), saved.shape, saved.stride())
            return Kept(saved.detach(), saved._version)

    def unpack(packed: Place | Kept) -> torch.Tensor:
        if isinstance(packed, Place):
            values = gather(packed.tensor)
            return values.new_empty(0, dtype=packed.dtype).set_(values.untyped_storage(), *packed[2:])
        if packed.values._version != packed.version:
            raise RuntimeError(
                "a tensor that backward needs has been modified by an inplace operation; its shape is "
                f"{list(packed.values.shape)}"
            )
        return packed.values

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
