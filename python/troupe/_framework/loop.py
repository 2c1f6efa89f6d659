"""A Loop that a framework drives by calls, since the `for` statements are the framework's own."""

import math
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

from .. import _engine
from .._loop import serialization
from .._loop.batches import Batches
from .._loop.parts import Arguments
from .._loop.passes import Options, Outcome
from .._loop.shutdown import Shutdown
from .._loop.source import Source
from ..loop import Loop
from .changed_state import DatasetState

T = TypeVar("T")


def evaluation_only(module: torch.nn.Module, callbacks: Any) -> Arguments:
    """A Loop needs something to train, even if it takes no step."""
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1, device=device_of(module)))])
    given = Arguments(module, optimizer, [], 1, None, callbacks)
    given.stage = "validate"
    return given


def device_of(module: torch.nn.Module) -> torch.device:
    return next((each.device for each in module.parameters()), torch.device("cpu"))


class FrameworkLoop(Loop):
    def __init__(self, given: Arguments, shutdown: Shutdown, default_batches: int | None = None) -> None:
        if given.stage == "fit":
            given.keep.root["datasets"] = DatasetState(given.source.loader)
        self._join(given, shutdown, default_batches)
        self.parts, self.iteration = self._parts, self._iteration
        self.group, self.state, self.passes = self.parts.group, self.parts.state, self.parts.passes
        self.group.is_hidden = True
        self.origin = self.state.received.origin if self.state.received else "start"
        self._epochs: Generator[int, None, None] | None = None
        self._steps: Generator[int, None, None] | None = None

    # Where the job is

    @property
    def is_open(self) -> bool:
        return not self.iteration.has_ended

    @property
    def is_main(self) -> bool:
        return self.group.rank == 0 and not self.iteration.is_behind_others

    @property
    def shown_rank(self) -> int:
        """A worker that catches up is not rank 0 yet, since it repeats hooks that the job has run."""
        return 0 if self.is_main else max(1, self.group.rank)

    @property
    def has_trained(self) -> bool:
        """Whether this worker was started only to run the program's end."""
        target = self.iteration.target
        return bool(target and target.place == "end" and self.origin != "earlier job")

    @property
    def has_begun(self) -> bool:
        return self._epochs is not None

    @property
    def first_epoch(self) -> int:
        if not (target := self.iteration.target):
            return self.iteration.start[0]
        return target.epoch + (target.place == "end" and target.is_epoch_open)

    # Epochs and steps

    def begin_epoch(self, count: int | None = None) -> bool:
        """False at the job's own limits."""
        self._epochs = self._epochs or self.iteration.epochs(count)
        if next(self._epochs, None) is None:
            return False
        self._steps = self.iteration.steps(None)
        return True

    def begin_step(self) -> bool:
        """False when the data has run out, or the job must stop."""
        return self._steps is not None and next(self._steps, None) is not None

    def end_steps(self, is_epoch_whole: bool) -> None:
        """A job that resumes goes on in an epoch that is not."""
        if self._steps:
            self._steps.close()
        if is_epoch_whole:
            self.state.position.is_pass_open = False

    def end_training(self) -> None:
        """Takes the last checkpoint."""
        self.end_steps(is_epoch_whole=False)
        if self._epochs is None:
            self.begin_epoch(0)
        assert self._epochs
        self._epochs.close()
        self.iteration.close_left_section()

    def replace_loader(self, loader: Any) -> None:
        self.passes.stop_loading()
        self.state.reader.replace(Source(loader, "the training loader"))
        self.passes.batches = Batches(self.state.reader.source, self.group)

    def begin_passes(self) -> None:
        self.iteration.begin_passes(self.iteration.upcoming)

    def run_passes(self, compute: Callable[[Any], Any], options: Options) -> Outcome:
        """One inner loop, after `begin_passes`. Its gradient waits for `passes.deliver`."""
        for batch in self.iteration.run_passes(options):
            assert self.passes.current
            self.passes.current.has_one_weight = True
            self.passes.current.result = compute(batch)
        self.iteration.seed_update()
        assert self.passes.outcome
        return self.passes.outcome

    @contextmanager
    def showing_group(self) -> Iterator[None]:
        """torch.distributed covers the live workers meanwhile."""
        was_hidden, self.group.is_hidden = self.group.is_hidden, False
        try:
            yield
        finally:
            self.group.is_hidden = was_hidden

    # Events

    def record_metrics(self, metrics: dict[str, Any]) -> None:
        """Those that are numbers. Every worker has the same, so no operation is needed."""
        for name, value in () if self.iteration.is_catching_up else metrics.items():
            if isinstance(value, (int, float)) or (torch.is_tensor(value) and value.numel() == 1):
                _engine.record_metric(self.group.step, name, float(value))
                self.parts.metrics.listener(self.group.step, name, float(value))

    def record_validation(self, loss: float | None, samples: int) -> None:
        if self.iteration.is_catching_up:
            return
        _engine.record_validation(self.state.position.epoch, math.nan if loss is None else loss, samples)
        if loss is not None:
            self.parts.metrics.listener(self.group.step, "val_loss", loss)

    # Operations. A newcomer passes over them, since the state that it gets has their effects.

    def has_peers(self, operation: str) -> bool:
        if not self.is_open or self.iteration.is_behind_others:
            return False
        self.iteration.require_outside_inner_loop(operation)
        return True

    def all_gather(self, operation: str, value: T) -> list[T]:
        if not self.has_peers(operation):
            return [value]
        parts = self.group.all_gather(operation, serialization.dumps(value))
        return [serialization.loads(part, self.device) for part in parts]

    def find_main(self) -> None:
        """Before something that only rank 0 does, since that may have been lost after the last operation."""
        self.all_gather("the writing of the logs", None)

    def from_first(self, operation: str, may_give: Callable[[], bool], produce: Callable[[], T]) -> T | None:
        """What the first worker that `may_give` produces. If it is lost meanwhile, the next one does."""
        ours = b""
        while True:
            able = self.all_gather(operation, (self.group.rank, may_give()))
            giver = next((rank for rank, is_able in able if is_able), None)
            if giver is None:
                return None
            ours = ours or (serialization.dumps(produce()) if giver == self.group.rank else b"")
            if theirs := next(filter(None, self.all_gather(operation, ours)), None):
                value: T = serialization.loads(bytearray(theirs), self.device)
                return value

    def on_main(self, operation: str, action: Callable[[], T]) -> T | None:
        """Every worker gets its result."""
        return self.from_first(operation, lambda: self.is_main, action)

    def fetch(self, path: str | os.PathLike[str]) -> None:
        """Brings a file or a folder to the nodes that lack it, from one that has it."""
        root = Path(path)
        if all(self.all_gather("the loading of a checkpoint", is_here := root.exists())):
            return

        def read() -> dict[Path, bytes]:
            files: Sequence[Path] = [each for each in [root, *root.rglob("*")] if each.is_file()]
            return {each.relative_to(root): each.read_bytes() for each in files}

        files = self.from_first("the copying of a checkpoint", lambda: is_here, read) or {}
        for name, contents in () if is_here else files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            draft = (root / name).with_name(f".{os.getpid()}.draft")  # a neighbour writes the same
            draft.write_bytes(contents)
            draft.replace(root / name)
