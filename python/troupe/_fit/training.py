"""Trains and validates a module that is not a LightningModule, on a Loop."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from .._framework.attributes import MODULE_FIELDS
from .._framework.changed_state import ChangedState
from .._framework.combining import detached, loss_in
from .._framework.effects import Effects, Recorder, Watched, log_options, watched_rates
from .._framework.evaluation import Evaluation
from .._framework.loop import FrameworkLoop, evaluation_only
from .._framework.weighing import Weighing
from .._framework.whole_batch import WholeBatch, step_samples
from .._loop.parts import Arguments
from .._loop.passes import Options, Outcome
from .._loop.shutdown import Shutdown
from ..callback import overrides
from .batch_norm import BatchNorms, Statistics
from .epoch_values import EpochValues
from .first_format import Migration
from .loaders import CountingPreview, LanePart, Loaders
from .module_hooks import ModuleHooks
from .optimization import configure, step_schedule
from .plan import Plan, as_trainer
from .task import enter_train_mode
from .worker import Worker, stage_of

AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


def is_modules_own(name: str) -> bool:
    return name not in MODULE_FIELDS and name not in ("trainer", "log", "log_dict")


class Training:
    def __init__(self, plan: Plan, loaders: Loaders, shutdown: Shutdown) -> None:
        self._plan, self._task, self._loaders = plan, plan.task, loaders
        self._setting = shutdown.launch.setting
        self._module, device = plan.task.uncompiled, shutdown.launch.device
        self._task.module.to(device)
        self._dtype = AUTOCAST.get(self._setting("trainer.precision"))
        self._prepare = self._task.mover(device)
        self._values, self._samples = EpochValues(), 1  # what the module logs, and its batch's size
        self._stage: str | None = None
        self._hooks: ModuleHooks | None = None
        self._migration: Migration | None = None
        self._scaler = GradScaler(device.type, enabled=self._dtype == torch.float16)
        self.module_state = ChangedState(self._module, self._module, is_modules_own)

        trains = plan.stage == "fit"
        given = self._arguments() if trains else evaluation_only(self._task.module, plan.callbacks)
        given.worker_class = lambda host: Worker(host, plan, loaders, self._meet_worker)
        self.loop = FrameworkLoop(given, shutdown)
        self.loop.group.moves_batches = not self._task.has_transfer_hooks()
        self._weighing = Weighing(self.loop)

    def _arguments(self) -> Arguments:
        task, loaders = self._task, self._loaders
        if not task.has_steps:
            enter_train_mode(task.module)
        with as_trainer(CountingPreview(task, self._plan.given, loaders), task):
            self._optimization = configure(task, self._plan.given, self._setting, lambda: loaders.total_steps)

        schedulers = [each.scheduler for each in self._optimization.schedules]
        keep = {f"scheduler {index}": each for index, each in enumerate(schedulers)}
        keep |= {
            "order": loaders.seeds,
            "logged": self._values,
            "module": self.module_state,
            "scale": Scale(self._scaler),
        }
        keep |= {"data": task.datamodule} if overrides(task.datamodule, "state_dict") else {}
        optimizer = self._optimization.optimizer
        given = Arguments(task.module, optimizer, loaders.train, 1, keep, self._plan.callbacks)
        given.replays_schedules = True
        if self._plan.earlier:
            self._migration = Migration(self._plan, loaders, optimizer, schedulers, self._scaler)
        return given

    def _meet_worker(self, worker: Worker) -> list[Any]:
        """The module's hooks fire from the Loop's making on."""
        self._worker, self._host = worker, worker._host
        for owner in self._task.data_hosts:
            if owner is not None:
                owner.trainer = worker
        last = [self._migration.as_callback(worker, self._end_migration)] if self._migration else []
        if not self._task.has_steps:
            return last
        vars(self._module)["log"] = self._log
        vars(self._module).setdefault("log_dict", self._log_dict)
        self._hooks = ModuleHooks(self._module, worker)
        return [self._hooks, *last]

    def _end_migration(self) -> None:
        assert self._migration
        self._values.load_state_dict({"totals": self._migration.epoch_totals()})
        if self._migration.owes_epoch_schedules:
            self._step_schedules("epoch", self.loop.state.position.epoch + 1, by_metric=False)

    # What the module logs, which is alike on every worker

    def _log(self, name: str, value: Any, *in_order: Any, **options: Any) -> None:
        call = self._host.call
        if call and call.title != "callback module":
            self._worker.log(name, value, *in_order, **options)
            return
        options = log_options(in_order, options)
        stage = stage_of(call.hook) if call else self._stage
        self._values.log(self._emit, stage, self._samples, name, value, options)

    def _log_dict(self, values: Any, *in_order: Any, **options: Any) -> None:
        for name, value in values.items():
            self._module.log(name, value, *in_order, **options)

    def _emit(self, name: str, value: Any) -> None:
        if hasattr(self, "loop"):
            self.loop.record_metrics({name: value})
        else:
            self._host.log(name, value)

    def _make_recorder(self, rates: Sequence[Watched] = ()) -> Recorder:
        data = self._task.datamodule
        others: list[Watched] = [] if data is None else [(data, "trainer".__ne__)]
        return Recorder(self._module, [(self._module, is_modules_own), *others, *rates], logs_on_host=True)

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.loop.device.type, self._dtype) if self._dtype else nullcontext()

    # Training

    def fit(self) -> None:
        loop, schedules = self.loop, self._optimization.schedules
        if self._migration and loop.origin == "start":
            self._migration.go_on(loop, may_be_at_end=True)
        if any(each.interval == "epoch" for each in schedules):
            loop.state.reader.look_ahead()
        is_clipped = self._setting("trainer.clip_grad_norm") or self._setting("trainer.clip_grad_value")
        is_changed = is_clipped or self._scaler.is_enabled()
        is_fused = all(group.get("fused") for group in self._optimization.optimizer.param_groups)
        self._is_gradient_private = is_fused and not (is_changed or self._hooks or self._plan.callbacks)
        self._training_step, self._norms = self._task.stepper("training_step"), BatchNorms(self._module)

        while not loop.has_trained and loop.begin_epoch():
            rates = watched_rates([self._optimization.optimizer], [each.scheduler for each in schedules])
            self._recorder = self._make_recorder(rates) if self._hooks else None
            while loop.begin_step():
                self._step()
            self._end_epoch(is_whole=not loop.state.position.is_pass_open)
        loop.end_training()

    def _end_epoch(self, is_whole: bool) -> None:
        if self._loaders.val is not None:
            self.validate()
        self._values.end(self._emit, "train")
        self.loop.iteration.hooks.end_epoch()
        self._values.reset_metrics("train")
        if is_whole:
            self._step_schedules("epoch", self.loop.state.position.epoch + 1, by_metric=True)

    def _step_schedules(self, interval: str, count: int, by_metric: bool) -> None:
        for each in self._optimization.schedules:
            if (each.interval, each.reduce_on_plateau, count % each.frequency) == (interval, by_metric, 0):
                step_schedule(each, self._module, lambda: self._worker.callback_metrics)

    def _step(self) -> None:
        loop, position, optimizer = self.loop, self.loop.state.position, self._optimization.optimizer
        whole = WholeBatch(loop, self._prepare) if self._hooks and self._hooks.reads_batch else None
        if self._hooks:
            self._hooks.of_step = {"batch": whole and whole.batch}
        loop.begin_passes()
        has_results = bool(self._hooks or self._norms.layers)
        options = Options(whole.for_passes() if whole else None, gathers_results=has_results)
        compute = functools.partial(self._pass, whole is not None)
        loss_scale = loop.iteration.read_scale(self._scaler)
        outcome = self._weighing.run(compute, options, step_samples(loop))
        loop.passes.deliver(may_lend=self._is_gradient_private)
        self._take_results(outcome)

        loop.iteration.record_step(outcome.loss, outcome.samples, float(loss_scale))
        if self._scaler.is_enabled():
            self._scaler.scale(torch.zeros((), device=loop.device))  # this worker may have had no batch
            self._scaler.unscale_(optimizer)
        loop.iteration.after_backward(1.0)
        loop.iteration.clip()
        self._scaler.step(optimizer)
        self._scaler.update()
        self._clear_gradients()

        self._step_schedules("step", position.step + 1, by_metric=False)
        if len(loop.iteration.upcoming or ()) == 1:
            self._step_schedules("epoch", position.epoch + 1, by_metric=False)
        loop.iteration.hooks.end_step()
        self._step_schedules("step", position.step + 1, by_metric=True)

    def _clear_gradients(self) -> None:
        for parameter in self.loop.state.parameters.tensors:
            parameter.grad = None

    def _pass(self, is_prepared: bool, batch: Any) -> tuple[Effects, Statistics]:
        passes, upcoming = self.loop.passes, self.loop.iteration.upcoming
        assert passes.current and upcoming
        samples, item = passes.current.samples, upcoming[0][passes.current.index]
        recording = self._recorder and self._recorder.record(samples, self._weighing.counts)
        with recording or nullcontext(Effects(samples or 1)) as effects:
            with self._autocast():
                batch = batch if is_prepared else self._prepare(batch)
                outputs = self._training_step(batch, self.loop.state.position.step)
            if (loss := loss_in(outputs)) is not None and isinstance(item, LanePart) and item.weight:
                passes.backward(loss, item.weight, lambda each: self._backward(each * item.factor))
            elif loss is not None:
                effects.note_loss(loss, self._weighing.backward(loss, self._backward))
            elif outputs is not None:
                raise TypeError(
                    f"a training step must give a loss of one element, and not this {type(outputs).__name__}"
                )

        is_bare = loss is not None and not isinstance(outputs, dict)
        passes.last_outputs = {"loss": detached(loss)} if is_bare else outputs
        effects.outputs = passes.last_outputs if self._hooks and self._hooks.reads_outputs else None
        return effects, self._norms.after_pass()

    def _backward(self, loss: torch.Tensor) -> None:
        torch.autograd.backward(self._scaler.scale(loss))

    def _take_results(self, outcome: Outcome) -> None:
        if not outcome.results:
            return
        effects, statistics = zip(*outcome.results, strict=True)
        self._norms.merge(statistics, [each.samples for each in effects])
        if self._recorder and self._hooks:
            self._stage, self._samples = "train", outcome.samples
            self._hooks.of_step["outputs"] = detached(self._recorder.replay(effects, self._log))

    # Validation

    def validate(self) -> None:
        loop, step = self.loop, self._task.stepper("validation_step")
        modes = {each: each.training for each in self._module.modules()}
        self._module.eval()

        def run(batch: Any, index: int) -> Any:
            arguments = {"batch": batch, "batch_idx": index, "dataloader_idx": 0}
            if self._hooks:
                self._hooks.call("on_validation_batch_start", **arguments)
            with self._autocast():
                outputs = step(batch, index)
            if self._hooks:
                self._hooks.call("on_validation_batch_end", outputs=outputs, **arguments)
            return outputs

        with torch.no_grad():
            loop.iteration.hooks.begin_validation()
            evaluation = Evaluation(loop, self._make_recorder, "validation_step")
            for compute in evaluation.results(
                self._loaders.val, self._prepare, run, self._plan.limit_val_batches
            ):
                result = compute()
                self._stage, self._samples = "validation", result.samples
                evaluation.finish(result, run, self._log)

            logged: dict[str, Any] = {}
            self._values.end(logged.__setitem__, "validation")
            loop.record_metrics({name: each for name, each in logged.items() if name != "val_loss"})
            evaluation.record(logged.get("val_loss"))
            loop.iteration.hooks.catch_up_with_program()
        self._values.reset_metrics("validation")
        for each, mode in modes.items():
            each.training = mode


class Scale:
    """A GradScaler's state, which may be empty."""

    def __init__(self, scaler: Any) -> None:
        self.state_dict, self._scaler = scaler.state_dict, scaler

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self._scaler.load_state_dict(state)
