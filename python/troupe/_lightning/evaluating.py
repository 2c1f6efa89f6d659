"""Lightning's validation, test and prediction."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from .._framework.effects import Recorder
from .._framework.evaluation import Evaluation, Result
from .._framework.loop import FrameworkLoop
from .hooks import BatchHooks
from .internals import Deferred, Internals
from .loaders import StandIn, of_size
from .optimization import watched_in_steps

STAGES = {"validate": ("validation", "val"), "test": ("test", "test"), "predict": ("predict", "predict")}


class Evaluating:
    def __init__(self, internals: Internals, loop: FrameworkLoop) -> None:
        self._internals, self._module = internals, internals.module
        stage, short = STAGES[internals.trainer.state.stage.value]
        self._step = getattr(self._module, f"{stage}_step")
        self._context = getattr(internals.trainer.precision_plugin, f"{short}_step_context")
        self._takes_index = internals.takes(self._step, "batch_idx", min_args=2)
        self._current: Result | None = None

        hooks = BatchHooks(internals, stage)
        self.evaluation = Evaluation(
            loop, lambda: Recorder(self._module, watched_in_steps(internals)), f"{stage}_step"
        )
        self.evaluation.keeps_batches, self.evaluation.keeps_outputs = hooks.reads_batch, hooks.reads_outputs
        if hooks.own_start:
            self.evaluation.stop_sharing(f"{hooks.own_start.__qualname__} must come before each step")

    def batches(self, stand_in: StandIn) -> Iterator[Any]:
        place = self._internals.place_of(stand_in)
        if place is None or self._internals.takes(self._step, "dataloader_iter", explicit=True):
            yield from stand_in.loader
            return

        dataloader_idx, limit = place
        rest = () if dataloader_idx is None else (dataloader_idx,)
        for result in self.evaluation.results(
            stand_in.loader,
            lambda batch: self._internals.prepare(batch, dataloader_idx or 0),
            lambda batch, index: self._run(batch, *[index] * self._takes_index, *rest),
            None if limit == math.inf else int(limit),
        ):
            yield Deferred(functools.partial(self._take, result))

    def _take(self, compute: Callable[[], Result]) -> Any:
        result = self._current = compute()
        return of_size(result.samples) if result.batch is None else result.batch

    def _run(self, *arguments: Any) -> Any:
        with self._context():
            return self._step(*arguments)

    def step(self, *arguments: Any) -> Any:
        result, self._current = self._current, None
        if result is None:
            return self._run(*arguments)
        return self.evaluation.finish(result, lambda *_: self._run(*arguments), self._module.log)
