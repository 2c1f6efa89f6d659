"""Fires the hooks of a Loop's callbacks, in the order of <troupe/callback.h>.

Every hook is outside the attempts, like the program's own code after the inner loop, and so fires once. A
worker that catches up fires the start hooks where its program passes them. Its state is put in place when it
arrives, which undoes what they did.
"""

import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from ... import _engine
from ...callback import hook_table
from ...errors import JobFailed, Refused
from ..hooks import Hooks
from ..seeds import Use
from ..state_files import StateFiles
from .exchange import Exchange
from .host import Host
from .job_host import Call
from .kinds import Callback, open_callbacks
from .progress import Metric, Progress
from .worker import STEP_HOOKS, Worker

if TYPE_CHECKING:
    from ..iteration import Iteration
    from ..parts import Parts

Key = tuple[str, int]  # a callback's name, and how many before it have that name


def make_hooks(parts: "Parts", iteration: "Iteration") -> Hooks:
    has_callbacks = parts.given.callbacks or parts.launch.setting("callbacks") or parts.given.worker_class
    return Firing(parts, iteration) if has_callbacks else Hooks()


class Firing(Hooks):
    def __init__(self, parts: "Parts", iteration: "Iteration") -> None:
        self._parts, self._state, self._iteration = parts, parts.state, iteration
        self._host = Host(parts, iteration)
        self._worker: Worker = (parts.given.worker_class or Worker)(self._host)

        # A job that resumes may add or drop callbacks, so their states are matched by key.
        callbacks = open_callbacks(self._host, self._worker)
        self._keys: dict[Callback, Key] = {}
        counts: Counter[str] = Counter()
        for each in callbacks:
            self._keys[each] = each.name, counts[each.name]
            counts[each.name] += 1
        self._having = {hook: [each for each in callbacks if hook in each.hooks] for hook in hook_table()}
        self._votes_each_step = any(self._having[hook] for hook in (*STEP_HOOKS, "on_log"))
        self._exchange = Exchange(self._host, follows_membership=bool(self._having["on_membership_change"]))
        parts.metrics.listener = self._note_metric

        self._received: dict[Key, Any] = {}  # until the worker has arrived
        self._restored: set[Callback] = set()  # which have had no start hook since they got that state
        self._is_set_up = self._is_fit_open = self._is_epoch_open = False
        self._step: object | None = None  # stands for the one that is taken, until on_train_batch_end
        self._batch_index, self._loss = 0, 0.0

    @property
    def _progress(self) -> Progress:
        return self._host.progress

    @property
    def is_stopping(self) -> bool:
        """A worker that catches up finds it true from the same section on as the others did."""
        if not self._iteration.is_catching_up:
            return self._progress.is_stopping
        return self._state.position.section >= self._progress.first_stopped_section

    def _note_stop(self) -> None:
        """Between sections."""
        if self.is_stopping:
            progress = self._progress
            progress.first_stopped_section = min(progress.first_stopped_section, self._state.position.section)

    def _refuse(self, hooks: tuple[str, ...], why: str) -> None:
        for hook in hooks:
            for callback in self._having[hook]:
                raise Refused(f"callback {callback.name}: hook {hook} would never fire, since {why}")

    # Calls

    def _call(
        self, callback: Callback, hook: str, at: tuple[int, int] | None = None, **arguments: Any
    ) -> Any:
        """`at` is the epoch and the step, for a hook that is about earlier ones."""
        host, outer = self._host, self._host.call
        at = at or (self._progress.epoch, self._progress.step + (hook == "on_train_batch_start"))
        is_replayed = self._iteration.is_catching_up and self._keys[callback] in self._received
        host.call = Call(f"callback {callback.name}", hook, *at, is_replayed, callback.tensor_states)
        group, was_hidden = self._parts.group, self._parts.group.is_hidden
        group.is_hidden &= callback.is_replicated
        try:
            return callback.fire(hook, **arguments)
        finally:
            host.call, group.is_hidden = outer, was_hidden

    def _call_all(self, hook: str, **arguments: Any) -> None:
        for callback in self._having[hook]:
            self._restored.discard(callback)
            self._call(callback, hook, **arguments)

    def _fire(self, hook: str, **arguments: Any) -> None:
        """Outside a step's own hooks, the workers exchange after each callback, so the next sees its logs."""
        if self._iteration.is_catching_up:
            self._call_all(hook, **arguments)
            return
        for callback in self._having[hook]:
            self._call(callback, hook, **arguments)
            self._exchange.run(hook)
        self._report()

    def _report(self) -> None:
        """Fires the hooks that follow any other. A step's metrics wait for its end."""
        if self._is_set_up and self._exchange.has_regrouped:
            self._exchange.note_membership()
            self._fire("on_membership_change")
        if self._is_set_up and not self._step:
            for epoch, step, row in self._progress.take_rows(self._parts.launch.setting("trainer.log_every")):
                for callback in self._having["on_log"]:
                    self._call(callback, "on_log", (epoch, step), metrics=row)

    def _note_metric(self, step: int, name: str, value: float, is_frequent: bool = False) -> None:
        progress, earlier = self._progress, self._progress.metrics.get(name)
        if self._step and step == self._parts.group.step and earlier:
            is_frequent |= earlier.is_frequent if earlier.step == step else earlier.step == step - 1
        progress.metrics[name] = metric = Metric(value, step, is_frequent)
        if self._having["on_log"]:
            progress.unreported.setdefault((progress.epoch, step), {})[name] = metric

    # A worker's beginning and end

    def set_up(self) -> None:
        if not all(hasattr(each, "_optimizer_step_pre_hooks") for each in self._state.optimizers.all):
            hooks = "on_before_optimizer_step", "on_after_optimizer_step"
            self._refuse(hooks, "the optimizer is a wrapper that takes no hooks")
        self._is_set_up, self._progress.step = True, self._parts.group.step
        self._fire("setup", stage=self._parts.given.stage)
        if not self._state.received:
            self._exchange.run("setup")
            self._report()
            self._note_stop()
        elif self._state.received.origin != "survivor":  # the job resumes
            self._restore()
            self._exchange.note_membership()
            for callback in self._having["on_membership_change"]:
                self._call(callback, "on_membership_change")

    def tear_down(self) -> None:
        if not self._iteration.is_catching_up:
            self._report()
        self._is_set_up = False
        self._fire("teardown", stage=self._parts.given.stage)

    def close(self, problem: BaseException | None) -> None:
        self._iteration.has_ended = True
        if self._is_set_up:
            self._is_set_up = False
            if problem is None or isinstance(problem, SystemExit):
                problem = JobFailed(why) if (why := _engine.failure()) else None
            for hook in ("on_exception", "teardown") if problem else ("teardown",):
                for callback in self._having[hook]:
                    try:
                        self._call(callback, hook, exception=problem, stage=self._parts.given.stage)
                    except (Exception, SystemExit) as late:  # it must not hide the first
                        traceback.print_exception(late)
        _engine.close_plugins()

    def require_all_workers(self, operation: str) -> None:
        self._host.require_all_workers(operation)

    # What reaches newcomers and checkpoints

    def save(self, files: StateFiles) -> Any:
        if not self._is_set_up:
            return None
        states = dict.fromkeys(self._keys.values())
        for callback in self._having["on_save_checkpoint"]:
            states[self._keys[callback]] = self._call(callback, "on_save_checkpoint", files=files)
        return self._progress, states

    def load(self, saved: Any, is_last_time: bool) -> None:
        if not saved:
            return
        progress, self._received = saved
        if self._state.received and self._state.received.origin == "earlier job":
            progress.is_stopping = progress.requests.stop = False
            progress.first_stopped_section = sys.maxsize
        progress.requests = self._progress.requests or progress.requests  # of callbacks that it lacked
        self._host.progress = progress
        if is_last_time:
            self._restore()
            self._received, self._restored = {}, set()

    def _restore(self) -> None:
        files = self._state.received.files if self._state.received else StateFiles()  # format 1 has none
        for callback in self._having["on_load_checkpoint"]:
            if callback not in self._restored and self._keys[callback] in self._received:
                state = self._received[self._keys[callback]]
                self._call(callback, "on_load_checkpoint", state=state, files=files)
                self._restored.add(callback)

    # Sections and epochs

    def begin_fit(self, epochs: range | None) -> None:
        if epochs is None:
            why = "this loop.steps is in no loop.epochs; for one pass, use `for epoch in loop.epochs(1)`"
            self._refuse(("on_train_epoch_start", "on_train_epoch_end"), why)
        self._worker._epochs = None if epochs is None or epochs.stop == sys.maxsize else epochs.stop
        if self._iteration.is_skipping_section:
            return

        self._progress.epoch, self._is_fit_open = self._state.position.epoch, True
        self._state.seeds.reseed(Use.HOOKS, self._state.position.section)
        self._fire("on_fit_start")
        self._fire("on_train_start")

    def begin_epoch(self) -> None:
        self._progress.epoch = self._state.position.epoch
        self._progress.losses = self._progress.losses if self._iteration.start[1] else []
        self._is_epoch_open = True
        self._fire("on_train_epoch_start")

    def end_epoch(self) -> None:
        if not self._is_fit_open:
            return
        self.catch_up_with_program()
        self._end_update()
        self._end_joins()
        if self._is_epoch_open:
            self._is_epoch_open = False
            self._exchange.run("the epoch's own code")
            self._fire("on_train_epoch_end", losses=self._progress.losses)

    def _end_joins(self) -> None:
        if self._progress.owes_join_post:
            self._progress.owes_join_post = False
            self._fire("join_post", is_last_joiner=self._host.samples() > 0)

    def end_fit(self) -> None:
        if self._is_fit_open:
            self._is_fit_open = False
            self._fire("on_train_end")
            self._fire("on_fit_end")
            self._note_stop()

    # A validation lasts from a `loop.map` to the next hook, so that its end hooks see what the program logs.

    def _may_validate(self) -> bool:
        is_open = self._is_fit_open or self._parts.given.stage == "validate"
        return is_open and not self._iteration.is_catching_up and not self._host.call

    def begin_validation(self) -> None:
        if not self._may_validate():
            return
        if self._worker.validating:
            self._host.validation_weights.show()
            return
        self._end_left_step()
        self._end_update()
        if not self._step:
            self._end_joins()
        self._worker.validating = True
        self._fire("on_validation_start")
        self._fire("on_validation_epoch_start")

    def score(self, function: Callable[[Any], Any], batch: Any, index: int) -> Any:
        if not self._may_validate():
            return function(batch)
        arguments = {"batch": batch, "batch_idx": index, "dataloader_idx": 0}
        self._call_all("on_validation_batch_start", **arguments)
        outputs = function(batch)
        self._call_all("on_validation_batch_end", outputs=outputs, **arguments)
        return outputs

    def end_scoring(self) -> None:
        if self._may_validate() and self._worker.validating:
            self._host.validation_weights.hide(is_main=self._worker.is_global_zero)

    def _end_validation(self) -> None:
        if not self._worker.validating:
            return
        self._host.validation_weights.show()
        if self._having["on_validation_epoch_end"] or self._having["on_validation_end"]:
            self._exchange.run("loop.map")
            self._fire("on_validation_epoch_end")
            self._fire("on_validation_end")
        self._host.validation_weights.finish()
        self._worker.validating = False

    def catch_up_with_program(self) -> None:
        self._end_validation()
        self._end_left_step()

    # Steps

    @contextmanager
    def _in_step(self, number: int) -> Iterator[None]:
        """Loading and the passes leave each worker's generators in a state of their own."""
        position = self._state.position
        self._state.seeds.reseed(
            Use.HOOKS, self._state.reader.passes, position.step, len(position.losses), number
        )
        _engine.enter_phase("callbacks")
        yield
        _engine.enter_phase("update")

    def before_passes(self) -> None:
        self.catch_up_with_program()
        callbacks, upcoming = self._having["on_train_batch_start"], self._iteration.upcoming
        if self._state.position.losses or not upcoming:
            return

        self._batch_index = self._state.position.step
        if callbacks:
            first = (
                self._parts.passes.peek(upcoming, 1)
                if any(each.takes_first_batch for each in callbacks)
                else []
            )
            with self._in_step(0):
                batch = first[0].batch if first else None
                self._call_all("on_train_batch_start", batch=batch, batch_idx=self._batch_index)

    def has_requests(self) -> bool:
        return self._exchange.has_news()

    def after_passes(self, has_requests: bool) -> None:
        self._step = self._iteration.upcoming
        if has_requests:
            self._exchange.share_news()

    def after_backward(self, scale: float) -> None:
        progress, losses = self._progress, self._state.position.losses
        progress.step, self._host.gradient_scale = self._parts.group.step, scale
        if len(losses) == 1:
            progress.losses += [losses[0] / scale] * self._is_epoch_open
            progress.owes_join_post = True
            self._note_metric(progress.step, "loss", losses[0] / scale, is_frequent=True)
            self._note_metric(progress.step, "lr", self._state.optimizers.rate(), is_frequent=True)
        self._loss = losses[-1] / scale

        if self._exchange.has_regrouped or self._having["join_step"] or self._having["on_after_backward"]:
            with self._in_step(1):
                self._report()
                if len(losses) == 1:
                    self._call_all("join_step" if self._host.samples() else "join_main")
                self._call_all("on_after_backward")

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        if self._host.call:  # a hook's own step
            return
        self._end_validation()
        scale = getattr(optimizer, "grad_scale", None)  # a GradScaler leaves a fused one to divide by it
        self._host.gradient_scale = 1.0 if scale is None else scale
        self._call_all("on_before_optimizer_step", optimizer=optimizer)
        self._state.tensor_states.start()
        self._progress.swapped = ()
        if self._having["on_after_optimizer_step"] and not getattr(optimizer, "found_inf", False):
            self._progress.owes_after_optimizer_step = True

    def _end_update(self) -> None:
        """Once for a step, however many optimizers it has, and before anything reads the tensor states."""
        if self._progress.owes_after_optimizer_step and not self._iteration.is_catching_up:
            self._progress.owes_after_optimizer_step = False
            self._call_all("on_after_optimizer_step")

    def _end_left_step(self) -> None:
        if self._step is not self._iteration.upcoming:
            self.end_step()

    def end_step(self) -> None:
        self._end_update()
        if self._step is None:
            return
        if self._having["on_train_batch_end"]:
            outputs, batch = self._parts.passes.last_outputs, self._parts.passes.last_batch
            outputs = {"loss": torch.tensor(self._loss)} if outputs is None else outputs
            _engine.enter_phase("callbacks")
            self._call_all("on_train_batch_end", outputs=outputs, batch=batch, batch_idx=self._batch_index)
            _engine.enter_phase("update")
        if self._votes_each_step:
            self._exchange.run("on_train_batch_end")
        self._step = None
        self._report()
