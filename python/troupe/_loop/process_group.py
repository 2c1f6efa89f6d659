"""The collectives on tensors, as the methods that torch.distributed calls. Each is over when it returns.

Every worker reduces for itself, in the order of the ranks, so all get the same bits.
"""

# PyTorch's class has further overloads, which torch.distributed does not call.
# mypy: disable-error-code="override, assignment"

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Work, _create_work_from_future

from ..errors import Refused
from .exchange import Exchange, describe

BACKEND = "troupe"
OPERATORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    **dict.fromkeys(("SUM", "AVG", "PREMUL_SUM"), torch.add),
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class Reduction:
    def __init__(self, opts: Any) -> None:
        op: Any = dist.ReduceOp(dist.ReduceOp.SUM) if opts is None else opts.reduceOp
        self.name: str = op.op.name
        self._factor = op.__getstate__()[1] if self.name == "PREMUL_SUM" else None

    def share(self, tensor: Tensor) -> Tensor:
        """What this worker gives."""
        return tensor.detach() if self._factor is None else (tensor.detach() * self._factor).to(tensor.dtype)

    def __call__(self, shares: Sequence[Tensor]) -> Tensor:
        dtype = shares[0].dtype
        wide = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
        total = functools.reduce(OPERATORS[self.name], (each.to(shares[0].device, wide) for each in shares))
        if self.name == "AVG":
            total = total.div(len(shares), rounding_mode=None if dtype.is_floating_point else "trunc")
        return total.to(dtype)


def done(result: Any) -> Work:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


def refuse_send(*_: Any, **__: Any) -> NoReturn:
    raise Refused(
        "torch.distributed's send and recv are between two workers, and a Loop recovers only from what all "
        "make together; use broadcast, all_gather or all_to_all"
    )


def detached(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each.detach() for each in tensors]


def places_in(whole: Tensor, part: Tensor, world_size: int) -> list[Tensor]:
    """Views of `whole`, one for each worker that it was made for."""
    if whole.numel() % max(1, part.numel()) or not whole.is_contiguous():
        raise Refused(
            f"torch.distributed: {describe(whole)} must be contiguous, with a {describe(part)} per worker"
        )
    count = whole.numel() // part.numel() if part.numel() else world_size
    return list(whole.detach().view(count, *part.shape))


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, exchange: Exchange) -> None:
        super().__init__(*exchange.view())
        self._exchange = exchange

    def rank(self) -> int:
        return self._exchange.note_rank(self._exchange.view()[0])

    def size(self) -> int:
        return self._exchange.view()[1]

    def getBackendName(self) -> str:
        return BACKEND

    def _get_backend_name(self) -> str:
        return BACKEND

    @property
    def group_name(self) -> str:
        return BACKEND

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), *[torch.device("cuda")] * torch.cuda.is_available()]

    def barrier(self, opts: Any = None) -> Work:
        self._exchange.run("barrier", None)
        return done([])

    def monitored_barrier(self, *_: Any, **__: Any) -> None:
        self.barrier()

    # Reductions

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Work:
        return self._reduce("all_reduce", tensors, opts, None)

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        return self._reduce("reduce", tensors, opts, opts.rootRank)

    def _reduce(self, collective: str, tensors: list[Tensor], opts: Any, dst: int | None) -> Work:
        reduce = Reduction(opts)
        terms = reduce.name, *map(describe, tensors), *([] if dst is None else [f"to {dst}"])
        answer = self._exchange.run(collective, list(map(reduce.share, tensors)), *terms)
        for index, tensor in enumerate(tensors if dst in (None, answer.rank) else ()):
            answer.fill(tensor, reduce([each[index] for each in answer.values]))
        return done(tensors)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Work:
        reduce = Reduction(opts)
        for output, pieces in zip(outputs, inputs, strict=True):
            shares = list(map(reduce.share, pieces))
            answer = self._exchange.run("reduce_scatter", shares, reduce.name, places=len(pieces))
            answer.fill(output, reduce([each[answer.rank] for each in answer.values]))
        return done(outputs)

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [whole], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        pieces = [
            places_in(whole.contiguous(), output, self.size())
            for whole, output in zip(inputs, outputs, strict=True)
        ]
        return self.reduce_scatter(outputs, pieces, opts)

    # Gathers

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Work:
        for places, tensor in zip(outputs, inputs, strict=True):
            answer = self._exchange.run("all_gather", tensor.detach(), places=len(places))
            for place, value in zip(places, answer.values, strict=False):
                answer.fill(place, value)
        return done([place for places in outputs for place in places])

    def all_gather_single(self, whole: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([whole], [tensor])

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        self.allgather([places_in(whole, tensor, self.size()) for whole, tensor in pairs], inputs)
        return done(outputs)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        places = outputs[0] if outputs else []
        answer = self._exchange.run("gather", inputs[0].detach(), root=opts.rootRank, places=len(places))
        for place, value in zip(places, answer.values, strict=False):
            answer.fill(place, value)
        return done(places)

    def gather_single(self, whole: Tensor, tensor: Tensor, opts: Any) -> Work:
        return self.gather([places_in(whole, tensor, self.size())], [tensor], opts)

    # From a root, and from each to each

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> Work:
        """The root's tensors are filled too, since the answer may be from the record."""
        root = 0 if opts is None else opts.rootRank
        ours = detached(tensors) if self._exchange.assumed_rank() == root else []
        answer = self._exchange.run("broadcast", ours, *map(describe, tensors), root=root)
        for tensor, value in zip(tensors, answer.values[root], strict=False):
            answer.fill(tensor, value)
        return done(tensors)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        ours = detached(inputs[0]) if inputs else []
        answer = self._exchange.run("scatter", ours, root=opts.rootRank, places=len(ours))
        pieces = answer.values[opts.rootRank]
        answer.fill(outputs[0], pieces[answer.rank] if pieces else None)
        return done(outputs)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        answer = self._exchange.run("all_to_all", detached(inputs), places=len(inputs))
        for output, pieces in zip(outputs, answer.values, strict=True):
            answer.fill(output, pieces[answer.rank])
        return done(outputs)

    def all_to_all_single(
        self, output: Tensor, whole: Tensor, output_sizes: list[int], input_sizes: list[int], opts: Any = None
    ) -> Work:
        def split(tensor: Tensor, sizes: list[int]) -> list[Tensor]:
            return list(tensor.detach().split_with_sizes(sizes or [len(tensor) // self.size()] * self.size()))

        self.alltoall(split(output, output_sizes), split(whole, input_sizes))
        return done([output])

    send = recv = recv_anysource = refuse_send
    allreduce_coalesced = allreduce

    # Earlier versions of PyTorch call them by these names.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
