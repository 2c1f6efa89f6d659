"""Reads a torch.optim optimizer and its scheduler. They only say what troupe's own optimizer is to do."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from .errors import Refused, suggest

KINDS = {torch.optim.SGD: "sgd", torch.optim.Adam: "adam", torch.optim.AdamW: "adamw"}
UNSUPPORTED = ("amsgrad", "dampening", "differentiable", "maximize")


@dataclass
class Schedule:
    """The keys of Lightning's lr_scheduler config."""

    scheduler: Any
    interval: str = "epoch"
    frequency: int = 1
    monitor: str | None = None
    strict: bool = True
    name: str | None = None
    reduce_on_plateau: bool = False

    def settings(self) -> dict[str, Any]:
        """Before the first step, these tell one schedule from another."""
        own = {"class": type(self.scheduler).__name__, "pace": (self.interval, self.frequency)}
        return {key: plain(value) for key, value in self.scheduler.state_dict().items()} | own


def plain(value: Any, depth: int = 8) -> Any:
    """What can be compared between processes. Of a function or a module, that is only its type."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or isinstance(value, (int, float, str)):
        return value if value == value else "nan"
    if depth and isinstance(value, Mapping):
        return {str(plain(key)): plain(each, depth - 1) for key, each in value.items()}
    if depth and isinstance(value, (list, tuple, range)):
        return [plain(each, depth - 1) for each in value]
    if depth and isinstance(value, LRScheduler):  # inside another
        return plain(value.state_dict(), depth - 1)
    return type(value).__name__


@dataclass
class Optimization:
    optimizer: torch.optim.Optimizer
    schedules: list[Schedule]

    @property
    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    @property
    def keys(self) -> dict[str, Any]:
        """The job's `optimizer`, which decides what state is kept. Groups' rates are factors of its."""
        groups = self.optimizer.param_groups
        keys = {
            "name": KINDS[type(self.optimizer)],
            "lr": float(groups[0].get("initial_lr", groups[0]["lr"])) or 1,
        }
        keys["weight_decay"] = float(groups[0]["weight_decay"])
        if keys["name"] == "sgd":
            return keys | {"momentum": max(float(group["momentum"]) for group in groups)}
        return keys | {"betas": [float(beta) for beta in groups[0]["betas"]], "eps": groups[0]["eps"]}


def read_schedule(given: Any, monitor: str | None) -> Schedule:
    keys = {"monitor": monitor, **(given if isinstance(given, Mapping) else {"scheduler": given})}
    known = [each.name for each in fields(Schedule)]
    for key in keys.keys() - known:
        raise Refused(f"lr_scheduler has no key {key!r}{suggest(key, known)}")
    if not all(
        hasattr(keys.get("scheduler"), method) for method in ("step", "state_dict", "load_state_dict")
    ):
        raise Refused(f"lr_scheduler: expected a scheduler, found {keys.get('scheduler')!r}")

    schedule = Schedule(**keys)
    schedule.reduce_on_plateau |= isinstance(schedule.scheduler, ReduceLROnPlateau)
    if schedule.interval not in ("step", "epoch") or schedule.frequency < 1:
        raise Refused("lr_scheduler: interval must be 'step' or 'epoch', and frequency at least 1")
    if schedule.reduce_on_plateau and not schedule.monitor:
        raise Refused("lr_scheduler: ReduceLROnPlateau needs the key 'monitor'")
    return schedule


def check_optimizer(optimizer: Any) -> None:
    if type(optimizer) not in KINDS:
        raise Refused(f"the optimizer {type(optimizer).__name__} is not supported, only SGD, Adam and AdamW")
    if optimizer.state:
        raise Refused("the optimizer has already taken steps; to go on from a run of troupe's, use resume=")
    for group in optimizer.param_groups:
        for option in UNSUPPORTED:
            if group.get(option):
                raise Refused(f"the optimizer's {option}={group[option]!r} is not supported")


def read_optimization(given: Any) -> Optimization:
    """Takes any form that Lightning's configure_optimizers may return."""
    schedulers, monitor = [], None
    if isinstance(given, (list, tuple)) and len(given) == 2 and isinstance(given[0], list):
        given, schedulers = given[0], given[1] if isinstance(given[1], list) else [given[1]]
    if isinstance(given, (list, tuple)):
        if len(given) != 1:
            raise Refused(f"{len(given)} optimizers are not supported; use one, with parameter groups")
        given = given[0]
    if isinstance(given, Mapping):
        for key in given.keys() - {"optimizer", "lr_scheduler", "monitor"}:
            raise Refused(f"configure_optimizers returned the key {key!r}, which is not supported")
        schedulers, monitor = [given["lr_scheduler"]] if "lr_scheduler" in given else [], given.get("monitor")
        given = given.get("optimizer")

    check_optimizer(given)
    return Optimization(given, [read_schedule(each, monitor) for each in schedulers])
