"""Shares out an evaluation a window of batches at a time. Every worker then replays all their steps in order.

A step that sets an attribute may depend on the steps before it. Every worker then runs them all for itself.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .._loop import serialization
from .._loop.batches import lengths_in
from .._loop.mapping import OPERATION, Map, Window
from .._loop.seeds import Use
from .._loop.source import Counted
from ..notices import say_once
from .combining import loss_in
from .effects import Effects, Recorder
from .loop import FrameworkLoop

Step = Callable[[Any, int], Any]  # of a batch and its index


@dataclass
class Result:
    index: int
    samples: int
    batch: Any  # if it is wanted, or the step is still to be run
    effects: Effects | None = None
    loss: float | None = None


class PerBatch(Map):
    def _compute(self, loaded: Counted, index: int) -> Any:
        samples = loaded.samples or min(lengths_in(loaded.batch), default=1)
        return self._function(Result(index, samples, loaded.batch))


def loss_of(outputs: Any) -> float | None:
    loss = loss_in(outputs)
    return None if loss is None else float(loss)


class Evaluation:
    """One run, over one or more loaders. `title` names its step to the user."""

    def __init__(self, loop: FrameworkLoop, make_recorder: Callable[[], Recorder], title: str) -> None:
        self._loop, self._title = loop, title
        self._recorder = functools.cache(make_recorder)  # after the hooks that begin the run
        self._is_shared = loop.group.most > 1
        self.keeps_batches = self.keeps_outputs = False  # for every worker
        self.samples = 0
        self._losses: list[tuple[float, int]] = []

    def stop_sharing(self, why: str) -> None:
        if self._is_shared and self._loop.is_main:
            say_once(f"every worker runs {self._title} for all the batches, since {why}")
        self._is_shared = False

    def results(
        self, loader: Any, prepare: Callable[[Any], Any], step: Step, limit: int | None = None
    ) -> Iterator[Callable[[], Result]]:
        """Each is computed when it is first called, since a framework may read ahead before it is ready."""
        loop = self._loop
        mapping = PerBatch(lambda given: self._compute(given, prepare, step), loader, loop.state, loop.group)
        if has_peers := loop.has_peers(OPERATION):
            loop.parts.replicas.check("an evaluation")

        def result_at(window: Window, results: list[Result], index: int) -> Result:
            first, items, later = window
            while not results:
                found = [
                    serialization.loads(each, loop.device) for each in mapping.share_out(items, first, later)
                ]
                results += found if self._can_replay(found) else []
                loop.state.seeds.reseed(Use.AFTER_MAP, loop.group.step, mapping.digest, first)
            return results[index]

        for window in mapping.windows(has_peers, mapping.window, limit):
            results: list[Result] = []
            yield from (
                functools.partial(result_at, window, results, index) for index in range(len(window[1]))
            )

    def _run(self, step: Step, result: Result) -> Any:
        return self._loop.state.hooks.score(
            lambda batch: step(batch, result.index), result.batch, result.index
        )

    def _compute(self, result: Result, prepare: Callable[[Any], Any], step: Step) -> Result:
        result.batch = prepare(result.batch)
        if self._is_shared:
            with self._recorder().record(result.samples) as result.effects:
                outputs = self._run(step, result)
            result.effects.outputs, result.loss = outputs if self.keeps_outputs else None, loss_of(outputs)
            result.batch = result.batch if self.keeps_batches else None
        return result

    def _can_replay(self, results: list[Result]) -> bool:
        name = next(filter(None, (each.effects.overwritten() for each in results if each.effects)), None)
        if name:
            self.stop_sharing(
                f"it sets {name}; a list or a torchmetrics Metric would let them share the work"
            )
        return not name

    def finish(self, result: Result, step: Step, log: Callable[..., None]) -> Any:
        """On every worker, for each result in turn. Returns the step's outputs, if they are kept."""
        if result.effects:
            outputs = self._recorder().replay([result.effects], log)
        else:
            outputs = self._run(step, result)
            result.loss = loss_of(outputs)

        self.samples += result.samples
        self._losses += [] if result.loss is None else [(result.loss, result.samples)]
        return outputs

    def record(self, logged_loss: Any) -> None:
        """Makes the `validation` event, with the loss that was logged, or else that the steps returned."""
        total = sum(samples for _, samples in self._losses)
        returned = sum(loss * samples for loss, samples in self._losses) / total if total else None
        self._loop.record_validation(returned if logged_loss is None else float(logged_loss), self.samples)
