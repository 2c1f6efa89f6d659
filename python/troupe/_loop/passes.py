"""A step's inner loop: this worker's passes, and the vote that makes the step's gradient everyone's.

Round r has the step's batches from r * world_size on, by rank. Exact mode adds them in that order.
"""

import math
import struct
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .. import _engine
from ..errors import Refused
from . import serialization
from .batches import Batches, Request
from .group import Group, ballot_of, is_unanimous
from .metrics import Metrics
from .models import Buffers
from .replicas import Replicas
from .seeds import Use, generators_kept
from .source import Counted
from .state import State

FLAGS = ("has_late_gradient", "wants_frozen", "has_collectives", "has_metrics", "has_requests")
SAMPLES = struct.Struct("<q")  # of a worker's batch, after its part of a collective


@dataclass
class Outcome:
    loss: float
    samples: int
    world_size: int
    has_metrics: bool
    has_requests: bool  # of callbacks


class Ballot:
    """The numbers of a step's vote. Each batch has its own places, so that no sum depends on the workers."""

    def __init__(self, batches: int, tensors: int) -> None:
        sizes = {"flags": len(FLAGS), "data": 3, "replicas": 3}
        sizes |= {
            "weights": batches,
            "losses": batches,
            "samples": batches,
            "used": tensors,
            "cleared": tensors,
        }
        self.values = array("d", bytes(8 * sum(sizes.values())))
        self._parts, rest = {}, memoryview(self.values)
        for name, size in sizes.items():
            self._parts[name], rest = rest[:size], rest[size:]

    def __getitem__(self, name: str) -> Any:
        return self._parts[name]

    def __setitem__(self, name: str, values: tuple[float, ...]) -> None:
        self._parts[name][:] = array("d", values)


class Pass:
    """One batch's calls of step.backward."""

    def __init__(self, samples: int | None, is_only_batch: bool) -> None:
        self.samples, self._is_only_batch = samples, is_only_batch
        self.weight = 0.0
        self.terms: list[tuple[torch.Tensor, float]] = []  # losses, and their weights
        self.round_weight: float | None = None  # alike on the workers that it has made a collective with
        self._has_counted_samples = False
        self._unit = 0.0 if is_only_batch else 1.0

    def add(self, loss: torch.Tensor, weight: float | None) -> float:
        """Returns what its gradient is multiplied by. Several losses over the batch's samples add up."""
        counts = weight is not None or not self._has_counted_samples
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
        self.terms.append((loss.detach(), weight / self._unit))
        return weight / self._unit


class Passes:
    def __init__(self, state: State, group: Group, metrics: Metrics, replicas: Replicas) -> None:
        self._state, self._group, self._metrics, self._replicas = state, group, metrics, replicas
        self._batches = Batches(state.reader.source, group)
        self.current: Pass | None = None
        self.round_size = 0  # the workers that have a batch in the round under way
        self.outcome: Outcome | None = None
        self.own_samples, self.last_batch = 0, None  # this worker's, in the latest attempt

    def stop_loading(self) -> None:
        self._batches.stop()

    def run(self, upcoming: list[list[Any]]) -> Iterator[Any]:
        """Yields this worker's batches of upcoming[0], until a vote has passed."""
        state, group = self._state, self._group
        self.outcome = None
        while self.outcome is None:
            state.parameters.locate()
            group.boundary(is_inside_step=bool(state.position.losses))
            state.end_engine_call()

            logged = len(self._metrics.pending)
            ballot = Ballot(state.reader.batches_per_step, len(state.parameters.tensors))
            buffers = yield from self._attempt(upcoming, ballot)
            self.outcome = self._vote(ballot, upcoming[0], buffers)
            if self.outcome is None:
                del self._metrics.pending[logged:]

    def _requests(self, upcoming: list[list[Any]]) -> list[Request]:
        state, group = self._state, self._group
        return [
            Request(
                state.seeds.key(Use.LOADING, state.reader.passes, state.position.step + ahead, index),
                items[index],
            )
            for ahead, items in enumerate(upcoming)
            for index in range(group.rank, len(items), group.world_size)
        ]

    def peek(self, upcoming: list[list[Any]], limit: int | None = None) -> list[Counted]:
        """The batches that `run` will yield if no worker comes or goes."""
        count = len(range(self._group.rank, len(upcoming[0]), self._group.world_size)[:limit])
        with generators_kept():
            return self._batches.peek(self._requests(upcoming), count)

    def _attempt(self, upcoming: list[list[Any]], ballot: Ballot) -> Any:
        """Returns the buffers as the step's first batch left them. The modules get their old ones back."""
        state, group, count = self._state, self._group, len(upcoming[0])
        rounds = -(-count // group.world_size)
        _engine.enter_phase("data")
        batches = self._batches.load(
            self._requests(upcoming), len(range(group.rank, count, group.world_size))
        )
        before = state.modules.copy_buffers() if count > 1 or group.most > 1 else {}
        after: Buffers = {}
        passes: dict[int, Pass] = {}
        self.own_samples, self.last_batch = 0, None
        state.gradients.begin_attempt()

        for number in range(rounds):
            index = number * group.world_size + group.rank
            self.round_size = min(group.world_size, count - number * group.world_size)
            _engine.begin_round(number, rounds)
            if index < count and not _engine.has_failed_attempt():
                passes[index] = yield from self._pass(next(batches), index, is_only_batch=count == 1)
                if before:
                    after |= state.modules.undo_changes(before, is_kept=index == 0)
            self._stand_in_for_collectives()
            _engine.end_round(number + 1 == rounds)

        for index, each in passes.items():
            ballot["weights"][index], ballot["samples"][index] = each.weight, each.samples or 0
            ballot["losses"][index] = sum(loss.item() * weight for loss, weight in each.terms)
        if not before or group.world_size == 1:
            return after
        packed = _engine.broadcast("the sharing of buffers", serialization.dumps(after), 0)
        return (
            after
            if group.rank == 0 or _engine.has_failed_attempt()
            else serialization.loads(packed, group.device)
        )

    def _pass(self, loaded: Counted, index: int, is_only_batch: bool) -> Any:
        state, position = self._state, self._state.position
        state.seeds.reseed(Use.PASS, state.reader.passes, position.step, len(position.losses), index)
        state.gradients.begin_pass(is_round_full=self.round_size == self._group.world_size)
        self.current = current = Pass(loaded.samples, is_only_batch)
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

    def backward(self, loss: torch.Tensor, weight: Any, options: dict[str, Any]) -> None:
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
            self._state.gradients.backward(loss, factor, options)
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
        if self.round_size < self._group.world_size and self._group.least == self._group.most:
            while any(_engine.all_gather("a collective inside a pass", b"")):
                pass

    # The vote

    def _vote(self, ballot: Ballot, items: list[Any], buffers: Buffers) -> Outcome | None:
        state, gradients, world_size = self._state, self._state.gradients, self._group.world_size
        ballot["flags"] = (
            gradients.has_late_gradient,
            gradients.has_late_gradient and gradients.wants_frozen(),
            gradients.has_collectives or not gradients.may_overlap,
            bool(self._metrics.pending),
            state.hooks.has_requests(),
        )
        ballot["data"] = ballot_of(state.reader.source.digest(items) if world_size > 1 else 0)
        ballot["replicas"] = ballot_of(self._replicas.digest_if_due())
        for name, indices in ("used", gradients.used), ("cleared", gradients.cleared):
            for index in indices:
                ballot[name][index] = 1

        has_passed = self._group.vote("a step", ballot.values, is_step=True)
        state.end_engine_call()
        if not has_passed:
            return None
        if not is_unanimous(*ballot["data"]):
            raise Refused(state.reader.source.disagreement())
        self._replicas.require(is_unanimous(*ballot["replicas"]))

        flags = dict(zip(FLAGS, map(bool, ballot["flags"]), strict=True))
        gradients.may_overlap = not flags["has_collectives"]
        gradients.trains_frozen |= flags["wants_frozen"]
        if flags["has_late_gradient"]:
            return None

        _engine.enter_phase("update")
        total = sum(ballot["weights"])
        gradients.deliver(ballot["used"], ballot["cleared"], total)
        if buffers:
            state.modules.set_buffers(buffers)
        loss = sum(ballot["losses"]) / total if total else math.nan
        return Outcome(
            loss, int(sum(ballot["samples"])), world_size, flags["has_metrics"], flags["has_requests"]
        )
