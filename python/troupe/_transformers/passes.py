"""A step's passes, which give the gradient of one process with a large batch for each step of accumulation.

That averages each large batch by itself, or else all the step's tokens together. So a batch is given its
share of the large one as its weight, and that share of the step's tokens as `num_items_in_batch`.
"""

import functools
import operator
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._framework.effects import Effects, Recorder, shadowed
from .._framework.loop import FrameworkLoop
from .._framework.loss_terms import Divisor, Kind, is_python_number
from .._framework.weighing import Weighing
from .._framework.whole_batch import step_samples
from .._loop.passes import Options
from .._loop.transfers import CPU

IGNORED = -100
OPERATION = "the counting of a step's tokens"
NO_ITEMS = 1e-9  # for a batch with no labels, whose loss must not be 0 / 0


class Count(NamedTuple):
    tokens: int  # that have a label
    samples: int


@dataclass
class Done:
    effects: Effects
    flos: float
    input_tokens: int
    returns_loss: bool  # whether `training_step` gave back the one loss of its backward


class Passes:
    def __init__(self, trainer: Any, loop: FrameworkLoop, recorder: Recorder, size: int) -> None:
        self._trainer, self._loop, self._recorder, self._size = trainer, loop, recorder, size
        self._counts: dict[int, Count] = {}  # of the step's batches, if it has several large ones
        self._parts, self._weighing = 1, Weighing(loop)

    @property
    def scale(self) -> float:
        """That of the latest step's losses."""
        return float(self._scale)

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
        compute, options = functools.partial(self._pass, model), Options(gathers_results=True)
        self._scale = loop.iteration.read_scale(self._trainer.accelerator.scaler)
        done = self._weighing.run(compute, options, step_samples(loop), self._size).results
        loop.passes.deliver()
        return [done[first : first + self._size] for first in range(0, count, self._size)]

    def _count(self, batch: Any, on_host: Any, samples: int | None) -> tuple[Count, bool]:
        """Also returns whether the model takes `num_items_in_batch`. To count on a GPU would wait for it."""
        batch = batch if on_host is None else on_host
        tokens = self._trainer._get_num_items_in_batch([batch], CPU)
        takes_items = tokens is not None
        if tokens is None and isinstance(batch, Mapping) and torch.is_tensor(labels := batch.get("labels")):
            tokens = (labels[..., 1:] if self._trainer._loss_shifts_labels else labels).ne(IGNORED).sum()
        return Count(samples or 1 if tokens is None else int(tokens), samples or 1), takes_items

    def _count_all(self, count: int) -> list[bytearray]:
        loop, counts = self._loop, dict[int, Count]()
        assert loop.iteration.upcoming
        while len(counts) < count:
            mine = range(loop.group.rank, count, loop.group.world_size)
            loaded = zip(mine, loop.passes.peek(loop.iteration.upcoming), strict=True)
            ours = {
                index: tuple(self._count(each.batch, each.on_host, each.samples)[0]) for index, each in loaded
            }
            for part in loop.group.all_gather(OPERATION, pickle.dumps(ours)):
                counts |= pickle.loads(part)
        return [bytearray(pickle.dumps(counts))]

    def _large_batch(self, index: int) -> Count:
        """That of which the pass is a part."""
        first = index - index % self._size
        counts = [each for other, each in self._counts.items() if first <= other < first + self._size]
        return Count(*map(sum, zip(*counts, strict=True)))

    def _items(self, index: int, own: Count) -> float:
        if self._parts == 1 or not own.tokens:
            return own.tokens or NO_ITEMS
        return own.tokens / self._large_batch(index).tokens * sum(each for each, _ in self._counts.values())

    def _share_of(self, index: int, own: Count, divisor: Divisor) -> float:
        large = self._large_batch(index)
        is_by_tokens = divisor.kind == Kind.COUNTED or divisor.things == own.tokens != own.samples
        return own.tokens / max(1, large.tokens) if is_by_tokens else own.samples / large.samples

    def _root_of(self, loss: torch.Tensor) -> Any:
        """Below the Trainer's own division by the steps of accumulation."""
        node: Any = loss.grad_fn
        is_division = node and node.name() == "DivBackward0" and node.next_functions[1][0] is None
        is_ours = is_division and is_python_number(node._saved_other) and node._saved_other == self._parts
        return node.next_functions[0][0] if is_ours else node

    def _pass(self, model: torch.nn.Module, batch: Any) -> Done:
        trainer, current = self._trainer, self._loop.passes.current
        assert current
        own, takes_items = self._count(batch, current.on_host, current.samples)
        counts, scale = self._weighing.counts, self._scale.factor
        counts.expected_targets = own.tokens
        share_of = functools.partial(self._share_of, current.index, own) if self._parts > 1 else None

        losses: list[torch.Tensor] = []

        def backward(loss: torch.Tensor, **options: Any) -> None:
            losses.append(loss)
            run, by_tokens = operator.methodcaller("backward", **options), Divisor(Kind.COUNTED, own.tokens)
            divisor = self._weighing.backward(loss, run, scale, self._root_of(loss), by_tokens, share_of)
            effects.note_loss(loss, divisor)

        def log(logs: dict[str, Any], *_: Any) -> None:
            for name, value in logs.items():
                trainer.model.log(name, value)

        seen = trainer.state.num_input_tokens_seen
        with (
            self._recorder.record(own.samples, counts) as effects,
            shadowed(trainer.accelerator, "backward", backward),
            shadowed(trainer, "log", log),
        ):
            number = torch.tensor(float(self._items(current.index, own)), device=CPU).item()
            items = torch.full((), number, device=self._loop.device)
            counts.note(items, number)
            effects.outputs = trainer.training_step(model, batch, items if takes_items else None).detach()
        returns_loss = len(losses) == 1 and losses[0].data_ptr() == effects.outputs.data_ptr()
        with self._loop.group.loading():
            trainer._track_num_input_tokens(batch)
        input_tokens, trainer.state.num_input_tokens_seen = trainer.state.num_input_tokens_seen - seen, seen
        return Done(effects, float(trainer.floating_point_ops(batch)), input_tokens, returns_loss)
