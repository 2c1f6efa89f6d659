"""The optimizer and the schedulers of a module that is not a LightningModule."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from .._settings import Keys, look_up
from ..callback import overrides
from ..errors import Refused, suggest
from .task import Task, uncompiled_name

Setting = Callable[[str], Any]  # a job's key, with its default
KINDS: dict[str, Callable[..., torch.optim.Optimizer]] = {"sgd": SGD, "adam": Adam, "adamw": AdamW}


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


@dataclass
class Optimization:
    optimizer: torch.optim.Optimizer
    schedules: list[Schedule]

    def as_lightning_takes_it(self) -> Any:
        return [self.optimizer], [vars(each) for each in self.schedules]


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


def read_optimization(given: Any) -> Optimization:
    """Takes any form that Lightning's configure_optimizers may return."""
    schedulers, monitor = [], None
    if isinstance(given, (list, tuple)) and len(given) == 2 and isinstance(given[0], list):
        given, schedulers = given[0], given[1] if isinstance(given[1], list) else [given[1]]
    if isinstance(given, (list, tuple)):
        if len(given) != 1:
            raise Refused(f"{len(given)} optimizers need a real LightningModule, or troupe.Loop")
        given = given[0]
    if isinstance(given, Mapping):
        for key in given.keys() - {"optimizer", "lr_scheduler", "monitor"}:
            raise Refused(f"configure_optimizers returned the key {key!r}, which is not supported")
        schedulers, monitor = [given["lr_scheduler"]] if "lr_scheduler" in given else [], given.get("monitor")
        given = given.get("optimizer")

    if not isinstance(given, torch.optim.Optimizer):
        raise Refused(f"expected a torch.optim.Optimizer, found a {type(given).__name__}")
    return Optimization(given, [read_schedule(each, monitor) for each in schedulers])


def optimizer_of_keys(module: nn.Module, given: Keys, setting: Setting) -> torch.optim.Optimizer:
    named = {uncompiled_name(name): each for name, each in module.named_parameters() if each.requires_grad}
    if not named:
        raise Refused("the module has no parameter to train")
    exempt: set[str] = set()
    for pattern in setting("optimizer.no_decay") or ():
        if not (matched := {name for name in named if fnmatchcase(name, pattern)}):
            raise Refused(f"optimizer.no_decay: {pattern!r} matches no parameter")
        exempt |= matched

    groups: list[dict[str, Any]] = [{"params": [each for name, each in named.items() if name not in exempt]}]
    if exempt:
        groups.append({"params": [named[name] for name in named if name in exempt], "weight_decay": 0})

    name = setting("optimizer.name")
    own = ("momentum", "nesterov") if name == "sgd" else ("betas", "eps")
    values = {key: setting(f"optimizer.{key}") for key in ("lr", "weight_decay", *own)}
    if name == "adamw" and look_up(given, "optimizer.weight_decay") is None:
        values["weight_decay"] = 0.01
    return KINDS[name](groups, **{key: number(each) for key, each in values.items()})


def number(value: Any) -> Any:
    """PyYAML takes 1e-08 for text."""
    if isinstance(value, list):
        return tuple(map(number, value))
    return value if isinstance(value, bool) else float(value)


def scheduled_factor(name: str, warmup: int, total: int, step: int) -> float:
    if step < warmup:
        return step / warmup
    progress = min(1.0, (step - warmup) / max(1, total - warmup))
    return {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[name]


def fuse(optimizer: torch.optim.Optimizer) -> None:
    """PyTorch's fused Adam is several times as fast as its default, and computes the same."""
    for group in optimizer.param_groups if type(optimizer) in (Adam, AdamW) else ():
        is_chosen = group["fused"] is not None or group["foreach"] is not None or group["differentiable"]
        is_fp32 = all(each.dtype == torch.float32 for each in group["params"])
        if is_fp32 and not (is_chosen or optimizer.state):
            group["fused"] = True


def configure(task: Task, keys: Keys, setting: Setting, total_steps: Callable[[], int]) -> Optimization:
    if task.optimizer is not None:
        given = task.optimizer(task.module.parameters()) if callable(task.optimizer) else task.optimizer
    elif overrides(task.module, "configure_optimizers"):
        given = type(task.uncompiled).configure_optimizers(task.uncompiled)
    else:
        given = optimizer_of_keys(task.module, keys, setting)
    optimization = read_optimization(given)
    fuse(optimization.optimizer)

    name, warmup = setting("schedule.name"), setting("schedule.warmup_steps")
    if (name, warmup) != ("constant", 0):
        if optimization.schedules:
            raise Refused("the schedule is given twice: as a torch.optim one, and in the Trainer's keywords")
        factor = functools.partial(scheduled_factor, name, warmup, 0 if name == "constant" else total_steps())
        scheduler = LambdaLR(optimization.optimizer, lambda step: factor(step))
        optimization.schedules.append(Schedule(scheduler, "step"))
    return optimization


def step_schedule(schedule: Schedule, module: Any, metrics: Callable[[], Mapping[str, Any]]) -> None:
    metric = metrics().get(schedule.monitor or "") if schedule.reduce_on_plateau else None
    if schedule.reduce_on_plateau and metric is None:
        if schedule.strict:
            raise KeyError(
                f"the scheduler monitors {schedule.monitor}, and there is only: {', '.join(metrics())}"
            )
    elif overrides(module, "lr_scheduler_step"):
        module.lr_scheduler_step(schedule.scheduler, metric)
    else:
        schedule.scheduler.step(*([] if metric is None else [metric]))
