"""The module as a model plugin: its forward and backward passes."""

import ctypes
import itertools
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .._bundle import Bundle
from .._task import loss_of
from ..callback import overrides
from . import abi, chance
from .feed import Feed
from .views import Views, view_of

if TYPE_CHECKING:
    from ..worker import Worker

AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
VALUES, CONSTANT = 2, 1


class Attempt(NamedTuple):
    """At one batch. After a failure there is another."""

    generation: int
    step: int
    validation_batch: int | None

    @staticmethod
    def of(worker: "Worker") -> "Attempt":
        scene = worker._scene
        return Attempt(scene.generation, scene.step, scene.batch if worker.validating else None)


class MicroBatch(NamedTuple):
    position: int  # in the epoch
    batch_idx: int
    samples: list[int]


class Passes:
    def __init__(self, bundle: Bundle, worker: "Worker", views: Views) -> None:
        plan, task = bundle.plan, bundle.task
        self.plan, self.worker, self.views = plan, worker, views
        self.feeds = {
            True: Feed(bundle.train, plan, is_training=True),
            False: Feed(bundle.val, plan, is_training=False),
        }
        self.steppers = {
            is_training: task.stepper(name)
            for is_training, name in ((True, "training_step"), (False, "validation_step"))
            if self.feeds[is_training].data.sources
        }
        self.move = task.mover(worker.device)
        self.before_backward = (
            task.module.on_before_backward if overrides(task.module, "on_before_backward") else None
        )
        self.before_training: Callable[[], None] = lambda: None

        self.stint = abi.Stint()
        self.waiting: tuple[tuple[Attempt, int], Any] | None = None  # a batch that a hook has seen
        self.loss: torch.Tensor | None = None
        self.latest: tuple[Attempt, Any, Any] | None = None  # with its batch and its outputs

    def declare(self, blueprint: abi.Handle) -> None:
        blueprint.call("declare_samples", 1, VALUES, 1)  # troupe deals their numbers, and never sees them
        for name, parameter in zip(self.views.names, self.views.parameters, strict=True):
            shape = abi.array(ctypes.c_size_t, parameter.shape)
            blueprint.call("declare_parameter", name.encode(), shape, parameter.dim(), CONSTANT, 0)

    def _micro_batches(self) -> list[MicroBatch]:
        """The pass, cut where the batches of a validation DataLoader end, if those are smaller."""
        stint, size = self.stint, self.plan.val_batch_size
        samples = stint.samples[: stint.count]
        if stint.is_training or size is None:
            return [MicroBatch(stint.position, self.worker._scene.batch, samples)]
        parts = {index: list(part) for index, part in itertools.groupby(samples, lambda each: each // size)}
        return [MicroBatch(part[0], index, part) for index, part in parts.items()]

    def _seed(self, use: chance.Use, part: MicroBatch) -> None:
        chance.seed(
            self.plan.worker_seed, use, self.stint.is_training, self.worker.current_epoch, part.position
        )

    def _load(self, part: MicroBatch) -> Any:
        waiting, self.waiting = self.waiting, None
        if waiting and waiting[0] == (Attempt.of(self.worker), part.position):
            return waiting[1]
        self._seed(chance.Use.LOADING, part)
        return self.move(self.feeds[self.stint.is_training].batch(part.samples, self.worker.current_epoch))

    def first_batch(self) -> Any:
        """For the hooks at a batch's start: this worker's first micro-batch, or None."""
        abi.library().troupe_guest_stint(None, self.stint)
        if self.stint.count == 0:
            return None
        part = self._micro_batches()[0]
        batch = self._load(part)
        self.waiting = (Attempt.of(self.worker), part.position), batch
        return batch

    def last_pass(self) -> tuple[Any, Any]:
        """For those at its end: the last micro-batch and its outputs, or Nones."""
        now = Attempt.of(self.worker)
        wanted = (now.step, now.validation_batch) if self.worker.validating else (now.step - 1, None)
        return self.latest[1:] if self.latest and self.latest[0][1:] == wanted else (None, None)

    def forward(self, handle: abi.Handle) -> None:
        abi.library().troupe_guest_stint(handle.address, self.stint)
        for part in self._micro_batches():
            self._forward(part)

    def _forward(self, part: MicroBatch) -> None:
        stint, worker, metrics, count = self.stint, self.worker, self.worker._metrics, len(part.samples)
        assert metrics
        worker._place = "training_step" if stint.is_training else "validation_step"
        attempt = Attempt.of(worker)
        metrics.begin_pass(attempt, count)
        if stint.is_training:
            self.before_training()

        batch, logged = self._load(part), len(metrics.of_passes)
        self._seed(chance.Use.FORWARD, part)
        precision = AUTOCAST.get(self.plan.precision)
        with (
            torch.set_grad_enabled(stint.is_training),
            torch.autocast(worker.device.type, precision) if precision else nullcontext(),
        ):
            outputs = self.steppers[stint.is_training](batch, part.batch_idx)

        loss = loss_of(outputs)
        if stint.is_training:
            if loss is None and outputs is not None:
                raise TypeError(
                    f"expected the loss as one number, alone or under 'loss', found {outputs!r:.200}"
                )
            self.loss = loss
            outputs = (
                {**(outputs if isinstance(outputs, dict) else {}), "loss": loss.detach()}
                if loss is not None
                else None
            )
            self._score(0.0 if loss is None else loss, count)
        else:
            named = metrics.logged_in_pass("val_loss", logged)
            self._score(named if named is not None else loss if loss is not None else math.nan, count)
        self.latest = attempt, batch, outputs

    def _score(self, mean: torch.Tensor | float, count: int) -> None:
        """The mean over the pass's samples."""
        mean = mean.detach().reshape(()) if isinstance(mean, torch.Tensor) else mean
        if self.worker.device.type == "cpu":
            ctypes.c_double.from_address(self.stint.score).value += float(mean) * count
        else:
            view_of(self.stint.score, [1], torch.float64, self.worker.device).add_(mean, alpha=count)

    def backward(self, handle: abi.Handle) -> None:
        loss, self.loss = self.loss, None
        if loss is None:
            return
        if self.before_backward:
            self.before_backward(loss)

        self.views.begin_backward(handle)
        try:
            # In fp32, since the loss scale may not fit in 16 bits.
            torch.autograd.backward(loss.float() * (self.stint.weight * self.stint.count))
        finally:
            self.views.backward = None
