"""The calls of <troupe/trainer.h> that are not about tensors. See host.py.

A collective is a whole operation, which is tried again inside the call. So no hook has to fire twice.
"""

import math
import resource
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ... import _engine
from ...errors import Error
from .. import cuda
from ..state_files import SavedBytes
from . import rates
from .progress import Progress, Requests

if TYPE_CHECKING:
    from ..iteration import Iteration
    from ..parts import Parts

WITH_GRADIENT = ("join_step", "join_main", "on_after_backward", "on_before_optimizer_step")
LOCAL = (  # they may make no request and no collective
    *("on_log", "on_save_checkpoint", "on_load_checkpoint", "on_after_optimizer_step"),
    *("on_validation_batch_start", "on_validation_batch_end"),
)
REDUCTIONS: dict[str, Any] = {"sum": np.sum, "mean": np.mean, "min": np.min, "max": np.max}


@dataclass
class Call:
    """One hook of one callback."""

    title: str
    hook: str
    epoch: int
    step: int
    is_replayed: bool  # the job's state already has its effects, so its requests do nothing
    tensor_states: Sequence[str] = ()  # the callback's, by their handles
    saved: SavedBytes | None = None  # in a plugin's on_save_checkpoint
    norms: dict[str | None, float] | None = None  # of the gradients, once it has asked for one


class JobHost:
    def __init__(self, parts: "Parts", iteration: "Iteration") -> None:
        self.parts, self._iteration, self._group = parts, iteration, parts.group
        self.progress = Progress()
        self.call: Call | None = None
        self.gradient_scale = 1.0

    def fail(self, why: str) -> NoReturn:
        raise Error(f"{self.call.title}: hook {self.call.hook}: {why}" if self.call else why)

    def require_all_workers(self, function: str) -> None:
        if self.call and self.call.hook in LOCAL:
            why = (
                "is part of the update"
                if self.call.hook == "on_after_optimizer_step"
                else "fires on some workers only"
            )
            self.fail(f"this hook {why}, so it may not call {function}")

    def _current(self, function: str, is_for_all: bool = True) -> Call:
        if not self.call:
            self.fail(f"trainer.{function} is for hooks, and this is not one")
        if is_for_all:
            self.require_all_workers(function)
        return self.call

    # Reading

    def rank(self) -> int:
        return self._group.rank

    def world_size(self) -> int:
        return self._group.world_size

    def epoch(self) -> int:
        return (self.call or self.progress).epoch

    def step(self) -> int:
        return (self.call or self.progress).step

    def samples(self) -> int:
        if self.call and self.call.hook == "on_train_batch_start" and self._iteration.upcoming:
            return sum(each.samples or 1 for each in self.parts.passes.peek(self._iteration.upcoming))
        return self.parts.passes.own_samples

    def metric(self, name: str) -> float | None:
        metric = self.progress.metrics.get(name)
        return metric.value if metric else None

    def learning_rate(self) -> float:
        return rates.base_rate(self.parts.state.optimizers.all)

    def peak_memory(self) -> int:
        if self._group.is_on_gpu:
            return cuda.peak_memory(self._group.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    # Requests

    def _is_heard(self, function: str) -> bool:
        return not (self._current(function).is_replayed or self._iteration.has_ended)

    def _requests(self, function: str) -> Requests:
        return self.progress.requests if self._is_heard(function) else Requests()

    def log(self, name: str, value: Any) -> None:
        if self._is_heard("log"):
            self.parts.metrics.log(self.step(), name, value)

    def request_stop(self) -> None:
        self._requests("request_stop").stop = True

    def request_checkpoint(self) -> None:
        if self._current("request_checkpoint").hook == "teardown" and not self._iteration.has_ended:
            self.fail("this hook may not call request_checkpoint")
        self._requests("request_checkpoint").checkpoint = True

    def set_learning_rate(self, rate: float) -> None:
        if not 0 <= rate < math.inf:
            self.fail(f"set_learning_rate needs a finite rate of at least 0, not {rate}")
        if self._current("set_learning_rate").hook in WITH_GRADIENT:
            self.progress.requests.applied_rate = rate
            self.apply_rate(rate)
        else:
            self._requests("set_learning_rate").rate = rate

    def apply_rate(self, rate: float) -> None:
        state = self.parts.state
        rates.set_base_rate(rate, state.optimizers.all, state.keep.objects(), self.progress.proportions)

    # Collectives

    def _operation(self, function: str) -> str:
        """Its name, on which the workers must agree."""
        call = self._current(function)
        if self._iteration.has_ended:
            self.fail(f"the job has ended, so this hook may not call {function}")
        hook = "join_step or join_main" if call.hook in ("join_step", "join_main") else call.hook
        return f"{function} of {call.title}, hook {hook}"

    def all_gather(self, function: str, ours: bytes) -> list[bytearray]:
        name = self._operation(function)
        return self._iteration.share(
            name, lambda: self._group.all_gather(name, ours), lambda: [bytearray(ours)]
        )

    def from_root(self, ours: bytes, root: int) -> bytearray:
        """If the root is lost before it has given its bytes, the worker that gets its rank gives them."""
        name = self._operation("broadcast")

        def live() -> list[bytearray]:
            while True:
                parts = self._group.all_gather(name, b"+" + ours if self.rank() == root else b"")
                if given := [part[1:] for part in parts if part]:
                    return given[:1]
                if not 0 <= root < len(parts):
                    self.fail(f"broadcast from rank {root}, of {len(parts)} workers")

        return self._iteration.share(name, live, lambda: [bytearray(ours)])[0]

    def all_reduce(self, values: memoryview, reduction: str) -> None:
        if reduction not in REDUCTIONS:
            self.fail(f"all_reduce needs the reduction sum, mean, min or max, and not {reduction!r}")
        parts = self.all_gather(f"all_reduce ({reduction} of {len(values) // 8})", bytes(values))
        values[:] = REDUCTIONS[reduction]([np.frombuffer(part) for part in parts], axis=0).tobytes()

    def broadcast(self, contents: memoryview, root: int) -> None:
        theirs = self.from_root(bytes(contents), root)
        if len(theirs) != len(contents):
            self.fail(f"broadcast of {len(contents)} bytes here, but of {len(theirs)} on rank {root}")
        contents[:] = theirs

    def barrier(self) -> None:
        self.all_gather("barrier", b"")

    # State and files

    def save_state(self, contents: memoryview) -> None:
        if not (saved := self._current("save_state", is_for_all=False).saved):
            self.fail("save_state is for on_save_checkpoint")
        saved.append(contents)

    @contextmanager
    def _sending(self) -> Iterator[None]:
        try:
            yield
        except Error as problem:
            self.fail(str(problem))

    def write_file(self, name: str, contents: bytes | memoryview) -> None:
        with self._sending():
            _engine.send_file(name, contents, False)

    def append_file(self, name: str, contents: bytes | memoryview) -> None:
        with self._sending():
            _engine.send_file(name, contents, True)
