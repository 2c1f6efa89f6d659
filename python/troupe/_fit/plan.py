"""Checks what a Trainer was given, completes the job's keys, and gathers what its workers need."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from .._framework.data_hooks import DataHookView
from .._launch import most_workers
from .._lightning.package import package_of
from .._settings import Keys, look_up, put
from ..callback import check_callback, overrides
from ..errors import Refused
from ..notices import say_once
from .data import Data, count_samples, gather, shuffles
from .first_format import FirstFormat
from .task import Task

# The job's keys that the workers act on, beside those of a Loop.
ACCEPTED = ("data.shard", "data.shuffle", "join.", "optimizer.", "schedule.", "trainer.")


@dataclass
class Plan:
    stage: str  # "fit" or "validate"
    task: Task
    train: Data
    val: Data
    callbacks: list[Any]
    given: Keys  # the job's keys, without their defaults
    limit_val_batches: int | None
    torch_seed: int  # the caller's
    shuffle_seed: int  # of a permutation on top of the job's; 0 for none
    earlier: FirstFormat | None = None


class Preview:
    """What a module sees as its `trainer` before training."""

    accumulate_grad_batches, current_epoch, global_step, is_global_zero = 1, 0, 0, True
    logger, loggers, sanity_checking = None, (), False

    def __init__(self, task: Task, job: Keys) -> None:
        self.lightning_module, self.datamodule = task.uncompiled, task.datamodule
        self.max_epochs = look_up(job, "trainer.max_epochs")
        self.max_steps = look_up(job, "trainer.max_steps") or -1
        self.precision = look_up(job, "trainer.precision") or "fp32"
        self._workers, self._view = most_workers(job), DataHookView()

    @property
    def global_rank(self) -> int:
        return self._view.rank(0)

    rank = local_rank = global_rank

    @property
    def world_size(self) -> int:
        return self._view.size(self._workers)


@contextmanager
def as_trainer(trainer: object, task: Task) -> Iterator[None]:
    with ExitStack() as undo:
        for owner in (each for each in task.data_hosts if each is not None):
            undo.callback(setattr, owner, "trainer", vars(owner).get("trainer", vars(owner).get("_trainer")))
            owner.trainer = trainer
        yield


def find_data(given: Any, task: Task, name: str) -> Data:
    owner = next((each for each in task.data_hosts if overrides(each, f"{name}_dataloader")), None)
    if given is None and owner is not None:
        given = getattr(owner, f"{name}_dataloader")()
    return gather(given, name)


def adopt(job: Keys, key: str, value: object, source: str) -> None:
    given = look_up(job, key)
    if given is None and value is not None:
        put(job, key, value)
    elif value is not None and given != value:
        raise Refused(f"{key} is {given!r}, but {source} makes it {value!r}")


def adopt_training_data(job: Keys, train: Data) -> None:
    adopt(job, "trainer.batch_size", train.batch_size, "the DataLoader")
    is_shuffled = False if train.has_streams else None if train.loader is None else shuffles(train.loader)
    adopt(job, "data.shuffle", is_shuffled, "the data")
    if train.has_streams and len(train.sources) > 1 and look_up(job, "data.shard") is None:
        put(job, "data.shard", "by_file")
    if not (look_up(job, "trainer.max_epochs") or look_up(job, "trainer.max_steps")):
        raise Refused("fit needs max_epochs or max_steps")


def check_optimizer_once(job: Keys, task: Task) -> None:
    is_given = task.optimizer is not None or overrides(task.module, "configure_optimizers")
    if is_given and "optimizer" in job:
        raise Refused("the optimizer is given twice: as a torch.optim one, and in the Trainer's keywords")


def keep_gradients_whole(job: Keys, owners: list[Any]) -> None:
    """If anything is to read them."""
    hooks = ("on_after_backward", "on_before_optimizer_step")
    has_hook = any(overrides(each, hook) for each in owners for hook in hooks)
    are_read = has_hook or look_up(job, "trainer.precision") == "fp16"
    if are_read and look_up(job, "trainer.zero_stage") in (2, 3):
        say_once("a hook or fp16 reads the gradients, so every worker holds them all, as at zero_stage 1")
        job["trainer"]["zero_stage"] = 1


def choose_shuffle_seed(job: Keys, train: Data) -> int:
    generator = getattr(getattr(train.loader, "sampler", None), "generator", None)
    if isinstance(generator, torch.Generator):
        return abs(hash((generator.initial_seed(),)))
    return torch.initial_seed() if look_up(job, "trainer.seed") is None else 0


def make_plan(
    stage: str, task: Task, given: tuple[Any, Any], callbacks: list[Any], job: Keys, limit: int | None
) -> Plan:
    with as_trainer(Preview(task, job), task):
        task.call_data_hosts("prepare_data")
        task.call_data_hosts("setup", stage)
        task.call_data_hosts("configure_model")
        train = find_data(given[0], task, "train") if stage == "fit" else Data("train")
        val = find_data(given[1], task, "val")
    main = train if stage == "fit" else val
    if not main.sources:
        raise Refused(f"{stage} needs data")

    task.check(trains=stage == "fit", validates=bool(val.sources))
    if overrides(task.module, "configure_callbacks") and not task.is_lightning:
        more = task.module.configure_callbacks()
        callbacks = [*callbacks, *(more if isinstance(more, (list, tuple)) else [more])]
    for callback in callbacks:
        if not (task.is_lightning and package_of(callback)):
            check_callback(callback)

    if stage == "fit":
        adopt_training_data(job, train)
        check_optimizer_once(job, task)
        keep_gradients_whole(job, [task.module, *callbacks])
    if main.loader is None and look_up(job, "trainer.batch_size") is None:
        raise Refused(f"{stage} needs batch_size, or a DataLoader")
    for source in val.sources if limit is None else ():
        count_samples(source, None, "give the validation data __len__, or set limit_val_batches")
    shuffle_seed = choose_shuffle_seed(job, train)
    return Plan(stage, task, train, val, callbacks, job, limit, torch.initial_seed(), shuffle_seed)
