"""Lightning's training step and its backward pass, over the workers."""

from typing import TYPE_CHECKING, Any

import torch

from .._framework.combining import Mismatch, concatenate, detached, loss_in
from .._framework.effects import Effects, Recorder, Watched, watched_rates
from .._framework.loop import FrameworkLoop
from .._framework.weighing import Weighing
from .._framework.whole_batch import WholeBatch, step_samples
from .._loop.loss_scale import LossScale
from .._loop.passes import Options
from .._loop.seeds import Use, generators_kept
from .._loop.source import Counted
from ..errors import GroupChanged, Refused
from ..notices import say_once
from .hooks import BatchHooks, overridden
from .internals import Internals

if TYPE_CHECKING:
    from .job import Job


def watched_in_steps(internals: Internals) -> list[Watched]:
    trainer, own_fields = internals.trainer, internals.module_fields
    watched: list[Watched] = [
        (internals.module, lambda name: name not in own_fields),
        (trainer, "should_stop".__eq__),
    ]
    return watched + ([] if trainer.datamodule is None else [(trainer.datamodule, lambda _: True)])


class Optimization:
    def __init__(self, job: "Job", internals: Internals, loop: FrameworkLoop, hooks: BatchHooks) -> None:
        self._job, self._internals, self._loop, self._hooks = job, internals, loop, hooks
        self._trainer, self._module = internals.trainer, internals.module
        self._plugin = self._trainer.precision_plugin
        self.recorder = Recorder(self._module, self._watched())
        self._weighing = Weighing(loop)
        self.whole: WholeBatch | None = None  # if hooks read it

    def _watched(self) -> list[Watched]:
        return watched_in_steps(self._internals)

    def _scale_now(self) -> LossScale:
        return self._loop.iteration.read_scale(getattr(self._plugin, "scaler", None))

    def _step(self, effects: Effects, batch: Any, *rest: Any) -> torch.Tensor | None:
        with self._plugin.train_step_context():
            outputs = self._module.training_step(batch, *rest)
        loss = loss_in(outputs)
        effects.outputs = outputs if self._hooks.reads_outputs or loss is None else loss
        return loss


class Automatic(Optimization):
    """The passes are made in `training_step`. Lightning then clears `.grad`, and `backward` fills it."""

    def __init__(self, job: "Job", internals: Internals, loop: FrameworkLoop, hooks: BatchHooks) -> None:
        super().__init__(job, internals, loop, hooks)
        package = internals.package
        self._may_clear_early = not any(
            overridden(owner, base, name)
            for owner, base, name in [
                (self._module, package.LightningModule, "optimizer_zero_grad"),
                (self._module, package.LightningModule, "on_before_zero_grad"),
                *((each, package.Callback, "on_before_zero_grad") for each in self._trainer.callbacks),
            ]
        )

    def _watched(self) -> list[Watched]:
        schedulers = [each.scheduler for each in self._trainer.lr_scheduler_configs]
        return super()._watched() + watched_rates(self._trainer.optimizers, schedulers)

    def training_step(self, _: Any, *rest: Any) -> Any:
        loop, accumulation = self._loop, self._trainer.accumulate_grad_batches
        if self._may_clear_early and (self._internals.batches_begun - 1) % accumulation == 0:
            self._trainer.optimizers[0].zero_grad()  # so that old gradients take no room in a checkpoint

        def run_backward(loss: torch.Tensor) -> None:
            share = loss / accumulation if accumulation > 1 else loss
            self._plugin.backward(share, self._module, self._trainer.optimizers[0])

        def compute(batch: Any) -> tuple[Effects, bool]:
            assert loop.passes.current
            with self.recorder.record(loop.passes.current.samples, self._weighing.counts) as effects:
                loss = self._step(effects, batch if self.whole else self._internals.prepare(batch, 0), *rest)
                if loss is not None:
                    effects.note_loss(loss, self._weighing.backward(loss, run_backward, self._scale.factor))
            return effects, self._job.logs.has_rows

        loop.begin_passes()
        options = Options(self.whole.for_passes() if self.whole else None, gathers_results=True)
        self._scale = self._scale_now()
        passes = [each for each, _ in self._weighing.run(compute, options, step_samples(loop)).results]
        self._job.follow_rank()
        outputs = detached(self.recorder.replay(passes, self._module.log))
        return torch.zeros((), device=loop.device) if outputs is None else outputs

    def backward(self, loss: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        loop, position, scale = self._loop, self._loop.state.position, float(self._scale)
        outcome = loop.passes.outcome
        assert outcome
        loss = self._plugin.pre_backward(loss, self._module)
        loop.passes.deliver()
        if any(has_rows for _, has_rows in outcome.results):  # so most steps need no operation for the logs
            self._job.flush_logs()
        result: torch.Tensor = self._plugin.post_backward(loss, self._module)

        position.accumulated += ((outcome.loss / scale, outcome.samples),)
        if not self._internals.is_accumulating():
            losses, samples = zip(*position.accumulated, strict=True)
            position.accumulated = ()
            loop.iteration.record_step(sum(losses) / len(losses), sum(samples), scale)
            loop.iteration.after_backward(scale)
        return result


class Manual(Optimization):
    """Each worker runs `training_step` once, on all its batches together, and each backward pass is reduced.

    Optimizers step in the middle of that, so it cannot be made again for a worker that is lost.
    """

    def __init__(self, job: "Job", internals: Internals, loop: FrameworkLoop, hooks: BatchHooks) -> None:
        super().__init__(job, internals, loop, hooks)
        loop.state.gradients.may_overlap = False  # which may need a step to be made again
        if loop.group.most > 1 and loop.is_main:
            say_once("with manual optimization, a lost worker sends the job back to its last checkpoint")
        if (target := loop.iteration.target) and target.losses:
            raise GroupChanged("the others were in the middle of a step that cannot be made again")

    def _own_batch(self) -> Counted:
        """A worker with none borrows the first, which then weighs nothing."""
        loop, group = self._loop, self._loop.group
        assert loop.iteration.upcoming
        if group.rank >= len(loop.iteration.upcoming[0]):
            first = loop.passes.requests(loop.iteration.upcoming[:1], of_all_workers=True)[0]
            return Counted(self._internals.prepare(loop.passes.batches.load_unplanned(first).batch, 0), 0)

        try:
            if self.whole:
                parts = self.whole.for_passes()[group.rank :: group.world_size]
                return Counted(concatenate(parts), sum(each.samples or 1 for each in parts))
            share = WholeBatch(loop, lambda batch: self._internals.prepare(batch, 0), is_own_share=True)
            if share.is_whole:
                return Counted(share.batch, sum(each.samples or 1 for each in share.parts))
        except Mismatch:
            pass
        raise Refused(
            "with manual optimization, a worker joins its batches of a step into one, and these differ in "
            "shape; give the job a fixed number of workers"
        )

    def training_step(self, _: Any, *rest: Any) -> Any:
        loop, group, position = self._loop, self._loop.group, self._loop.state.position
        loop.begin_passes()
        self._job.flush_logs()
        loop.run_passes(lambda _: None, Options([Counted(None, 0)]))  # at whose boundary workers come and go
        self._job.follow_rank()

        self._generation, self._own = group.generation, self._own_batch()
        loop.state.seeds.reseed(Use.PASS, loop.state.reader.passes, position.step, 0, group.rank)
        with self.recorder.record(self._own.samples) as effects, loop.showing_group():
            self._step(effects, self._own.batch, *rest)

        passes = loop.all_gather("the sharing of the steps' results", effects if self._own.samples else None)
        loop.passes.require_generation(self._generation)
        position.losses[:] = position.losses[-1:]
        scale = float(self._scale_now())
        loop.iteration.record_step(position.losses[0] / scale, step_samples(loop), scale)
        loop.iteration.after_backward(scale)
        loop.iteration.seed_update()
        return detached(self.recorder.replay([each for each in passes if each], self._module.log))

    def backward(self, loss: torch.Tensor, *arguments: Any, **keywords: Any) -> torch.Tensor:
        loop, samples = self._loop, self._own.samples
        scaled = self._plugin.pre_backward(loss, self._module)

        def run_backward(weighed: torch.Tensor) -> None:
            self._plugin.backward(weighed, self._module, *arguments, **keywords)

        def compute(_: Any) -> None:
            self._weighing.backward(scaled, run_backward, root=loss.grad_fn)

        options = Options([Counted(None, samples)] * loop.group.world_size, generation=self._generation)
        with generators_kept(loop.device):  # or every worker would go on to draw the same noise
            loop.begin_passes()
            self._weighing.run(compute, options, step_samples(loop))
        loop.passes.deliver()
        result: torch.Tensor = self._plugin.post_backward(scaled, self._module)
        return result
