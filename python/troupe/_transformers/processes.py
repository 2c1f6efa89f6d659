"""Makes accelerate take each worker for a single process, whose rank follows the job's."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import transformers

from .._framework import setup
from .._loop import cuda
from .._loop.launch import refuse_other_launchers
from .._loop.shutdown import Shutdown
from .._uncaught import TICKET

IN_TRAINER = "_is_in_troupe_trainer"


def show_largest_size() -> None:
    """Before it makes its Trainer, a program may size its steps by `args.world_size`, as under DDP.

    So that must be the same on every worker, whenever it starts.
    """
    real = transformers.TrainingArguments.world_size.fget

    def world_size(args: Any) -> int:
        is_library = sys._getframe(1).f_globals["__name__"].startswith("transformers.")
        return int(real(args) if is_library or IN_TRAINER in vars(args) else setup.most_workers())

    if TICKET in os.environ:
        transformers.TrainingArguments.world_size = property(world_size)


def leave_process_group(args: Any) -> None:
    """TrainingArguments has joined one with the job's first workers, which could not follow their changes."""
    if TICKET not in os.environ:
        refuse_other_launchers(os.environ)
    elif "LOCAL_RANK" in os.environ or "WORLD_SIZE" in os.environ:
        if dist.is_initialized() and not Shutdown.current:
            dist.barrier()
            dist.destroy_process_group()
        os.environ.pop("LOCAL_RANK", None)
        os.environ.pop("WORLD_SIZE", None)
        if args is not None:
            del args._setup_devices  # which is cached

    if args is not None:
        vars(args)[IN_TRAINER] = True
        if args.device.type == "cuda":
            use_gpu(args, cuda.device_at(setup.local_rank()))
        set_rank(args, setup.rank_before_joining())


def use_gpu(args: Any, device: torch.device) -> None:
    """A single process would spread each batch over all that it sees."""
    args._setup_devices, args._n_gpu, args.distributed_state.device = device, 1, device
    cuda.start(device)


def set_rank(args: Any, rank: int) -> None:
    from accelerate.state import AcceleratorState

    for state in vars(args.distributed_state), AcceleratorState._shared_state:
        if state:
            state.update(process_index=rank, local_process_index=rank)


@contextmanager
def as_first_rank(args: Any) -> Iterator[None]:
    """For loaders, which must give every worker what they give one process."""
    rank = args.process_index
    set_rank(args, 0)
    try:
        yield
    finally:
        set_rank(args, rank)
