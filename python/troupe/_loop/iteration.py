"""A Loop's three loops, over epochs, steps and batches. See position.py for how a newcomer goes through them.

A loop that the program leaves by `break` ends in GeneratorExit, as does one that an exception leaves. So no
operation is made there: the section is closed at the program's next use of the Loop.
"""

import itertools
import sys
from collections.abc import Callable, Generator, Iterator
from typing import Any, SupportsFloat

import torch

from .. import _engine
from ..errors import Error, Refused
from .callbacks.firing import make_hooks
from .keep_history import put_back
from .loss_scale import LossScale
from .parts import Parts
from .passes import Options, Outcome
from .position import Closer, Position
from .seeds import Use
from .unkept import kept_scalers, refuse_unkept

LEFT_INNER_LOOP = (
    "the program left `for batch in step` before its end, so the step has no gradient; "
    "to pass over a batch, use `continue`"
)
MISSED_POSITION = (
    "this worker's program did not arrive where the job is, since it left a loop that the others had not; "
    "decide when to stop from loop.global_step or from what is in keep=, and count epochs with loop.epochs"
)


class Iteration:
    def __init__(self, parts: Parts) -> None:
        self._parts, self._state, self._group = parts, parts.state, parts.group
        self._position, self._record = parts.state.position, parts.state.record
        self._setting = parts.launch.setting
        self._max_steps: int = self._setting("trainer.max_steps", 0)
        self._target: Position | None = None  # the job's position, until this worker has arrived there
        self._origin = ""
        self._is_retracing = False  # through sections that the job has ended
        self._is_past_last_loop = False  # that of the target's section, which the others closed later on
        self.has_ended = False

        self._section: object | None = None  # stands for the one that is open
        self._has_epochs = self._has_left_section = False
        self._passes_begun = 0  # in this epoch
        self._pass: object | None = None
        self.upcoming: list[list[Any]] | None = None  # the items of the step under way, and of later ones
        self._is_in_inner_loop = False  # which stays true if the program leaves that early
        self._scalers: list[Any] = []
        self.start = 0, 0  # the epoch and its step, for a framework that has loaded a checkpoint of its own
        self.hooks = self._state.hooks = make_hooks(parts, self)

    def begin(self) -> None:
        """Once the engine has joined."""
        assert self._state.received
        self._origin = self._state.received.origin
        self._target = self._state.enter()
        self._record.enter("gap 0", is_afresh=self._origin == "earlier job")  # it may be another program
        if self._target.place == "start":
            self._arrive()
            self._rest(is_stored=False)
        elif self._origin != "earlier job":
            self._retrace()

    # Catching up

    @property
    def is_catching_up(self) -> bool:
        return self._target is not None

    @property
    def target(self) -> Position | None:
        return self._target

    @property
    def is_between_skipped_sections(self) -> bool:
        is_in_gap = self._position.section > 0 and not self._section
        return self.is_catching_up and (is_in_gap or self._is_past_last_loop)

    @property
    def is_behind_others(self) -> bool:
        """Otherwise all workers are at this place in the program, and can make an operation."""
        return self.is_catching_up and self._origin == "survivor"

    @property
    def is_skipping_section(self) -> bool:
        return self._target is not None and self._position.section < self._target.section

    @property
    def global_step(self) -> int:
        """On a worker that catches up, what the others saw at this place."""
        target, step = self._target, self._group.step
        if not target or self._is_past_last_loop:
            return step
        if not self._section:
            return target.gap_steps[self._position.section] if self._is_retracing else step
        if self.upcoming is not None:
            return step - bool(target.losses and not self._position.losses)
        return [*target.pass_steps[self._passes_begun :], step][0]

    def _retrace(self) -> None:
        if self._target and self._target.is_past_a_section():
            self._is_retracing = True
            self._state.rewind_keep()

    def _arrive(self) -> None:
        assert self._target
        self._state.arrive()
        self._position.gap_steps, self._position.pass_steps = self._target.gap_steps, self._target.pass_steps
        self._position.accumulated, self.start = self._target.accumulated, (0, 0)
        self._target, self._is_past_last_loop = None, False

    def _arrive_early(self) -> None:
        """A program that resumes may stop sooner than the earlier one did."""
        if self._origin != "earlier job" and not self._is_past_last_loop:
            raise Refused(MISSED_POSITION)
        self._jump_to_target()

    def _jump_to_target(self) -> None:
        vars(self._position).update(vars(self._target))
        self._arrive()

    def share(
        self, name: str, live: Callable[[], list[bytearray]], alone: Callable[[], list[bytearray]]
    ) -> list[bytearray]:
        """An operation outside the inner loop. `alone` is for a newcomer that makes one of its own."""
        self.hooks.require_all_workers(name)
        self.require_outside_inner_loop(name)
        if self._target:
            if (parts := self._record.replay(name)) is not None:
                return parts
            if self.is_behind_others:
                return alone()

        parts = live()
        self._record.add(name, parts)
        return parts

    # Sections

    def _rest(self, is_stored: bool) -> None:
        self.hooks.catch_up_with_program()
        self._state.placement.before_boundary()
        self._group.rest(is_stored)
        self._state.end_engine_call()

    def _begin_section(self, has_epochs: bool) -> object:
        self.require_outside_inner_loop("a training loop", "the next section")
        if self._section:
            self._end_section("the next section")
        refuse_unkept(self._state.keep, self._state.optimizers.all)
        self._state.scan_modules()
        self._scalers = kept_scalers(self._state.keep)
        for scaler in self._scalers:  # it has no scale before its first loss, and a worker may get no batch
            scaler.scale(torch.zeros((), device=self._group.device))
            if self._setting("trainer.clip_grad_norm") or self._setting("trainer.clip_grad_value"):
                raise Refused("a GradScaler's gradients are clipped by the program, after scaler.unscale_")

        self._retrace()
        _engine.catch_sigterm(True)
        self._section, self._has_epochs = object(), has_epochs
        return self._section

    def _is_section_behind(self) -> bool:
        """Whether the job has ended it. An earlier job's last one goes on, to the new limits."""
        target, section = self._target, self._position.section
        if not target:
            return False
        if section < target.section or target.place != "end":
            return section < target.section
        may_go_on = self._origin == "earlier job" and target.closed_by != "the next section"
        self._is_past_last_loop = target.closed_by != "its end" and not may_go_on
        if not self._is_past_last_loop:
            self._jump_to_target()
        return not (may_go_on and self._has_epochs)

    def _leave_section(self, is_at_its_end: bool) -> None:
        """The program has come out of the section's loop."""
        history, section, target = self._state.keep_history, self._position.section, self._target
        if target:
            put_back(history.after_section(section), self._state.keep.root)
        else:
            history.note_section(section, self._state.keep.root)

        if target and self._is_past_last_loop:
            must_run_end = target.closed_by == "the exit" and not self.is_behind_others
            self._has_left_section = target.closed_by == "a call" or must_run_end
        elif is_at_its_end:
            self._end_section("its end")
        else:
            self._has_left_section = True

    def _end_section(self, closed_by: Closer) -> None:
        position = self._position
        self._leave_pass()
        self._section = None
        self._has_left_section = False
        self._parts.passes.stop_loading()
        if self._target and position.section == self._target.section:
            self._arrive_early()
        if not self._target:
            position.closed_by = closed_by
            self.hooks.end_epoch()
            self._store_section()
            position.gap_steps.append(self._group.step)

        position.section += 1
        self._record.enter(f"gap {position.section}", is_afresh=not self._target)
        self._state.seeds.reseed(Use.AFTER_TRAINING, position.section)
        self.hooks.end_fit()

    def _store_section(self) -> None:
        self._position.place = "end"
        self._record.forget("epoch", "step")
        self._rest(is_stored=True)
        self._parts.replicas.check("the end of its training loop")
        self._parts.metrics.publish()
        _engine.catch_sigterm(False)
        self._group.has_stayed_main = self._group.rank == 0

    def close_left_section(self) -> None:
        is_sound = not self._is_in_inner_loop and not self.has_ended and sys.exception() is None
        if self._has_left_section and is_sound:
            self._end_section("a call")

    def require_outside_inner_loop(self, what: str, closed_by: Closer = "a call") -> None:
        if self.has_ended:
            raise Error("this Loop has ended")
        if self._parts.passes.current:
            raise Refused(f"{what} is for all workers together, so it belongs outside `for batch in step`")
        if self._is_in_inner_loop:
            raise Refused(LEFT_INNER_LOOP)
        if self._has_left_section:
            self._end_section(closed_by)

    def finish(self) -> None:
        """At the program's end."""
        self.require_outside_inner_loop("the program's end", "the exit")
        if self._section:
            has_stayed_main = self._group.has_stayed_main
            self._end_section("the exit")
            self._group.has_stayed_main &= has_stayed_main
        if self._target and (self._position.section > 0 or self._origin != "earlier job"):
            raise Refused(MISSED_POSITION)
        self._parts.metrics.publish("the program's end")
        self.hooks.tear_down()

    # Epochs

    def epoch_range(self, count: int | None) -> range:
        """Those that are left, if the next section is theirs."""
        end = min(sys.maxsize if count is None else count, self._setting("trainer.max_epochs") or sys.maxsize)
        target = self._target
        is_begun = target and target.section == self._position.section
        return range(target.epoch if target and is_begun else self.start[0], end)

    def epochs(self, count: int | None) -> Generator[int, None, None]:
        section, position = self._begin_section(has_epochs=True), self._position
        epochs = self.epoch_range(count)
        position.epoch, position.is_pass_open, position.is_epoch_open = epochs.start, False, False
        self.hooks.begin_fit(epochs)
        if self._is_section_behind():
            epochs = range(0)
        for epoch in epochs[position.is_epoch_open :]:
            if self.must_stop() and not self._target:
                break
            position.epoch, position.is_epoch_open, self._passes_begun = epoch, True, 0
            self._record.enter("epoch", is_afresh=not self._target)
            if self._target:
                put_back(self._state.keep_history.at_epoch, self._state.keep.root)
            else:
                self._state.keep_history.note_epoch(self._state.keep.root)
            self._state.seeds.reseed(Use.EPOCH, position.section, epoch)
            self._group.has_stayed_main = self._group.rank == 0
            self.hooks.begin_epoch()
            try:
                yield epoch
            except GeneratorExit:
                if self._section is section:
                    self._leave_section(is_at_its_end=False)
                raise

            self.require_outside_inner_loop("the next epoch")
            if self._section is not section:
                raise Refused("loop.epochs went on after another training loop had begun inside it")
            self._leave_pass()
            if self._target:
                self._arrive_early()
            if self.must_stop() and position.is_pass_open:
                break
            self.hooks.end_epoch()
            self._parts.metrics.publish()
            position.epoch, position.is_pass_open, position.is_epoch_open = epoch + 1, False, False
            if not self._setting("checkpoint.every_steps"):
                _engine.request_checkpoint()
        self._leave_section(is_at_its_end=True)

    # Steps

    def must_stop(self) -> bool:
        return 0 < self._max_steps <= self._group.step or self.hooks.is_stopping

    def _begin_pass(self) -> bool:
        """False for one that the job has ended."""
        position, reader, target = self._position, self._state.reader, self._target
        position.passes, position.step, position.losses = self._passes_begun, 0, []
        self._passes_begun += 1
        self._state.scan_modules()
        if not target:
            position.pass_steps[position.passes :] = [self._group.step]
            position.step, self.start = self.start[1], (0, 0)
            reader.begin_pass(position.epoch)
        elif position.of_pass() == target.of_pass() and not self._is_past_last_loop:
            position.step = target.step
            if target.place == "before step":
                self._arrive()
            reader.resume_pass(position.epoch)
        else:
            return False
        position.is_pass_open = True
        return True

    def steps(self, limit: int | None) -> Generator[int, None, None]:
        """Yields each one's index in its pass."""
        self.require_outside_inner_loop("loop.steps", "the next section")
        self._leave_pass()
        is_own_section = not (self._section and self._has_epochs)
        if is_own_section:
            self._begin_section(has_epochs=False)
            self._position.epoch, self._passes_begun = self._position.section, 0
            self.hooks.begin_fit(None)

        this_pass = self._pass = object()
        try:
            if not (is_own_section and self._is_section_behind()) and self._begin_pass():
                yield from self._steps_of_pass(this_pass, limit)
        except GeneratorExit:
            if is_own_section and self._pass is this_pass:
                self._leave_section(is_at_its_end=False)
            raise
        if is_own_section:
            self._leave_section(is_at_its_end=True)

    def _steps_of_pass(self, this_pass: object, limit: int | None) -> Iterator[int]:
        position, state = self._position, self._state
        for index in itertools.count(position.step):
            is_under_way = bool(self._target and self._target.losses)
            if not is_under_way and ((limit is not None and index >= limit) or self.must_stop()):
                break
            if not (upcoming := state.reader.upcoming(index)):
                position.is_pass_open = False
                break

            self.upcoming = upcoming
            self._record.enter("step", is_afresh=not self._target)
            state.seeds.reseed(Use.STEP, state.reader.passes, index)
            try:
                yield index
            except GeneratorExit:
                if self._pass is this_pass:
                    self._is_in_inner_loop &= self._group.most > 1  # alone, it may go on, as after Ctrl-C
                    self._end_step(is_taken=bool(position.losses))
                    self._end_pass()
                raise

            self.require_outside_inner_loop("the next step")
            if self._pass is not this_pass:
                raise Refused("loop.steps went on after another training loop had begun inside it")
            if self._target:
                raise Refused(MISSED_POSITION)
            self._end_step(is_taken=True)
            self.hooks.catch_up_with_program()

        if self._target:
            self._arrive_early()
        if position.is_pass_open and self.must_stop():
            position.place = "before step"  # a job that resumes has not yet run the code that ends an epoch
            self._rest(is_stored=True)
        self._end_pass()

    def _leave_pass(self) -> None:
        """A program that has left it may still hold its iterator, as a progress bar does."""
        if self.upcoming is not None:
            self._end_step(is_taken=bool(self._position.losses))
            self._end_pass()
        self._pass = None

    def _end_step(self, is_taken: bool) -> None:
        self.upcoming = None
        self._position.step += is_taken
        self._position.losses = []

    def _end_pass(self) -> None:
        self._record.enter("epoch")
        if self.has_ended:  # the garbage collector has closed a loop that an exception left
            return
        if _engine.is_attached():
            _engine.enter_phase("between")
        self._state.seeds.reseed(Use.AFTER_STEPS, self._state.reader.passes)

    def step_under_way(self) -> int:
        """The number of the step to which a logged value belongs."""
        return self._group.step + (self.upcoming is not None and not self._position.losses)

    # Batches

    def batches(self, upcoming: list[list[Any]], report: Callable[[float], None]) -> Iterator[Any]:
        """One inner loop. A step may have several, as for a generator and a discriminator."""
        position, target = self._position, self._target
        self.begin_passes(upcoming)
        if target and len(position.losses) < len(target.losses):
            position.losses.append(target.losses[len(position.losses)])
            self._state.gradients.deliver_zeros()
        else:
            loss_scale = self.read_scale(self._scalers[0] if self._scalers else None)
            outcome = yield from self.run_passes(Options())
            self._parts.passes.deliver()
            scale = float(loss_scale)
            if len(position.losses) == 1:
                self.record_step(outcome.loss / scale, outcome.samples, scale)
            self.after_backward(scale)
            self.clip()
        report(position.losses[-1])
        self.seed_update()

    # The parts of that, which a framework puts together in its own order

    def begin_passes(self, upcoming: list[list[Any]] | None) -> None:
        self.require_outside_inner_loop("another inner loop")
        if upcoming is not self.upcoming:
            raise Refused("this step is over, so its batches are gone")
        self._state.optimizers.require_no_step_under_way()
        self.hooks.before_passes()

    def read_scale(self, scaler: Any) -> LossScale:
        """Just before `run_passes`. A newcomer must have the job's scale by then."""
        if self._target:
            self._arrive()
        return LossScale(scaler, self._group.device)

    def run_passes(self, options: Options) -> Generator[Any, None, Outcome]:
        assert self.upcoming
        if self._target:
            self._arrive()
        self._position.place, self._is_in_inner_loop = "in step", True
        yield from self._parts.passes.run(self.upcoming, options)
        self._is_in_inner_loop = False

        outcome = self._parts.passes.outcome
        assert outcome
        self._position.losses.append(outcome.loss)
        self._group.has_stayed_main = self._group.rank == 0
        self.hooks.after_passes(outcome.has_requests)
        return outcome

    def record_step(self, loss: float, samples: int, scale: float) -> None:
        assert self._parts.passes.outcome
        rate, workers = self._state.optimizers.rate(), self._parts.passes.outcome.world_size
        self._group.step += 1
        _engine.record_step(self._position.epoch, loss, rate, samples, workers, scale)

    def after_backward(self, scale: float) -> None:
        """`scale` is what the latest loss, and the gradient, have been multiplied by."""
        assert self._parts.passes.outcome
        if self._parts.passes.outcome.has_metrics:
            self._parts.metrics.publish()
        self.hooks.after_backward(scale)

    def clip(self, scale: SupportsFloat = 1.0) -> None:
        """As the job's keys say. `scale` may be on a GPU, so it is read only if they say so."""
        if limit := self._setting("trainer.clip_grad_norm"):
            self._state.gradients.clip_norm(self._state.parameters.tensors, limit * float(scale), 2.0)
        if limit := self._setting("trainer.clip_grad_value"):
            self._state.gradients.clip_value(limit * float(scale))

    def seed_update(self) -> None:
        position = self._position
        self._state.seeds.reseed(Use.UPDATE, self._state.reader.passes, position.step, len(position.losses))
