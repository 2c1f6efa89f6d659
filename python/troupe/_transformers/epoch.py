"""An epoch of transformers' Trainer, with a Loop's steps."""

import math
from collections.abc import Callable
from typing import Any

import torch

from .._framework.effects import Recorder
from .._framework.loop import FrameworkLoop
from .passes import Done, Passes

BY_METRIC = ("ReduceLROnPlateau", "GreedyLR")  # schedulers that step after an evaluation


class Epochs:
    def __init__(
        self, trainer: Any, loop: FrameworkLoop, recorder: Recorder, follow_rank: Callable[[], None]
    ) -> None:
        self._trainer, self._loop, self._recorder, self._follow_rank = trainer, loop, recorder, follow_rank
        self._accumulation = trainer.args.gradient_accumulation_steps
        self._passes = Passes(trainer, loop, recorder, loop.batches_per_step // self._accumulation)
        self._grad_norm = self._rate = None
        loop.state.reader.look_ahead()

    def _call(self, hook: str) -> None:
        trainer = self._trainer
        call = getattr(trainer.callback_handler, hook)
        trainer.control = call(trainer.args, trainer.state, trainer.control)

    def run(self, model: torch.nn.Module, batches: int, report: Callable[..., None]) -> None:
        """`batches` are the epoch's large ones. `report` logs, evaluates and saves, as far as that is due."""
        trainer, loop, position = self._trainer, self._loop, self._loop.state.position
        if trainer.state.global_step >= trainer.state.max_steps or not loop.begin_epoch():
            trainer.control.should_training_stop = True
            return

        is_whole = True
        while loop.begin_step():
            self._call("on_step_begin")
            parts = self._step(model)
            trainer.state.global_step += 1
            trainer.state.epoch = position.epoch + (position.step * self._accumulation + parts) / batches
            self._call("on_step_end")
            self._report(report)
            if trainer.control.should_epoch_stop or trainer.control.should_training_stop:
                is_whole = not trainer.control.should_training_stop or len(loop.iteration.upcoming or ()) == 1
                break
        else:
            is_whole = not position.is_pass_open
            trainer.control.should_training_stop |= loop.iteration.must_stop() or position.step == 0

        loop.end_steps(is_whole)
        self._call("on_epoch_end")
        self._report(report)
        loop.iteration.hooks.end_epoch()

    def _report(self, report: Callable[..., None]) -> None:
        if self._trainer.control.should_log:
            self._loop.find_main()
        report(self._grad_norm, self._rate)

    def _step(self, model: torch.nn.Module) -> int:
        trainer, loop = self._trainer, self._loop
        model.train()
        trainer.optimizer.train()
        if trainer.accelerator.scaler:  # it has no scale before its first loss, and a worker may get no batch
            trainer.accelerator.scaler.scale(torch.zeros((), device=loop.device))
        parts = self._passes.run(model)
        self._follow_rank()
        returned = []
        for index, each in enumerate(parts):
            returned.append(self._replay(each))
            if index + 1 < len(parts):
                self._call("on_substep_end")

        assert loop.passes.outcome
        if all(each.returns_loss for part in parts for each in part):  # which is then weighed term by term
            loss = loop.passes.outcome.loss / self._passes.scale
        else:
            loss = float(sum(returned))
        is_filtered = trainer.args.logging_nan_inf_filter and not math.isfinite(loss)
        unlogged = trainer.state.global_step - trainer._globalstep_last_logged
        trainer._tr_loss += trainer._tr_loss / (1 + unlogged) if is_filtered else loss
        self._update(model, loss, loop.passes.outcome.samples)
        return len(parts)

    def _replay(self, passes: list[Done]) -> Any:
        """Returns what `training_step` would have for all their batches."""
        trainer, logs = self._trainer, dict[str, Any]()
        returned = self._recorder.replay([each.effects for each in passes], logs.__setitem__)
        trainer.current_flos += sum(each.flos for each in passes)
        trainer.state.num_input_tokens_seen += sum(each.input_tokens for each in passes)
        if logs:
            trainer.log(logs)
        return returned

    def _clip(self, model: torch.nn.Module) -> Any:
        trainer, limit = self._trainer, self._trainer.args.max_grad_norm
        if self._loop.state.gradients.are_partitioned:
            return self._loop.clip_grad_norm_(limit if limit > 0 else math.inf)
        return trainer._get_grad_norm(model, grad_norm=trainer._clip_grad_norm(model) if limit > 0 else None)

    def _update(self, model: torch.nn.Module, loss: float, samples: int) -> None:
        trainer, iteration = self._trainer, self._loop.iteration
        trainer.accelerator.gradient_state._set_sync_gradients(True)
        iteration.record_step(loss, samples, self._passes.scale)
        iteration.after_backward(self._passes.scale)
        iteration.clip(self._passes.scale)
        self._grad_norm = self._clip(model)

        self._call("on_pre_optimizer_step")
        trainer.optimizer.step()
        self._call("on_optimizer_step")
        self._rate = trainer._get_learning_rate()
        is_by_metric = any(each.__name__ in BY_METRIC for each in type(trainer.lr_scheduler).__mro__)
        if not (trainer.accelerator.optimizer_step_was_skipped or is_by_metric):
            trainer.lr_scheduler.step()
        model.zero_grad()
        iteration.hooks.end_step()
