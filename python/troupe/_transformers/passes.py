"""A step's passes, weighted so that they give the gradient of one process.

That has one large batch for each step of accumulation. It averages each of those by itself, or else all the
step's tokens together. So a batch is given its share of the large one as its weight, and that share of the
step's tokens as `num_items_in_batch`.
"""

import operator
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._framework.denominator import denominator
from .._framework.effects import Effects, Recorder, shadowed
from .._framework.loop import FrameworkLoop
from .._loop.passes import Options
from ..errors import Refused

IGNORED = -100
OPERATION = "the counting of a step's tokens"
UNCOUNTED = (
    "the loss is a mean over something other than the batch's labels, as with class weights, so its parts "
    "cannot be weighed before they are computed; set gradient_accumulation_steps to 1"
)


class Count(NamedTuple):
    tokens: int  # that have a label
    samples: int


@dataclass
class Done:
    effects: Effects
    flos: float
    input_tokens: int


class Passes:
    def __init__(self, trainer: Any, loop: FrameworkLoop, recorder: Recorder, size: int) -> None:
        self._trainer, self._loop, self._recorder, self._size = trainer, loop, recorder, size
        self._counts: dict[int, Count] = {}  # of the step's batches, if it has several large ones
        self._parts = 1

    @property
    def scale(self) -> float:
        scaler = self._trainer.accelerator.scaler
        return 1.0 if scaler is None else float(scaler.get_scale())

    def run(self, model: torch.nn.Module) -> list[list[Done]]:
        """Returns the passes of each large batch."""
        loop = self._loop
        assert loop.iteration.upcoming
        count = len(loop.iteration.upcoming[0])
        self._parts = self._trainer.current_gradient_accumulation_steps = -(-count // self._size)

        loop.begin_passes()
        if self._parts > 1:
            (counts,) = loop.iteration.share(OPERATION, lambda: self._count_all(count), list)
            self._counts = pickle.loads(counts)
        done = loop.run_passes(lambda batch: self._pass(model, batch), Options(gathers_results=True)).results
        loop.passes.deliver()
        return [done[first : first + self._size] for first in range(0, count, self._size)]

    def _count(self, batch: Any, samples: int | None) -> Count:
        tokens = self._trainer._get_num_items_in_batch([batch], self._loop.device)
        if tokens is None and isinstance(batch, Mapping) and torch.is_tensor(labels := batch.get("labels")):
            tokens = (labels[..., 1:] if self._trainer._loss_shifts_labels else labels).ne(IGNORED).sum()
        return Count(samples or 1 if tokens is None else int(tokens), samples or 1)

    def _count_all(self, count: int) -> list[bytearray]:
        loop, counts = self._loop, dict[int, Count]()
        assert loop.iteration.upcoming
        while len(counts) < count:
            mine = range(loop.group.rank, count, loop.group.world_size)
            loaded = zip(mine, loop.passes.peek(loop.iteration.upcoming), strict=True)
            ours = {index: tuple(self._count(each.batch, each.samples)) for index, each in loaded}
            for part in loop.group.all_gather(OPERATION, pickle.dumps(ours)):
                counts |= pickle.loads(part)
        return [bytearray(pickle.dumps(counts))]

    def _shares(self, index: int, own: Count) -> tuple[float, float, float, int]:
        """Its weight by tokens and by samples, its part of all the tokens, and the large batches with any."""
        if self._parts == 1:
            return own.tokens, own.samples, own.tokens, 1
        large = [[0, 0] for _ in range(self._parts)]
        for other, (tokens, samples) in self._counts.items():
            large[other // self._size][0] += tokens
            large[other // self._size][1] += samples
        tokens, samples = large[index // self._size]
        share = own.tokens / max(1, tokens)
        all_tokens, filled = sum(each for each, _ in large), sum(each > 0 for each, _ in large)
        return share, own.samples / samples, share * all_tokens, filled

    def _pass(self, model: torch.nn.Module, batch: Any) -> Done:
        trainer, passes = self._trainer, self._loop.passes
        assert passes.current
        own = self._count(batch, passes.current.samples)
        by_tokens, by_samples, items, filled = self._shares(passes.current.index, own)
        takes_items = trainer._get_num_items_in_batch([batch], self._loop.device) is not None

        def backward(loss: torch.Tensor, **options: Any) -> None:
            found = denominator(loss)
            is_by_tokens = takes_items or found is not None
            weight = by_tokens if is_by_tokens else by_samples
            if found is not None and self._parts == 1:
                weight = found
            elif found not in (None, own.tokens) and self._size > 1:
                raise Refused(UNCOUNTED)
            factor = self.scale * (filled if is_by_tokens else self._parts)
            scaled = loss * factor if factor != 1 else loss
            passes.backward(scaled, weight, operator.methodcaller("backward", **options))

        def log(logs: dict[str, Any], *_: Any) -> None:
            for name, value in logs.items():
                trainer.model.log(name, value)

        seen = trainer.state.num_input_tokens_seen
        with (
            self._recorder.record(own.samples) as effects,
            shadowed(trainer.accelerator, "backward", backward),
            shadowed(trainer, "log", log),
        ):
            given = torch.tensor(float(items or 1), device=self._loop.device) if takes_items else None
            trainer.training_step(model, batch, given)
        with self._loop.group.loading():
            trainer._track_num_input_tokens(batch)
        input_tokens, trainer.state.num_input_tokens_seen = trainer.state.num_input_tokens_seen - seen, seen
        return Done(effects, float(trainer.floating_point_ops(batch)), input_tokens)
