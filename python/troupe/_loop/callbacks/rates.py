"""The learning rate that callbacks read and set: the first group's, before any schedule's factor."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from ...errors import Refused
from ..keep import with_inner_schedulers

GROUP_RATES = ("lr", "initial_lr", "max_lr", "min_lr")
SCHEDULER_RATES = ("base_lrs", "max_lrs", "_last_lr")


def base_rate(optimizers: Sequence[Optimizer]) -> float:
    group = optimizers[0].param_groups[0]
    return float(group.get("initial_lr", group.get("lr", "nan")))


def places_of_rates(optimizers: Sequence[Optimizer], kept: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Each as a dict or a list, and a key in it."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            yield from ((group, key) for key in GROUP_RATES if group.get(key) is not None)

    lists = {
        id(rates): rates
        for each in with_inner_schedulers(kept)
        for name in SCHEDULER_RATES
        if (rates := getattr(each, name, ()))
    }
    for rates in lists.values():
        yield from ((rates, index) for index in range(len(rates)))


def set_base_rate(
    rate: float, optimizers: Sequence[Optimizer], kept: Iterable[Any], proportions: list[float]
) -> None:
    """Every other rate keeps its proportion to that one. `proportions` remembers them while it is 0."""
    base, places = base_rate(optimizers), list(places_of_rates(optimizers, kept))
    if rate == base:
        return
    if base != 0:
        proportions[:] = [float(owner[key]) / base for owner, key in places]
    elif any(key == "initial_lr" for _, key in places):
        raise Refused("set_learning_rate: a schedule cannot go on from a rate of 0; use a small one instead")
    elif len(proportions) != len(places):
        proportions[:] = [1.0] * len(places)

    for (owner, key), proportion in zip(places, proportions, strict=True):
        if torch.is_tensor(owner[key]):
            owner[key].fill_(rate * proportion)
        else:
            owner[key] = rate * proportion
