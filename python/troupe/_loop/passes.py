"""A step's inner loop: this worker's passes, and the vote that makes the step's gradient everyone's.

Round r has the step's batches from r * world_size on, by rank. Exact mode adds them in that order.
"""

import math
import pickle
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import _engine
from ..errors import Error, GroupChanged, Refused
from . import serialization, transfers
from .ballot import FLAGS, Ballot
from .batches import Batches, Request, copy_batch
from .group import Group, ballot_of, is_unanimous
from .metrics import Metrics
from .models import Buffers
from .replicas import Replicas, require_alike
from .seeds import Use, generators_kept
from .source import Counted
from .state import State

SAMPLES = struct.Struct("<q")  # of a worker's batch, after its part of a collective


@dataclass
class Outcome:
    loss: float
    samples: int
    world_size: int
    has_metrics: bool
    has_requests: bool  # of callbacks
    ballot: Ballot
    results: list[Any]  # of the passes, in their order, if they were gathered


@dataclass
class Options:
    """What a framework may ask of an inner loop."""

    loaded: Sequence[Counted] | None = None  # all workers' batches, in place of the step's
    gathers_results: bool = False
    generation: int | None = None  # if the passes cannot be made again, that of the group that began them
    numbers: int = 0  # the most that a pass puts in the vote
    accepts: Callable[[list[Sequence[float]]], bool] | None = None  # of those, or the passes are made again


class Pass:
    """One batch's calls of step.backward."""

    def __init__(self, index: int, samples: int | None, is_only_batch: bool) -> None:
        self.index, self.samples, self._is_only_batch = index, samples, is_only_batch
        self.result: Any = None  # for every worker, if results are gathered
        self.numbers: Sequence[float] = ()  # for the vote
        self.checks: list[Callable[[], bool]] = []  # of what it has assumed, or the passes are made again
        self.on_host: Any = None  # see Counted
        self.weight = 0.0
        self.terms: list[tuple[torch.Tensor, float]] = []  # losses on the host, and their weights
        self.round_weight: float | None = None  # alike on the workers that it has made a collective with
        self.has_one_weight = False  # its losses add up, even if each is given that
        self._has_counted_samples = False
        self._unit = 0.0 if is_only_batch else 1.0

    def add(self, loss: torch.Tensor, weight: float | None) -> float:
        """Returns what its gradient is multiplied by. Several losses over the batch's samples add up."""
        counts = (weight is not None or not self._has_counted_samples) and not (
            self.has_one_weight and self.terms
        )
        if weight is None:
            if self.samples is None and not self._is_only_batch:
                raise Refused(
                    "step.backward: this batch's parts differ in length, so pass its size as weight="
                )
            weight, self._has_counted_samples = 1 if self.samples is None else self.samples, True
        if weight == 0:
            return 0

        self._unit = self._unit or weight  # so a step of one batch has the very bits of loss.backward()
        self.weight += weight / self._unit if counts else 0
        self.terms.append((transfers.download(loss.detach()), weight / self._unit))
        return weight / self._unit


def pack(buffers: Buffers, results: dict[int, Any]) -> bytes:
    try:
        return serialization.dumps((buffers, results)) if buffers or results else b""
    except (pickle.PicklingError, AttributeError, TypeError) as problem:
        raise Refused(f"what a training step returns or collects must pickle: {problem}") from problem


@dataclass
class Attempt:
    """What this worker's passes have left on the host."""

    buffers: Buffers  # as the step's first batch left them
    results: dict[int, Any]  # by batch
    data: int  # the digests of the step's items and of the weights
    replicas: int
    has_assumed_wrongly: bool


class Passes:
    def __init__(self, state: State, group: Group, metrics: Metrics, replicas: Replicas) -> None:
        self._state, self._group, self._metrics, self._replicas = state, group, metrics, replicas
        self.batches = Batches(state.reader.source, group)
        self.current: Pass | None = None
        self.round_size = 0  # the workers that have a batch in the round under way
        self.outcome: Outcome | None = None
        self.own_samples, self.last_batch = 0, None  # this worker's, in the latest attempt
        self.last_outputs: Any = None  # of that batch, if a framework has said

    def stop_loading(self) -> None:
        self.batches.stop()

    def run(self, upcoming: list[list[Any]], options: Options) -> Iterator[Any]:
        """Yields this worker's batches of upcoming[0], until a vote has passed. `deliver` comes next."""
        state, group = self._state, self._group
        self.outcome = None
        while self.outcome is None:
            self.require_generation(options.generation)
            state.placement.before_boundary()
            group.boundary(is_inside_step=bool(state.position.losses or state.position.accumulated))
            state.end_engine_call()
            self.require_generation(options.generation)

            logged = len(self._metrics.pending)
            places = max(state.reader.batches_per_step, len(options.loaded or upcoming[0]))
            ballot = Ballot(places, len(state.parameters.tensors), options.numbers)
            attempt = yield from self._attempt(upcoming, options, ballot)
            self.outcome = self._vote(ballot, options, attempt)
            if self.outcome is None:
                del self._metrics.pending[logged:]

    def require_generation(self, generation: int | None) -> None:
        if generation not in (None, self._group.generation):
            raise GroupChanged("a worker was lost in the middle of a step that cannot be made again")

    def deliver(self, may_lend: bool = False) -> None:
        """Puts the gradient of the passes into `.grad`."""
        assert self.outcome
        ballot = self.outcome.ballot
        self._state.gradients.deliver(
            ballot["used"], ballot["cleared"], math.fsum(ballot["weights"]), may_lend
        )

    def requests(self, upcoming: list[list[Any]], of_all_workers: bool = False) -> list[Request]:
        state, group = self._state, self._group
        first, stride = (0, 1) if of_all_workers else (group.rank, group.world_size)
        return [
            Request(
                state.seeds.key(Use.LOADING, state.reader.passes, state.position.step + ahead, index),
                items[index],
            )
            for ahead, items in enumerate(upcoming)
            for index in range(first, len(items), stride)
        ]

    def peek(self, upcoming: list[list[Any]], limit: int | None = None) -> list[Counted]:
        """The batches that `run` will yield if no worker comes or goes."""
        count = len(range(self._group.rank, len(upcoming[0]), self._group.world_size)[:limit])
        with generators_kept(self._group.device):
            return self.batches.peek(self.requests(upcoming), count)

    def _attempt(self, upcoming: list[list[Any]], options: Options, ballot: Ballot) -> Any:
        """Returns an Attempt. The modules get their old buffers back."""
        state, group, count = self._state, self._group, len(options.loaded or upcoming[0])
        rounds, mine = -(-count // group.world_size), range(group.rank, count, group.world_size)
        _engine.enter_phase("data")
        batches = (
            (
                Counted(copy_batch(options.loaded[index].batch), options.loaded[index].samples)
                for index in mine
            )
            if options.loaded
            else self.batches.load(self.requests(upcoming), len(mine))
        )
        before = state.modules.copy_buffers() if count > 1 or group.most > 1 else {}
        after: Buffers = {}
        passes: dict[int, Pass] = {}
        self.own_samples, self.last_batch, self.last_outputs = 0, None, None
        state.gradients.begin_attempt()
        sums = state.gradients.sums

        with state.gathering.attempt():
            for number in range(rounds):
                index = number * group.world_size + group.rank
                self.round_size = min(group.world_size, count - number * group.world_size)
                sums.begin_round(number, rounds)
                if index < count and not _engine.has_failed_attempt():
                    passes[index] = yield from self._pass(next(batches), index, is_only_batch=count == 1)
                    if before:
                        after |= state.modules.undo_changes(before, is_kept=index == 0)
                sums.end_pass()
                self._stand_in_for_collectives()
                sums.end_round(number + 1 == rounds)

        is_shared = group.world_size > 1 and bool(before or options.gathers_results)
        results = {index: each.result for index, each in passes.items()} if options.gathers_results else {}
        attempt = self._collect(upcoming[0], passes, after, results, is_shared)
        for index, each in passes.items():
            ballot["weights"][index], ballot["samples"][index] = each.weight, each.samples or 0
            ballot["losses"][index] = sum(loss.item() * weight for loss, weight in each.terms)
            if options.numbers:
                ballot[f"numbers {index}"] = each.numbers
        return attempt

    def _collect(
        self, items: list[Any], passes: dict[int, Pass], buffers: Buffers, results: Any, is_shared: bool
    ) -> Attempt:
        """This has the step's one wait for a GPU, before which all its downloads are queued."""
        group, source = self._group, self._state.reader.source
        data = source.begin_digest(items, group.is_on_gpu) if group.world_size > 1 else int
        replicas = self._replicas.begin_digest_if_due()
        self.batches.load_ahead()

        ours = pack(buffers, results) if is_shared else b""
        transfers.wait()
        if late := self._state.modules.late_changes():
            buffers |= late
            ours = pack(buffers, results) if is_shared else b""

        checks = [check() for each in passes.values() for check in each.checks]
        if is_shared:
            buffers, results = self._share(ours, buffers, results)
        return Attempt(buffers, results, data(), replicas(), not all(checks))

    def _share(self, ours: bytes, buffers: Buffers, results: Any) -> tuple[Buffers, dict[int, Any]]:
        """Only the worker of the first batch has any buffers to give."""
        parts = _engine.all_gather("the sharing of the passes' results", ours)
        for rank, part in enumerate(() if _engine.has_failed_attempt() else parts):
            if part and rank != self._group.rank:
                their_buffers, their_results = serialization.loads(part, self._group.device)
                buffers, results = buffers | their_buffers, results | their_results
        return buffers, results

    def _pass(self, loaded: Counted, index: int, is_only_batch: bool) -> Any:
        state, position = self._state, self._state.position
        state.seeds.reseed(Use.PASS, state.reader.passes, position.step, len(position.losses), index)
        state.gradients.begin_pass(is_round_full=self.round_size == self._group.world_size)
        self.current = current = Pass(index, loaded.samples, is_only_batch)
        current.on_host = loaded.on_host
        self.own_samples, self.last_batch = self.own_samples + (loaded.samples or 1), loaded.batch
        _engine.enter_phase("forward")
        try:
            yield loaded.batch
        except GeneratorExit:
            state.gradients.abandon_pass()
            raise
        finally:
            self.current = None
        state.gradients.end_pass()
        _engine.enter_phase("data")
        return current

    def backward(self, loss: torch.Tensor, weight: Any, run: Callable[[torch.Tensor], None]) -> None:
        """`run` gets the loss, and makes the backward pass."""
        if self.current is None:
            raise Refused("step.backward is for the inner loop, `for batch in step`")
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise Refused("step.backward: the loss must be a tensor of one element, a mean over the batch")
        if weight is not None and not 0 <= (weight := float(weight)) < math.inf:
            raise Refused(f"step.backward: weight must be a finite number of at least 0, not {weight}")

        factor = self.current.add(loss, weight)
        if shared := self.current.round_weight:  # a gradient is weighted before it crosses to another worker
            loss, factor = loss * (factor / shared), factor and shared
        if factor or loss.requires_grad:  # even for nothing, since its graph may hold a collective
            _engine.enter_phase("backward")
            self._state.gradients.backward(lambda: run(loss), factor)
            _engine.enter_phase("forward")

    # Collectives inside a pass

    def all_gather(self, name: str, ours: bytes) -> list[bytearray]:
        """Among the workers with a batch in this round. After a failure it is void, as the step is."""
        if self._group.least < self._group.most:
            raise Refused(
                f"{name} was called inside a pass, where its result would depend on the workers alive; "
                "give the job a fixed number of workers, or move the call after the inner loop"
            )

        current, gradients = self.current, self._state.gradients
        assert current
        gradients.before_collective(current.round_weight)
        self._state.gathering.serve()
        label = f"{name}\n".encode()
        labelled = label + ours + SAMPLES.pack(current.samples or 1)
        parts = _engine.all_gather("a collective inside a pass", labelled)[: self.round_size]
        if _engine.has_failed_attempt():
            return [bytearray(ours) for _ in parts]
        if not all(part.startswith(label) for part in parts):
            raise Refused(
                f"{name} was called inside this worker's pass, but not at that point of every other's"
            )
        if len(parts) > 1 and not gradients.is_in_backward:
            current.round_weight = max(SAMPLES.unpack(part[-SAMPLES.size :])[0] for part in parts)
        return [part[len(label) : -SAMPLES.size] for part in parts]

    def _stand_in_for_collectives(self) -> None:
        """A worker with no batch gives nothing to each that the others make, until none of them makes any."""
        self._state.gathering.serve()
        if self.round_size < self._group.world_size and self._group.least == self._group.most:
            while any(_engine.all_gather("a collective inside a pass", b"")):
                self._state.gathering.serve()

    # The vote

    def _fail_unless_in_majority(self, data: int) -> None:
        """A few nodes may have a stale file. Their workers fail, and the rest make the step again."""
        majority = self._group.majority("the comparing of batches", data)
        if majority is None:
            raise Refused(self._state.reader.source.disagreement())
        if majority != data:
            raise Error(f"{self._state.reader.source.name}: it gave other batches here than on most nodes")

    def _vote(self, ballot: Ballot, options: Options, attempt: Attempt) -> Outcome | None:
        state, gradients, world_size = self._state, self._state.gradients, self._group.world_size
        ballot["flags"] = (
            gradients.has_late_gradient or attempt.has_assumed_wrongly,
            gradients.has_late_gradient and gradients.wants_frozen(),
            gradients.has_collectives or not gradients.may_overlap,
            bool(self._metrics.pending),
            state.hooks.has_requests(),
        )
        ballot["data"], ballot["replicas"] = ballot_of(attempt.data), ballot_of(attempt.replicas)
        for name, indices in ("used", gradients.used), ("cleared", gradients.cleared):
            for index in indices:
                ballot[name][index] = 1

        has_passed = self._group.end_attempt("a step", ballot.values, is_step=True)
        state.end_engine_call()
        if not has_passed:
            return None
        if not is_unanimous(*ballot["data"]):
            self._fail_unless_in_majority(attempt.data)
            return None
        require_alike(is_unanimous(*ballot["replicas"]))

        flags = dict(zip(FLAGS, map(bool, ballot["flags"]), strict=True))
        gradients.may_overlap = not flags["has_collectives"]
        gradients.trains_frozen |= flags["wants_frozen"]
        if flags["must_repeat"]:
            return None
        places = range(len(ballot["weights"]))
        if options.accepts and not options.accepts([ballot[f"numbers {index}"] for index in places]):
            return None

        _engine.enter_phase("update")
        total = sum(ballot["weights"])
        if attempt.buffers:
            state.modules.set_buffers(attempt.buffers)
        loss = sum(ballot["losses"]) / total if total else math.nan
        return Outcome(
            loss,
            int(sum(ballot["samples"])),
            world_size,
            flags["has_metrics"],
            flags["has_requests"],
            ballot,
            [attempt.results[index] for index in sorted(attempt.results)],
        )
