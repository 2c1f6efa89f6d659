"""Callbacks of our own, which keep what PyTorch holds outside troupe's buffers alike on all workers."""

import copy
from typing import TYPE_CHECKING, Any

import cloudpickle
import torch
from torch import nn

from .._bundle import CALLBACK_STATES, LAST_WEIGHTS
from .._optimizer import Optimization, Schedule
from ..callback import overrides
from .passes import Attempt

if TYPE_CHECKING:
    from ..worker import Worker
    from .adapter import Adapter

Tensors = dict[str, torch.Tensor]


class ModuleState:
    """Buffers, training modes and which parameters are frozen. As under DDP, rank 0's buffers count."""

    def __init__(self, worker: "Worker") -> None:
        self.worker, self.module = worker, worker.lightning_module
        self.places = {
            f"{prefix}.{name}".lstrip("."): (owner, name)
            for prefix, owner in self.module.named_modules()
            for name, _ in owner.named_buffers(recurse=False)
            if name not in owner._non_persistent_buffers_set
        }
        self.first = self._copies()
        self.modes: list[bool] = []  # to go back to after validation
        self.before: tuple[Attempt, Tensors] | None = None  # as they were when the latest step began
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
        if not self.places or (self.before and self.before[0] == attempt):
            return
        if self.before and self.before[0].step == attempt.step:
            self._put(self.before[1])
        self.before = attempt, self._copies()

    def _settled(self) -> Tensors:
        """Without what a step under way has done to them."""
        return (
            self.before[1]
            if self.before and self.before[0].step == self.worker.global_step
            else self._buffers()
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "buffers": self._changed(self._settled()),
            "modes": self.modes or [each.training for each in self.module.modules()],
            "learning": [each.requires_grad for each in self.module.parameters()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._put(state["buffers"])
        self.before, self.modes = None, state["modes"]
        for parameter, learns in zip(self.module.parameters(), state["learning"], strict=True):
            parameter.requires_grad_(learns)
        if not self.worker.validating:
            self._restore_modes()

    def _restore_modes(self) -> None:
        for each, mode in zip(self.module.modules(), self.modes, strict=True):
            each.training = mode
        self.modes = []

    def on_validation_start(self, trainer: "Worker", module: nn.Module) -> None:
        if self.places:
            self._put(trainer.broadcast(self._changed(self._buffers())))
        self.modes = self.modes or [each.training for each in module.modules()]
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


class Rates:
    """Steps the schedulers when Lightning would, and keeps the settings of the parameter groups."""

    def __init__(self, optimization: Optimization) -> None:
        self.optimization = optimization
        self.initial = copy.deepcopy(self.state_dict())
        vars(optimization.optimizer)["_opt_called"] = True  # or schedulers warn that it has not stepped
        if optimization.schedules:
            self.on_train_batch_end = self._end_batch

    def reset(self) -> "Rates":
        self.load_state_dict(copy.deepcopy(self.initial))
        return self

    def state_dict(self) -> dict[str, Any]:
        groups = self.optimization.optimizer.param_groups
        return {
            "groups": [{key: value for key, value in group.items() if key != "params"} for group in groups],
            "schedulers": [schedule.scheduler.state_dict() for schedule in self.optimization.schedules],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        groups, schedules = self.optimization.optimizer.param_groups, self.optimization.schedules
        if (len(groups), len(schedules)) != (len(state["groups"]), len(state["schedulers"])):
            raise ValueError("the checkpoint has another number of parameter groups or of schedulers")
        for group, settings in zip(groups, state["groups"], strict=True):
            group.update(settings)
        for schedule, saved in zip(schedules, state["schedulers"], strict=True):
            schedule.scheduler.load_state_dict(saved)

    def _step(self, schedule: Schedule, worker: "Worker") -> None:
        metric = worker.callback_metrics.get(schedule.monitor or "") if schedule.reduce_on_plateau else None
        if schedule.reduce_on_plateau and metric is None:
            if schedule.strict:
                known = ", ".join(worker.callback_metrics)
                raise KeyError(f"the scheduler monitors {schedule.monitor}, and there is only: {known}")
        elif overrides(worker.lightning_module, "lr_scheduler_step"):
            worker.lightning_module.lr_scheduler_step(schedule.scheduler, metric)
        else:
            schedule.scheduler.step(*([] if metric is None else [metric]))

    def _step_all(self, interval: str, count: int, worker: "Worker", plateaus: tuple[bool, ...]) -> None:
        for schedule in self.optimization.schedules:
            if (
                schedule.interval == interval
                and count % schedule.frequency == 0
                and schedule.reduce_on_plateau in plateaus
            ):
                self._step(schedule, worker)

    def _end_batch(self, trainer: "Worker", module: object) -> None:
        batches = (trainer.global_step - 1) % trainer.num_training_batches + 1
        self._step_all("step", batches, trainer, plateaus=(False, True))
        if batches == trainer.num_training_batches:
            self._step_all("epoch", trainer.current_epoch + 1, trainer, plateaus=(False,))

    def on_train_epoch_end(self, trainer: "Worker", module: object) -> None:
        if trainer.global_step % trainer.num_training_batches == 0:  # a job may resume inside an epoch
            self._step_all("epoch", trainer.current_epoch + 1, trainer, plateaus=(True,))
