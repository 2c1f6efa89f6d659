"""Checks what a Trainer was given, and works out the job's keys and the workers' bundle from it."""

import inspect
import math
from typing import Any

import torch

from ._bundle import Bundle, Plan
from ._data import Data, gather
from ._settings import Keys, look_up, put, resolve
from ._task import Task, accepts
from .callback import check_callback, overrides
from .errors import Refused
from .worker import Worker


def hosts_of(task: Task) -> list[Any]:
    """Those whose hooks for data run here, once, before the workers get copies of them."""
    return [task.datamodule, task.module if task.is_lightning else None]


def call_all(owners: list[Any], name: str, *arguments: object) -> None:
    for owner in owners:
        if overrides(owner, name):
            method = getattr(owner, name)
            method(*arguments) if accepts(inspect.signature(method), len(arguments)) else method()


def find_data(given: Any, task: Task, name: str) -> Data:
    owner = next((each for each in hosts_of(task) if overrides(each, f"{name}_dataloader")), None)
    return gather(
        getattr(owner, f"{name}_dataloader")() if given is None and owner is not None else given, name
    )


def adopt(job: Keys, key: str, value: object, source: str) -> None:
    given = look_up(job, key)
    if given is None and value is not None:
        put(job, key, value)
    elif value is not None and given != value:
        raise Refused(f"{key} is {given!r}, but {source} makes it {value!r}")


def adopt_data(job: Keys, train: Data, val: Data) -> None:
    if train.sources:
        adopt(job, "trainer.batch_size", train.batch_size, "the DataLoader")
        adopt(job, "data.shuffle", False if train.has_streams else train.shuffle, "the data")
    else:
        job.pop("join", None)
        job["data"] = {}
        job["trainer"] = {"batch_size": val.batch_size, **job.get("trainer", {}), "max_epochs": 1}
    if train.has_streams and len(train.sources) > 1 and look_up(job, "data.shard") is None:
        put(job, "data.shard", "by_file")


def sketch_plan(stage: str, job: Keys) -> Plan:
    """What is known without the data. The keys are not checked yet, unless they are resolved ones."""
    keys, workers = job.get("trainer", {}), job.get("workers", 1)
    return Plan(
        stage,
        workers.get("max", 1) if isinstance(workers, dict) else workers if isinstance(workers, int) else 1,
        keys.get("seed", 0),
        keys.get("precision", "fp32"),
        keys.get("batch_size", 0),
        keys.get("max_epochs"),
        keys.get("max_steps"),
    )


def make_plan(stage: str, resolved: Keys, train: Data, val: Data) -> Plan:
    plan = sketch_plan(stage, resolved)
    lanes = plan.workers if resolved["data"]["shard"] == "by_file" else 1
    train.deal(lanes, plan.batch_size, plan.max_steps)
    val.deal(1, val.batch_size or plan.batch_size, None)
    if val.batch_size and val.batch_size < resolved["trainer"].get(
        "micro_batch_size", plan.batch_size // plan.workers
    ):
        plan.val_batch_size = val.batch_size

    plan.steps_per_epoch = math.ceil(max(lane.count for lane in train.lanes) / (plan.batch_size // lanes))
    limits = (plan.max_epochs and plan.max_epochs * plan.steps_per_epoch, plan.max_steps)
    plan.total_steps = min(limit for limit in limits if limit is not None)
    plan.val_batches = math.ceil(val.samples / (plan.val_batch_size or plan.batch_size))
    return plan


def check_val_batch_size(plan: Plan, owners: list[Any]) -> None:
    """troupe deals validation, and fires its hooks, by the job's batches. Smaller ones are cut from those."""
    if plan.val_batch_size is None:
        return
    problem = f"val: the DataLoader's batch_size of {plan.val_batch_size}"
    if plan.batch_size % plan.val_batch_size:
        raise Refused(f"{problem} is smaller than the job's {plan.batch_size}, and must then divide it")
    for hook in ("on_validation_batch_start", "on_validation_batch_end"):
        if any(overrides(owner, hook) for owner in owners):
            raise Refused(f"{problem} must be the job's {plan.batch_size}, by which {hook} fires")


def adopt_seeds(job: Keys, plan: Plan, train: Data, shuffles: bool) -> None:
    if look_up(job, "trainer.seed") is None:
        plan.torch_seed = torch.initial_seed()
    if shuffles:
        plan.shuffle_seed = abs(hash(tuple(train.seeds))) if train.seeds else plan.torch_seed


def adopt_optimizer(job: Keys, plan: Plan, task: Task) -> None:
    optimization = None
    if plan.stage == "fit":
        with Worker(plan, task)._attached():
            optimization = task.configure()
    if optimization and "optimizer" in job:
        raise Refused("the optimizer is given twice: as a torch.optim one, and in the Trainer's keywords")
    if optimization:
        job["optimizer"] = optimization.keys

    parameters = sum(each.numel() for each in task.learners(optimization).values())
    if parameters == 0 and plan.stage == "fit":
        raise Refused("the module has no parameter to train")
    job["python"] = {"steps": plan.total_steps}


def describe(
    stage: str, task: Task, given_train: Any, given_val: Any, callbacks: list[Any], job: Keys
) -> Bundle:
    """Checks all that can be checked here, and completes `job`."""
    with Worker(sketch_plan(stage, job), task)._attached():
        call_all(hosts_of(task), "prepare_data")
        call_all(hosts_of(task), "setup", stage)
        call_all(hosts_of(task), "configure_model")
        train = find_data(given_train, task, "train") if stage == "fit" else Data("train")
        val = find_data(given_val, task, "val")
    if not (train if stage == "fit" else val).sources:
        raise Refused(f"{stage} needs data")

    task.check(trains=stage == "fit", validates=bool(val.sources))
    if overrides(task.module, "configure_callbacks"):
        more = task.module.configure_callbacks()
        callbacks += more if isinstance(more, (list, tuple)) else [more]
    for callback in callbacks:
        check_callback(callback)

    adopt_data(job, train, val)
    resolved = resolve(job)
    plan = make_plan(stage, resolved, train, val)
    check_val_batch_size(plan, [task.module, *callbacks])
    adopt_seeds(job, plan, train, resolved["data"]["shuffle"])
    adopt_optimizer(job, plan, task)
    return Bundle(plan, task, train, val, callbacks)
