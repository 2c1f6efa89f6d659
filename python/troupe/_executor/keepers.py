"""Callbacks of our own, which keep what PyTorch holds outside troupe's buffers alike on all workers."""

import copy
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from .._bundle import CALLBACK_STATES, EXTRA_STATES, LAST_WEIGHTS, Plan
from .._data import Data
from .._optimizer import Optimization, Schedule, plain
from .._task import ExtraState, uncompiled
from . import chance
from .passes import Attempt

if TYPE_CHECKING:
    from ..worker import Worker
    from .adapter import Adapter

Tensors = dict[str, torch.Tensor]

# What PyTorch's schedulers change as they step, beside their private attributes.
PROGRESS = ("last_epoch", "T_cur", "T_i", "best", "num_bad_epochs", "cooldown_counter")


class Snapshot(NamedTuple):
    attempt: Attempt
    buffers: Tensors
    extra: dict[str, Any]


class ModuleState:
    """Buffers, extra state, training modes, what is frozen, and the seeds. As under DDP, rank 0's count."""

    def __init__(self, worker: "Worker", plan: Plan) -> None:
        self.worker, self.module, self.plan = worker, worker.lightning_module, plan
        self.extra = ExtraState(self.module)
        self.places = {
            uncompiled(f"{prefix}.{name}".lstrip(".")): (owner, name)
            for prefix, owner in self.module.named_modules()
            for name, _ in owner.named_buffers(recurse=False)
            if name not in owner._non_persistent_buffers_set
        }
        self.first = self._copies()
        self.parts = [each for each in self.module.modules() if "_orig_mod" not in each._modules]
        self.first_modes = [each.training for each in self.parts]
        self.modes: list[bool] = []  # to go back to after validation
        self.before: Snapshot | None = None  # as they were when the latest step began
        self.at_train_end: list[float] = []
        self.initial = self.state_dict()

    def _buffers(self) -> Tensors:
        return {key: getattr(owner, name) for key, (owner, name) in self.places.items()}

    def _copies(self) -> Tensors:
        return {key: buffer.detach().clone() for key, buffer in self._buffers().items()}

    def _changed(self, buffers: Tensors) -> Tensors:
        return {
            key: value.cpu().clone()
            for key, value in buffers.items()
            if not torch.equal(value, self.first[key])
        }

    def _put(self, changed: Tensors) -> None:
        for key, value in (self.first | changed).items():
            owner, name = self.places[key]
            if getattr(owner, name).shape == value.shape:
                getattr(owner, name).detach().copy_(value)
            else:
                setattr(owner, name, value.to(self.worker.device, copy=True))

    def reset(self) -> "ModuleState":
        self.load_state_dict(self.initial)
        return self

    def before_training(self) -> None:
        """A step that is computed again must not count twice."""
        attempt = Attempt.of(self.worker)
        if not (self.places or self.extra.owners) or (self.before and self.before.attempt == attempt):
            return
        if self.before and self.before.attempt.step == attempt.step:
            self._put(self.before.buffers)
            self.extra.set(self.before.extra)
        self.before = Snapshot(attempt, self._copies(), self.extra.get())

    def _settled(self) -> tuple[Tensors, dict[str, Any]]:
        """Buffers and extra state, without what a step under way has done to them."""
        if self.before and self.before.attempt.step == self.worker.global_step:
            return self.before.buffers, self.before.extra
        return self._buffers(), self.extra.get()

    def state_dict(self) -> dict[str, Any]:
        buffers, extra = self._settled()
        return {
            "buffers": self._changed(buffers),
            "extra": extra,
            "seeds": (self.plan.torch_seed, self.plan.shuffle_seed),
            "first_modes": self.first_modes,
            "modes": self.modes or [each.training for each in self.parts],
            "learning": [each.requires_grad for each in self.module.parameters()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The first release stored no "extra", "seeds" or "first_modes" in it."""
        self._put({uncompiled(key): value for key, value in state["buffers"].items()})
        self.extra.set(state.get("extra", {}))
        self.plan.torch_seed, self.plan.shuffle_seed = state.get("seeds", (0, 0))
        self.before, self.modes = None, self._modes_from(state)
        for parameter, learns in zip(self.module.parameters(), state["learning"], strict=True):
            parameter.requires_grad_(learns)
        if not self.worker.validating:
            self._restore_modes()

    def _modes_from(self, state: dict[str, Any]) -> list[bool]:
        """A part that the caller has put into another mode since the checkpoint keeps that."""
        modes = state["modes"]
        if len(modes) != len(self.parts):  # the first release counted torch.compile's wrappers
            modes = [
                mode for mode, each in zip(modes, self.module.modules(), strict=True) if each in self.parts
            ]
        firsts = state.get("first_modes", [True] * len(modes))
        return [
            saved if theirs == ours else ours
            for saved, theirs, ours in zip(modes, firsts, self.first_modes, strict=True)
        ]

    def _restore_modes(self) -> None:
        for each, mode in zip(self.parts, self.modes, strict=True):
            each.training = mode
        self.modes = []

    def on_validation_start(self, trainer: "Worker", module: nn.Module) -> None:
        if self.places:
            self._put(trainer.broadcast(self._changed(self._buffers())))
        self.modes = self.modes or [each.training for each in self.parts]
        module.eval()
        trainer.validating = True

    def fingerprint(self) -> list[float]:
        tensors = [*self.module.parameters(), *self.module.buffers()]
        return [float(each.detach().double().nansum()) for each in tensors if each.is_floating_point()]

    def on_train_end(self, trainer: "Worker", module: nn.Module) -> None:
        self.at_train_end = self.fingerprint() if trainer.rank == 0 else []

    def end_validation(self) -> None:
        self._restore_modes()
        self.worker.validating = False


class Epochs:
    """Calls the training data's set_epoch before other hooks can. A newcomer catches up with this hook."""

    def __init__(self, data: Data, seed: int) -> None:
        self.datasets, self.seed = data.with_set_epoch(), seed
        self.lengths = self._lengths()

    def _lengths(self) -> list[int]:
        return [len(each) for each in self.datasets if hasattr(each, "__len__")]

    def on_train_epoch_start(self, trainer: "Worker", module: object) -> None:
        chance.seed(self.seed, chance.Use.EPOCH, trainer.current_epoch)
        for dataset in self.datasets:
            dataset.set_epoch(trainer.current_epoch)
        if self._lengths() != self.lengths:
            raise ValueError("train: a set_epoch that changes the dataset's length is not supported")


class Closing:
    """Comes last, so every other hook at an end still sees what was."""

    def __init__(self, state: ModuleState, callbacks: list["Adapter"]) -> None:
        self.state, self.callbacks = state, callbacks

    def on_validation_end(self, trainer: "Worker", module: object) -> None:
        self.state.end_validation()
        self.on_train_epoch_end(trainer, module)

    def on_train_epoch_end(self, trainer: "Worker", module: object) -> None:
        assert trainer._metrics
        trainer._metrics.reset_spent()

    def on_fit_end(self, trainer: "Worker", module: object) -> None:
        """model.safetensors is written by now, but hooks may have gone on to put other weights in place."""
        if trainer.rank == 0 and self.state.fingerprint() != self.state.at_train_end:
            trainer.save_weights(LAST_WEIGHTS)
        states = {i: each.owner.state_dict() for i, each in enumerate(self.callbacks) if each.has_state}
        if trainer.rank == 0 and states:
            trainer.write_file(CALLBACK_STATES, cloudpickle.dumps(states))
        if trainer.rank == 0 and self.state.extra.owners:
            trainer.write_file(EXTRA_STATES, cloudpickle.dumps(self.state.extra.get()))


class Rates:
    """Steps the schedulers when Lightning would, and keeps the settings of the parameter groups."""

    def __init__(self, optimization: Optimization, has_hooks: bool, steps_itself: bool) -> None:
        self.optimization, self.has_hooks, self.steps_itself = optimization, has_hooks, steps_itself
        self.first_groups = copy.deepcopy(self._groups())  # as the caller configured them
        self.first_schedules = [each.settings() for each in optimization.schedules]
        self.lambdas = [
            (each, plain(each.get_last_lr()))
            for schedule in optimization.schedules
            for each in getattr(schedule.scheduler, "_schedulers", [schedule.scheduler])
            if type(each) is LambdaLR and not any(each.state_dict()["lr_lambdas"])  # else they have state
        ]
        self.initial = copy.deepcopy(self.state_dict())
        vars(optimization.optimizer)["_opt_called"] = True  # or schedulers warn that it has not stepped
        if optimization.schedules:
            self.on_train_batch_end = self._end_batch

    def reset(self) -> "Rates":
        initial = copy.deepcopy(self.initial)
        for group, settings in zip(self.optimization.optimizer.param_groups, initial["groups"], strict=True):
            group.update(settings)
        for schedule, saved in zip(self.optimization.schedules, initial["schedulers"], strict=True):
            schedule.scheduler.load_state_dict(saved)
        return self

    def _groups(self) -> list[dict[str, Any]]:
        groups = self.optimization.optimizer.param_groups
        return [{key: value for key, value in group.items() if key != "params"} for group in groups]

    def state_dict(self) -> dict[str, Any]:
        return {
            "groups": self._groups(),
            "first_groups": self.first_groups,
            "first_schedules": self.first_schedules,
            "schedulers": [schedule.scheduler.state_dict() for schedule in self.optimization.schedules],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        groups, schedules = self.optimization.optimizer.param_groups, self.optimization.schedules
        if (len(groups), len(schedules)) != (len(state["groups"]), len(state["schedulers"])):
            raise ValueError("the checkpoint has another number of parameter groups or of schedulers")
        for group, settings in zip(groups, state["groups"], strict=True):
            group.update(settings)
        has_new_rate = self._apply_changes(state.get("first_groups") or self._infer_first_groups())

        replays = has_new_rate and not all(each.reduce_on_plateau for each in schedules)
        earlier = state.get("first_schedules") or map(self._infer_settings, schedules, state["schedulers"])
        for index, (schedule, old) in enumerate(zip(schedules, earlier, strict=True)):
            saved, new = state["schedulers"][index], self.first_schedules[index]
            changed = {key for key, value in new.items() if old.get(key, value) != value} - {"_last_lr"}
            if "pace" in changed:
                raise ValueError("a scheduler's interval and frequency cannot change on resume")
            if not changed:
                schedule.scheduler.load_state_dict(saved)
            elif schedule.reduce_on_plateau and "class" not in changed:
                first = self.initial["schedulers"][index]
                schedule.scheduler.load_state_dict(saved | {key: first[key] for key in changed})
            else:
                replays = True
        if replays or any(has_new_function(*each) for each in self.lambdas):
            self._replay_schedule(state["schedulers"][0])

    def _infer_settings(self, schedule: Schedule, saved: dict[str, Any]) -> dict[str, Any]:
        """As _infer_first_groups does, for a scheduler."""
        if self.has_hooks or self.steps_itself or type(schedule.scheduler).__module__ != LambdaLR.__module__:
            return {}
        fixed = saved.keys() - {*PROGRESS, "lr_lambdas"}
        return {key: plain(saved[key]) for key in fixed if not key.startswith("_")}

    def _infer_first_groups(self) -> list[dict[str, Any]]:
        """The first release did not store them. These are the settings that cannot have moved since."""
        if not (self.optimization.schedules or self.has_hooks):
            return self._groups()
        return [{key: group[key] for key in group if key.endswith("_lr")} for group in self._groups()]

    def _apply_changes(self, earlier: list[dict[str, Any]]) -> bool:
        """What the caller configures otherwise than the checkpoint's job did replaces what was loaded."""
        groups, has_new_rate = self.optimization.optimizer.param_groups, False
        for group, old, new in zip(groups, earlier, self.first_groups, strict=True):
            changes = {key: value for key, value in new.items() if old.get(key, value) != value}
            has_new_rate |= any(key == "lr" or key.endswith("_lr") for key in changes)
            if "lr" in changes and old["lr"]:  # a plateau or a hook may have lowered it
                changes["lr"] = new["lr"] * (group["lr"] / old["lr"])
            group.update(copy.deepcopy(changes))
        return has_new_rate

    def _replay_schedule(self, saved: dict[str, Any]) -> None:
        """Each kind of scheduler keeps the rate in its own way, so the new one is stepped to where it was."""
        schedule, *others = self.optimization.schedules
        obstacles = {
            "several schedulers": bool(others),
            "lr_scheduler_step": self.steps_itself,
            "a change to ReduceLROnPlateau": schedule.reduce_on_plateau,
            "a scheduler that has no last_epoch": "last_epoch" not in saved
            or not hasattr(schedule.scheduler, "last_epoch"),
        }
        for obstacle in filter(obstacles.get, obstacles):
            raise ValueError(f"a new lr or schedule on resume is not supported with {obstacle}")
        self.reset()
        for _ in range(saved["last_epoch"] - schedule.scheduler.last_epoch):
            schedule.scheduler.step()

    def _step(self, schedule: Schedule, worker: "Worker") -> None:
        metric = worker.callback_metrics.get(schedule.monitor or "") if schedule.reduce_on_plateau else None
        if schedule.reduce_on_plateau and metric is None:
            if schedule.strict:
                known = ", ".join(worker.callback_metrics)
                raise KeyError(f"the scheduler monitors {schedule.monitor}, and there is only: {known}")
        elif self.steps_itself:
            worker.lightning_module.lr_scheduler_step(schedule.scheduler, metric)
        else:
            schedule.scheduler.step(*([] if metric is None else [metric]))

    def step_all(self, interval: str, worker: "Worker", plateaus: bool) -> None:
        batches = (worker.global_step - 1) % worker.num_training_batches + 1
        count = batches if interval == "step" else worker.current_epoch + 1
        for schedule in self.optimization.schedules:
            if (
                schedule.interval == interval
                and count % schedule.frequency == 0
                and schedule.reduce_on_plateau == plateaus
            ):
                self._step(schedule, worker)

    def _end_batch(self, trainer: "Worker", module: object) -> None:
        self.step_all("step", trainer, plateaus=False)
        if is_epoch_done(trainer):
            self.step_all("epoch", trainer, plateaus=False)


class Plateaus:
    """Steps the schedulers that monitor a metric: after validation and the hooks that may log it."""

    def __init__(self, rates: Rates) -> None:
        self.rates = rates

    def on_train_batch_end(self, trainer: "Worker", module: object) -> None:
        if not (is_epoch_done(trainer) and trainer.num_val_batches[0]):
            self.rates.step_all("step", trainer, plateaus=True)

    def on_validation_end(self, trainer: "Worker", module: object) -> None:
        if is_epoch_done(trainer):
            self.rates.step_all("step", trainer, plateaus=True)

    def on_train_epoch_end(self, trainer: "Worker", module: object) -> None:
        if is_epoch_done(trainer):
            self.rates.step_all("epoch", trainer, plateaus=True)


def has_new_function(scheduler: LambdaLR, first_rates: list[float]) -> bool:
    """No state holds it. One that no longer gives its own first rates reads more than its argument."""

    def gives(count: int, rates: list[Any]) -> bool:
        each = zip(scheduler.base_lrs, scheduler.lr_lambdas, rates, strict=True)
        return all(math.isclose(base * factor(count), rate, rel_tol=1e-6) for base, factor, rate in each)

    reached = scheduler.last_epoch
    return reached > 0 and not gives(reached, scheduler.get_last_lr()) and gives(0, first_rates)


def is_epoch_done(worker: "Worker") -> bool:
    """A job may stop and resume inside one."""
    return worker.global_step % worker.num_training_batches == 0
