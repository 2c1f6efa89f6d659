"""Makes a Loop's workers the default group of torch.distributed, for as long as the Loop is open."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn, cast

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, _register_process_group
from torch.distributed import distributed_c10d as c10d

from ..errors import GroupChanged, Refused
from .exchange import Exchange
from .objects import ObjectCollectives
from .process_group import BACKEND, ProcessGroup, refuse_send

# What would share out the model a second time, by module. fully_shard and DTensor begin with a DeviceMesh.
WRAPPERS = {
    "torch.nn.parallel": "DistributedDataParallel",
    "torch.distributed.fsdp": "FullyShardedDataParallel",
    "torch.distributed.device_mesh": "DeviceMesh",
}


def refuse_wrapper(wrapper: object, *_: Any, **__: Any) -> NoReturn:
    raise Refused(
        f"{type(wrapper).__name__} does not go with a Loop, which itself sums the gradients and partitions "
        "the optimizer; give it the plain model, with no DDP or FSDP"
    )


def refuse_own_group(most_workers: int) -> None:
    """Before the Loop joins. A single worker may keep a group of one that it has made."""
    if dist.is_initialized() and max(most_workers, dist.get_world_size()) > 1:
        raise Refused(
            "the program has called init_process_group, whose group could not follow the workers; remove "
            "that call, since the Loop initialises torch.distributed, and make any collectives after Loop()"
        )


@contextmanager
def default_group(exchange: Exchange, most_workers: int) -> Iterator[None]:
    if dist.is_initialized():
        yield
        return

    group, objects = ProcessGroup(exchange), ObjectCollectives(exchange)
    functions = {name: getattr(objects, name) for name in objects.NAMES} | {
        "init_process_group": lambda *_, **__: register(group),
        "all_gather": shortening(dist.all_gather, exchange),
        "monitored_barrier": group.monitored_barrier,  # which an older PyTorch keeps for Gloo
        "batch_isend_irecv": refuse_send,
        "get_process_group_ranks": get_process_group_ranks,
    }
    for name in ("get_rank", "get_world_size") if most_workers > 1 else ():
        functions[name] = uncompiled(getattr(dist, name))

    with ExitStack() as undo:
        for name, function in functions.items():
            undo.enter_context(replaced(dist, name, function))
        undo.enter_context(replaced(c10d, "_new_group_with_tag", whole_group))  # behind every new_group
        for module in WRAPPERS.keys() & sys.modules.keys():
            wrapper = getattr(sys.modules[module], WRAPPERS[module])
            undo.enter_context(replaced(wrapper, "__init__", refuse_wrapper))

        dist.destroy_process_group = destroy_process_group  # for good: it may come after loop.close()
        undo.callback(destroy_process_group)
        register(group)
        yield


@contextmanager
def replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def uncompiled(function: Callable[..., int]) -> Any:
    """torch.compile would take its first result for a constant."""
    return torch.compiler.disable(lambda group=None: function(group))  # type: ignore[no-untyped-call]


def register(group: ProcessGroup) -> None:
    """As init_process_group would, but with no rendezvous, and sys.excepthook is left alone."""
    if dist.is_initialized():
        return
    world, name = c10d._world, cast(Any, group.group_name)
    world.pg_map[group] = BACKEND, HashStore()
    world.pg_names[group], world.pg_backend_config[group] = name, f"cpu:{BACKEND},cuda:{BACKEND}"
    world.pg_group_ranks[group] = {rank: rank for rank in range(group.size())}
    world.pg_to_tag[group] = f"ptd:{name}"
    world.tags_to_pg[""], world.tags_to_pg[f"ptd:{name}"] = [group], [group]
    _register_process_group(name, group)
    world.default_pg = group


def destroy_process_group(group: Any = None) -> None:
    if dist.is_initialized():
        c10d.destroy_process_group(group)


def get_process_group_ranks(group: Any = None) -> list[int]:
    return list(range(dist.get_world_size()))


def whole_group(ranks: Sequence[int] | None = None, *_: Any, **__: Any) -> dist.ProcessGroup:
    if ranks is not None and sorted(ranks) != list(range(dist.get_world_size())):
        raise Refused(
            f"torch.distributed.new_group({list(ranks)}): a Loop recovers only from what all workers make "
            "together; use the default group"
        )
    return c10d._get_default_group()


def shortening(all_gather: Callable[..., Any], exchange: Exchange) -> Callable[..., Any]:
    """An all_gather whose list loses the places of lost workers.

    Not straight after another, which may have gathered the sizes by which this one's result is to be read.
    """

    @functools.wraps(all_gather)
    def gather(tensor_list: list[torch.Tensor], *arguments: Any, **keywords: Any) -> Any:
        while True:
            try:
                return all_gather(tensor_list, *arguments, **keywords)
            except GroupChanged:
                _, size = exchange.view()
                if len(tensor_list) < size or exchange.latest_size("all_gather") > size:
                    raise
                del tensor_list[size:]

    return gather
