"""Refuses a scheduler or a GradScaler that is missing from `keep`, since a newcomer's would start afresh."""

import gc
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..errors import Refused
from .keep import Keep

SCHEDULERS = (LRScheduler, ReduceLROnPlateau)
GradScaler = torch.amp.grad_scaler.GradScaler


def find_unkept(keep: Keep, optimizers: Sequence[torch.optim.Optimizer]) -> tuple[str, Any] | None:
    """An object of the program's own class may hold either, and save it in its state_dict."""
    kept = list(keep.objects())
    if any(
        not type(each).__module__.startswith("torch.")
        and not isinstance(each, (*SCHEDULERS, torch.nn.Module))
        for each in kept
    ):
        return None

    for each in kept:  # which grows
        kept += getattr(each, "_schedulers", ())
    known = {id(each) for each in kept}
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


def refuse_unkept(keep: Keep, optimizers: Sequence[torch.optim.Optimizer]) -> None:
    if not find_unkept(keep, optimizers):
        return
    gc.collect()  # it may be one that the program has dropped
    if found := find_unkept(keep, optimizers):
        raise Refused(
            f"this program has a {type(found[1]).__name__} whose state would not reach a new worker or a "
            f"checkpoint; give it to the Loop, as in keep={{'{found[0]}': {found[0]}}}"
        )


def kept_scalers(keep: Keep) -> list[GradScaler]:
    return [each for each in keep.objects() if isinstance(each, GradScaler) and each.is_enabled()]
