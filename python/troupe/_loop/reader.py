"""Reads the training data a step at a time, and brings a newcomer's loader to where the others' are.

Nothing is assumed of a sampler or a stream but that it repeats itself. So a newcomer reads again all that the
job has read, and discards it. It skips what it can: earlier epochs of PyTorch's own samplers, and all that a
stream's `state_dict` covers. A digest then shows whether it has arrived.
"""

import copy
from collections import deque
from collections.abc import Callable
from typing import Any

from ..errors import Refused
from .group import Group
from .seeds import Seeds, Use
from .source import Pass, Source

SNAPSHOT_EVERY = 16  # steps
LONG_PASS = 256  # steps, which are too many to read again

PassRecord = dict[str, Any]  # how a pass began, and how many chunks of it were read
Snapshot = tuple[int, int, Any]  # a pass's number, its chunks, and the stream's state


class Reader:
    def __init__(self, source: Source, seeds: Seeds, group: Group, batches_per_step: int) -> None:
        self.batches_per_step, self._seeds, self._group = batches_per_step, seeds, group
        self._description = source.describe()
        self._least_depth = 0
        self._take(source)

        self.passes = 0  # that have begun
        self._history: list[PassRecord] = []
        self._snapshots: list[Snapshot] = []  # the latest of this pass, after that of the one before
        self._latest_digest: Callable[[], int] = int  # of the latest chunk that had any items
        self._is_behind = False  # the loader is yet to go through the history
        self._saved_depth = 0  # the last chunks of that, among which is the step under way

        self._pass: Pass | None = None
        self._ahead: deque[tuple[int, list[Any]]] = deque()  # chunks, with their indices
        self._early_snapshot: Snapshot | None = None  # from beyond the step under way

    def _take(self, source: Source) -> None:
        self.source, loader = source, source.loader
        self._first_state = copy.deepcopy(source.stateful.state_dict()) if source.stateful else None

        # Steps that are read early, so that the loader's own workers can prefetch, and a GPU is kept fed.
        self._depth = loader.num_workers * (loader.prefetch_factor or 0) if source.is_indexed else 0
        self._depth = max(self._depth, self._group.is_on_gpu and source.may_load_ahead())

    def look_ahead(self) -> None:
        """From now on, `upcoming` shows whether a step is its pass's last."""
        self._least_depth = 1

    def replace(self, source: Source) -> None:
        """Between passes. A newcomer has got the same loader in its own time, and reads only that again."""
        self._take(source)
        self._history = self._history[-1:] if self._is_behind else []
        self._snapshots = self._snapshots if self._is_behind else []

    def steps_per_pass(self) -> int | None:
        """None if the loader has no length."""
        try:
            with self._group.loading():
                return -(-len(self.source.loader) // self.batches_per_step)
        except TypeError:
            return None

    def begin_pass(self, epoch: int) -> None:
        self._catch_up()
        record = {
            "number": self.passes,
            "epoch": epoch,
            "sampler_state": self._seeds.sampler_state,
            "generators": self.source.generator_states(),
            "chunks": 0,
        }
        self._history = [*self._history, record] if self.source.has_own_memory() else [record]
        self.passes += 1
        self._open(record)

    def resume_pass(self, epoch: int) -> None:
        """In place of begin_pass, for the one that the job is in. On other data, that begins again."""
        if self._history:
            self._catch_up()
        else:
            self.begin_pass(epoch)

    def _open(self, record: PassRecord) -> None:
        with self._group.loading():
            self.source.set_epoch(record["epoch"])
        key = self._seeds.key(Use.READING, record["number"])
        self._pass = Pass(self.source, self._seeds, self._group, key, is_first=record["number"] == 0)
        self._ahead.clear()
        self._early_snapshot = None

    def _read(self) -> None:
        assert self._pass
        index, chunk = self._pass.chunks, self._pass.read(self.batches_per_step)
        self._ahead.append((index, chunk))
        if chunk:
            self._latest_digest = self.source.begin_digest(chunk, self._group.is_on_gpu, is_unsplit=True)

    def upcoming(self, index: int) -> list[list[Any]]:
        """The items of that step of the pass, and of any after it that have been read. Empty at the end."""
        assert self._pass
        while self._pass.chunks <= index + max(self._depth, self._least_depth) and not self._pass.has_ended:
            if self.source.stateful and self._pass.chunks % SNAPSHOT_EVERY == 1:
                state = copy.deepcopy(self.source.stateful.state_dict())
                self._early_snapshot = self.passes - 1, self._pass.chunks, state
            self._read()
            self._history[-1]["chunks"] = self._pass.chunks
            self._forget_before(index)

        self._forget_before(index)
        if self._early_snapshot and self._early_snapshot[1] <= index:
            self._keep_snapshot(self._early_snapshot)
        return [chunk for _, chunk in self._ahead if chunk]

    def _forget_before(self, index: int) -> None:
        while self._ahead and self._ahead[0][0] < index:
            self._ahead.popleft()

    # Catching up

    def _keep_snapshot(self, snapshot: Snapshot) -> None:
        """A state may not say how much of its pass is left. That shows if it is of the pass before."""
        number, chunks, _ = snapshot
        earlier = [each for each in self._snapshots if each[0] < number and chunks < LONG_PASS]
        self._snapshots, self._early_snapshot = [*earlier[-1:], snapshot], None

    def state(self) -> dict[str, Any]:
        return {
            "description": self._description,
            "batches_per_step": self.batches_per_step,
            "passes": self.passes,
            "history": self._history,
            "snapshots": self._snapshots,
            "latest_digest": self._latest_digest(),
            "depth": max(self._depth, self._least_depth) + 2,
            "generators": self.source.generator_states(),
        }

    def set_state(self, saved: dict[str, Any]) -> None:
        self.batches_per_step, self.passes = saved["batches_per_step"], saved["passes"]
        self._history, self._snapshots = saved["history"], saved["snapshots"]
        latest_digest = saved["latest_digest"]
        self._latest_digest, self._is_behind = lambda: latest_digest, bool(self._history)
        self._saved_depth = saved["depth"]
        self.source.set_generator_states(saved["generators"])

    def _catch_up(self) -> None:
        if not self._is_behind:
            return
        self._is_behind = False
        expected, sampler_state, generators = (
            self._latest_digest(),
            self._seeds.sampler_state,
            self.source.generator_states(),
        )

        for start in self._starting_points():
            self._replay(start)
            if self._latest_digest() == expected:
                break
        else:
            raise Refused(
                "loader: read again from its start, it did not arrive at the job's latest batch; its data "
                "has changed, or its order is not repeatable, so seed any generator of its own"
            )

        self._seeds.sampler_state = sampler_state
        self.source.set_generator_states(generators)

    def _starting_points(self) -> list[Snapshot | None]:
        """The surest first. None is the loader as the program made it."""
        if not self.source.stateful:
            return [None]
        is_early = all(number == 0 and chunks < LONG_PASS for number, chunks, _ in self._snapshots)
        surest, *others = [None] * is_early + self._snapshots
        return [surest, (0, 0, self._first_state), *others]

    def _replay(self, start: Snapshot | None) -> None:
        number, chunks, state = start or (-1, 0, None)
        for record in self._history:
            if record["number"] < number:
                continue
            self._seeds.sampler_state = record["sampler_state"]
            self.source.set_generator_states(record["generators"])
            self._open(record)
            assert self._pass
            if record["number"] == number and self.source.stateful:
                self.source.stateful.load_state_dict(copy.deepcopy(state))
                self._pass.chunks = chunks
            while self._pass.chunks < record["chunks"]:
                self._read()
                self._forget_before(self._pass.chunks - self._saved_depth)
