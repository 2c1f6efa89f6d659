"""Refuses a scheduler, a GradScaler or an optimizer that the Loop lacks: a newcomer's would start afresh."""

import gc
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..errors import Refused
from .keep import Keep, with_inner_schedulers
from .models import Parameters
from .optimizers import Optimizers, parameters_of
from .separable import is_standard

SCHEDULERS = (LRScheduler, ReduceLROnPlateau)
GradScaler = torch.amp.grad_scaler.GradScaler


def find_unkept(keep: Keep, optimizers: Sequence[Optimizer]) -> tuple[str, Any] | None:
    """An object of the program's own class may hold either, and save it in its state_dict."""
    kept = list(keep.objects())
    if any(
        not type(each).__module__.startswith("torch.")
        and not isinstance(each, (*SCHEDULERS, torch.nn.Module))
        for each in kept
    ):
        return None

    known = {id(each) for each in with_inner_schedulers(kept)}
    kinds = {kind for base in (*SCHEDULERS, GradScaler) for kind in subclasses_of(base)}
    for each in gc.get_objects():
        if type(each) not in kinds or id(each) in known:
            continue
        if isinstance(each, GradScaler) and each.is_enabled():
            return "scaler", each
        if any(getattr(each, "optimizer", None) is optimizer for optimizer in optimizers):
            return "scheduler", each
    return None


def subclasses_of(base: type) -> set[type]:
    return {base}.union(*map(subclasses_of, base.__subclasses__()))


def refuse_unkept(keep: Keep, optimizers: Sequence[Optimizer]) -> None:
    if not find_unkept(keep, optimizers):
        return
    gc.collect()  # it may be one that the program has dropped
    if found := find_unkept(keep, optimizers):
        raise Refused(
            f"this program has a {type(found[1]).__name__} whose state would not reach a new worker or a "
            f"checkpoint; give it to the Loop, as in keep={{'{found[0]}': {found[0]}}}"
        )


def refuse_other_optimizer(
    optimizer: Optimizer, keep: Keep, ours: Optimizers, parameters: Parameters
) -> None:
    """After any optimizer's step. One that is inside a wrapper is the wrapper's to save."""
    wrappers = [each for each in ours.all if not is_standard(each)]
    known = [*ours.all, *(part for each in wrappers for part in vars(each).values())]
    if any(each is optimizer for each in known):
        return

    name = type(optimizer).__name__
    if any(each not in parameters.known and each.grad is not None for each in parameters_of(optimizer)):
        raise Refused(
            f"this program's {name} updates a parameter that the Loop does not know, so its gradient is not "
            "the step's; give the Loop every model and optimizer, as lists"
        )
    if any(optimizer.state.values()) and not any(each is optimizer for each in keep.objects()):
        raise Refused(
            f"this program's {name} has state that would not reach a new worker or a checkpoint; "
            "make it before the Loop, and put it in the Loop's list of optimizers or in keep="
        )


def kept_scalers(keep: Keep) -> list[GradScaler]:
    return [each for each in keep.objects() if isinstance(each, GradScaler) and each.is_enabled()]
