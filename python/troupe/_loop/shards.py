"""The memory of the parameters at stage 3, and its transfers from a tensor's holders to other workers.

A parameter keeps its shape wherever it is, and its storage is shrunk to nothing. That is never done while
another tensor shares the storage.
"""

from collections.abc import Iterable, Sequence

import torch

from .. import _engine
from .group import Group
from .partitioned import as_it_lies

OWN_USES = 2  # of a storage: by the parameter, and by the object that stands for it here

# In place of values that could not be had, for a computation whose result is dropped. It should not raise, as
# a program may over NaN or a singular matrix, and zeros or equal values lead to those.
STAND_IN_RANGE = 0.001, 0.02

# A few functions take a tensor without telling its class, and would otherwise crash.
UNSEEN_USE = (
    "at trainer.zero_stage 3 this parameter is on other workers, and a call such as torch.tensor(parameter) "
    "does not gather it; give that call parameter.detach()"
)


def allocate_storage(storage: torch.UntypedStorage, size: int) -> None:
    torch._C._clear_storage_data_ptr_access_error_msg(storage._cdata)
    storage.resize_(size)


class Shards:
    def __init__(self, tensors: Sequence[torch.Tensor], group: Group) -> None:
        self._tensors, self._group = tensors, group
        self._sizes = [each.nbytes for each in tensors]
        self.allocated = set(range(len(tensors)))  # or that may be

    def _storage(self, tensor: int) -> torch.UntypedStorage:
        with as_it_lies():
            return self._tensors[tensor].untyped_storage()

    def values(self, tensor: int) -> torch.Tensor:
        """Autograd does not see what is written to it."""
        with as_it_lies():
            return self._tensors[tensor].data

    def is_aliased(self, tensor: int) -> bool:
        """Whether the program has another tensor in the same memory, as a state_dict() has."""
        return bool(torch._C._storage_Use_Count(self._storage(tensor)._cdata) > OWN_USES)

    def allocate(self, tensor: int) -> None:
        self.allocated.add(tensor)
        if (storage := self._storage(tensor)).nbytes() == 0:
            allocate_storage(storage, self._sizes[tensor])

    def free_unless_aliased(self, tensor: int) -> bool:
        size = self._storage(tensor).nbytes()
        if size and self.is_aliased(tensor):
            return False
        if size not in (0, self._sizes[tensor]) or not self._storage(tensor).resizable():
            with as_it_lies():  # it is part of a file or of a larger array
                self._tensors[tensor].data = torch.empty_like(self._tensors[tensor])
        if (storage := self._storage(tensor)).nbytes():
            storage.resize_(0)
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, UNSEEN_USE)
        self.allocated.discard(tensor)
        return True

    def fill_with_stand_in(self, tensors: Iterable[int]) -> None:
        for tensor in tensors:
            self.allocate(tensor)
            values = self.values(tensor)
            if values.is_floating_point() or values.is_complex():
                values.uniform_(*STAND_IN_RANGE, generator=torch.Generator(values.device))
            else:
                values.zero_()

    def start_transfers(self, wanted: Sequence[Iterable[int]]) -> int:
        """All workers call it with what each of them wants, by rank. Holders take turns to give."""
        rank, holders = self._group.rank, self._group.holders
        sends, receives = [], []
        for taker, tensors in enumerate(wanted):
            for tensor in tensors:
                giver = holders[tensor][taker % len(holders[tensor])]
                if taker in holders[tensor]:
                    continue
                if giver == rank:
                    sends.append((taker, self.values(tensor).data_ptr(), self._sizes[tensor]))
                elif taker == rank:
                    self.allocate(tensor)
                    receives.append((giver, self.values(tensor).data_ptr(), self._sizes[tensor]))
        self._group.share_stream()
        return _engine.start_transfers(sends, receives)
