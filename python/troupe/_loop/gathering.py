"""Gives the passes of stage 3 their parameters, a block at a time, and sends their gradients on.

A program may run its blocks in any order, and not the same ones on every worker. So whenever a worker comes
to a block, all take part in a round. Each says what it needs now, what it expects to need next, and which
gradients it has finished. From that, all start the same transfers. A worker that has nothing left to compute
takes part in rounds until none has.
"""

import dataclasses
import pickle
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import _engine
from .blocks import Block
from .group import Group
from .holder_sums import HolderSums, Report
from .memory import checksums
from .replicas import is_check_due, require_alike
from .saved_tensors import address_of_storage, saving_places
from .sharded import ShardedPlacement

FORWARD, BACKWARD = 1, -1


class Request(NamedTuple):
    now: list[int]
    next: list[int]
    is_waiting: bool
    gradients: Report


# Hooks are plain functions, so that a copy or a pickle of the model takes nothing of the Loop with it.
BLOCKS: "weakref.WeakKeyDictionary[nn.Module, tuple[BlockGathering, int]]" = weakref.WeakKeyDictionary()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def before_block(module: nn.Module, _: Any) -> None:
    if found := BLOCKS.get(module):
        found[0].before_block(found[1])


@torch.compiler.disable  # type: ignore[untyped-decorator]
def after_block(module: nn.Module, _: Any, outputs: Any) -> None:
    if found := BLOCKS.get(module):
        found[0].after_block(found[1], outputs)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """With the bases of views, since a later change in place takes a view out of the graph."""
    if isinstance(value, torch.Tensor):
        yield from (each for each in (value, value._base) if each is not None)
    elif isinstance(value, (list, tuple)):
        for each in value:
            yield from tensors_in(each)
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif dataclasses.is_dataclass(value):
        yield from tensors_in(vars(value))


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


class Gathering:
    """This class serves the stages below 3, whose passes have every parameter."""

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Around the passes of a step, or of a `map`. They end with `serve`."""
        yield

    def serve(self) -> None:
        """Before any other collective of that attempt."""

    def close(self) -> None:
        pass


class BlockGathering(Gathering):
    def __init__(
        self, blocks: list[Block], placement: ShardedPlacement, sums: HolderSums, group: Group
    ) -> None:
        self._placement, self._shards, self._sums, self._group = placement, placement.shards, sums, group
        self._blocks = [each.tensors for each in blocks]
        self._block_of = {tensor: index for index, each in enumerate(self._blocks) for tensor in each}
        self._outside = set(range(placement.count)).difference(self._block_of)
        self._hooks = []
        for index, block in enumerate(blocks):
            for module in block.modules:
                BLOCKS[module] = self, index
                self._hooks.append(module.register_forward_pre_hook(before_block, prepend=True))
                self._hooks.append(module.register_forward_hook(after_block))
        self._attempts = 0

        # In an attempt.
        self._current: tuple[int, int] | None = None  # a block, and the direction
        self._first_node = 0  # of autograd's, that the current block has made
        self._present: set[int] = set()  # of the tensors that this worker does not hold; some are arriving
        self._arriving: list[int] = []
        self._kept: set[int] = set()  # until the attempt's end
        self._by_storage: dict[int, int] = {}  # those that have been present
        self._ticket = 0

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        BLOCKS.clear()

    # An attempt

    @contextmanager
    def attempt(self) -> Iterator[None]:
        self._placement.serve_newcomers()
        aliased = self._placement.release()
        self._kept, self._present, self._by_storage, self._current = set(), set(), {}, None
        self._attempts += 1
        before = self._checksums() if is_check_due(self._attempts) else None
        self._placement.gather_for_pass = self._keep
        try:
            self._keep(sorted(self._outside | aliased), self._tensors_of(0))
            with saving_places(self._find_saved, self._gather_saved):
                yield
        finally:
            self._placement.gather_for_pass = None
            if _engine.is_attached():
                self._complete()

        self._kept.clear()
        self._release_all_but(())
        self._placement.release()
        if before is not None and (after := self._checksums()) is not None:
            require_alike(torch.equal(before, after))

    def _checksums(self) -> torch.Tensor | None:
        """A pass must not change a weight, since that would last only if its worker held it."""
        held = [self._shards.values(each) for each in range(self._placement.count) if self._group.holds(each)]
        return checksums(held) if held else None

    def serve(self) -> None:
        while not self._round(is_waiting=True):
            pass
        self._complete()

    # Blocks

    def _tensors_of(self, block: int) -> list[int]:
        return self._blocks[block] if 0 <= block < len(self._blocks) else []

    def _keep(self, tensors: list[int], upcoming: Iterable[int] = ()) -> None:
        """For those that are used outside their block, where nothing says when that use ends."""
        self._kept.update(tensors)
        self._round(tensors, upcoming)
        self._placement.unguard(tensors)

    def _guard_current(self) -> None:
        if self._current:
            self._placement.guard(each for each in self._blocks[self._current[0]] if each not in self._kept)

    def _release_all_but(self, needed: Iterable[int]) -> None:
        unneeded = self._present.difference(self._kept, needed)
        self._present -= {each for each in unneeded if self._shards.free_unless_aliased(each)}

    def _enter(self, block: int, direction: int) -> None:
        if not self._placement.gather_for_pass:  # then each use is a read
            return
        if self._current != (block, direction):
            self._guard_current()
            self._current, upcoming = (block, direction), self._tensors_of(block + direction)
            self._complete()
            self._release_all_but([*self._blocks[block], *upcoming])
            self._round(self._blocks[block], upcoming)
        self._placement.unguard(self._blocks[block])

    def before_block(self, block: int) -> None:
        """In backward, activation checkpointing runs it again."""
        self._enter(block, BACKWARD if is_in_backward() else FORWARD)
        self._first_node = torch._C._autograd._get_sequence_nr()

    def after_block(self, block: int, outputs: Any) -> None:
        if not self._placement.gather_for_pass:
            return
        if not is_in_backward():
            self._guard_current()
        for node in {each.grad_fn for each in tensors_in(outputs)}:
            if node and node._sequence_nr() >= self._first_node:  # and not an input that it has passed on
                node.register_prehook(lambda _: self._enter(block, BACKWARD))

    def _find_saved(self, storage: int) -> int | None:
        tensor = self._by_storage.get(storage)
        return None if tensor in self._kept else tensor

    def _gather_saved(self, tensor: int) -> torch.Tensor:
        self._enter(self._block_of[tensor], BACKWARD)
        return self._placement.values(tensor)

    # Rounds

    def _complete(self) -> None:
        """What the latest round has started."""
        _engine.wait_for(self._ticket)
        if self._arriving and _engine.has_failed_attempt():
            self._shards.fill_with_stand_in(self._arriving)
        self._ticket, self._arriving = 0, []
        self._sums.complete()

    def _lacking(self, tensors: Iterable[int]) -> list[int]:
        lacking = [each for each in tensors if not (each in self._present or self._group.holds(each))]
        self._present.update(lacking)
        self._by_storage |= {address_of_storage(self._shards.values(each)): each for each in lacking}
        self._arriving += lacking
        return lacking

    def _round(self, now: Iterable[int] = (), upcoming: Iterable[int] = (), is_waiting: bool = False) -> bool:
        """It waits for the tensors that are needed now. Returns whether the rounds are over."""
        self._complete()
        ours = Request(self._lacking(now), self._lacking(upcoming), is_waiting, self._sums.report())
        parts = _engine.all_gather("the gathering of a block", pickle.dumps(tuple(ours)))
        if _engine.has_failed_attempt():
            self._complete()
            return True

        requests = [Request(*pickle.loads(part)) for part in parts]
        urgent = self._shards.start_transfers([each.now for each in requests])
        self._ticket = self._shards.start_transfers([each.next for each in requests]) or urgent
        self._sums.start([each.gradients for each in requests])
        if ours.now:
            _engine.wait_for(urgent)
            if _engine.has_failed_attempt():
                self._complete()
        return all(each.is_waiting for each in requests)
