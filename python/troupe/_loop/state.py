"""All that the engine moves and stores for a program, apart from its parameters: see _engine.State.

A worker that joins has this state put in place twice. The first time lets the code after `Loop()` see it. But
that code, and the code on its way to the job's position, has already had its effect on the state, as when an
epoch begins with `scheduler.step()`. So the state is put in place again when the worker arrives.
"""

import pickle
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from ..errors import Refused
from . import cuda, resuming, serialization
from .gathering import Gathering
from .gradients import Gradients
from .hooks import Hooks
from .keep import Keep, address_of
from .keep_history import KeepHistory
from .memory import view_of
from .metrics import Metrics
from .models import Modules, Parameters
from .optimizers import Optimizers
from .partitioned import as_it_lies
from .placement import Placement
from .position import Position, Record
from .reader import Reader
from .seeds import Seeds
from .state_files import StateFiles
from .tensor_states import TensorStates
from .transfers import CPU, synchronize

if TYPE_CHECKING:
    from .._engine import Array, Origin

VERSION = 1

FlatBlock = tuple[bytes, list[torch.Tensor]]  # its description and its arrays


def check_version(title: str, state: dict[str, Any], version: int) -> None:
    if state["version"] != version:
        raise Refused(f"{title} has the version {state['version']}, and this troupe reads {version}")


@dataclass
class Received:
    """What the engine has brought, in the host's memory."""

    origin: "Origin" = "start"
    packed: bytearray = field(default_factory=bytearray)
    files: StateFiles = field(default_factory=StateFiles)
    blocks: dict[int, FlatBlock] = field(default_factory=dict)
    own_keep: bytearray | None = None  # as this program made it


@dataclass
class State:
    device: torch.device
    parameters: Parameters
    placement: Placement
    gathering: Gathering
    modules: Modules
    optimizers: Optimizers
    tensor_states: TensorStates
    gradients: Gradients
    keep: Keep
    metrics: Metrics
    seeds: Seeds
    reader: Reader
    batches_per_step: int | None  # as the program gave it
    allows_other_data: bool
    replays_schedules: bool

    def __post_init__(self) -> None:
        self.position, self.record, self.keep_history = Position(), Record(), KeepHistory()
        self.hooks = Hooks()
        self.received: Received | None = Received()  # until the worker has arrived
        self._is_first_rank = False
        self._lent: list[torch.Tensor] = []  # to the engine, until its call returns
        self._parked: dict[int, FlatBlock] = {}  # on the host, until a regroup has made room on the GPU
        self._first_settings: dict[str, Any] = {}
        with self.placement.saving_state():
            self._first_settings = resuming.settings_in(self._describe())

    def scan_modules(self) -> None:
        self.modules.scan([each for each in self.keep.objects() if isinstance(each, torch.nn.Module)])

    def named_weights(self) -> dict[str, torch.Tensor]:
        """With the buffers, and a tied parameter under its first name."""
        named = (
            dict(zip(self.parameters.names, self.parameters.tensors, strict=True)) | self.modules.buffers()
        )
        return {name: each for name, each in named.items() if torch.is_tensor(each)}

    def _describe(self) -> dict[str, Any]:
        self.scan_modules()
        return {
            "version": VERSION,
            "position": self.position,
            "record": self.record.answers,
            "seeds": vars(self.seeds),
            "data": self.reader.state(),
            "buffers": self.modules.buffers(),
            "modes": self.modules.modes(),
            "requires_grad": [each.requires_grad for each in self.parameters.tensors],
            "gradients": self.gradients.left_over(),
            "may_overlap": self.gradients.may_overlap,
            "trains_frozen": self.gradients.trains_frozen,
            "optimizers": self.optimizers.replicated_state(),
            "keep": self.keep.state(),
            "keep_history": self.keep_history,
            "logged": self.metrics.settled(),
            "first_settings": self._first_settings,
        }

    # The engine's calls

    def save(self) -> tuple[list[Any], list[int]]:
        if self.received and self.received.origin != "start":
            return [self.received.packed], self.received.files.new_descriptors()
        self._is_first_rank = True
        with closing(StateFiles()) as files, self.placement.saving_state():
            callbacks = self.hooks.save(files)
            try:
                pieces = serialization.dump_pieces(self._describe() | {"callbacks": callbacks})
            except (pickle.PicklingError, AttributeError, TypeError) as problem:
                raise Refused(f"keep: all that it holds must pickle: {problem}") from problem
            return pieces, files.new_descriptors()

    def load(self, saved: bytearray, descriptors: Sequence[int], origin: "Origin") -> None:
        assert self.received
        self.received.files.close()
        self.received.files = StateFiles(descriptors)
        self.received.origin, self.received.packed = origin, saved
        if origin not in ("checkpoint", "earlier job"):
            return

        state, ours = self._unpack(CPU), self._describe()
        is_earlier_job = origin == "earlier job"
        resuming.check_data(state, ours, self.batches_per_step, self.allows_other_data and is_earlier_job)
        if is_earlier_job:
            state = self._unpack(self.device) | {key: state[key] for key in ("data", "position")}
            earlier_settings = state["first_settings"]
            resuming.take_new_settings(state, ours)
            if self.replays_schedules:
                resuming.replay_schedules(state, earlier_settings, self.keep.root)
            resuming.reopen(state)
            self.received.packed = bytearray().join(serialization.dump_pieces(state))

    def get_block(self, tensor: int) -> tuple[bytes, list["Array"]]:
        block = (self.received.blocks if self.received else self._parked).get(tensor)
        description, arrays = block or self._flatten_block(tensor)
        self._lent += arrays
        return description, [(each.data_ptr(), len(each), each.is_cpu) for each in arrays]

    def _flatten_block(self, tensor: int) -> FlatBlock:
        description, arrays = serialization.flatten(
            self.optimizers.block(tensor) | self.tensor_states.block(tensor)
        )
        return description, [*self.placement.arrays_of_block(tensor), *arrays]

    def put_block(self, tensor: int, description: bytes, arrays: Sequence["Array"]) -> None:
        views = [
            view_of(address, size, CPU if is_on_host else self.device) for address, size, is_on_host in arrays
        ]
        self._parked.pop(tensor, None)
        if self.received or not self._finds_room(tensor, (description, views)):
            on_host = self.received.blocks if self.received else self._parked
            on_host[tensor] = description, [each.to(CPU, copy=True) for each in views]
        synchronize(self.device)

    def _finds_room(self, tensor: int, block: FlatBlock) -> bool:
        try:
            self._set_block(tensor, block)
        except torch.OutOfMemoryError:
            return False
        return True

    def _set_block(self, tensor: int, block: FlatBlock) -> None:
        description, arrays = block[0], self.placement.set_block(tensor, block[1])
        self._replace_block(tensor, serialization.unflatten(description, arrays, self.device))

    def _replace_block(self, tensor: int, block: dict[Any, Any]) -> None:
        self.optimizers.set_block(tensor, block)
        self.tensor_states.set_block(tensor, block)

    def drop_block(self, tensor: int) -> None:
        (self.received.blocks if self.received else self._parked).pop(tensor, None)
        self._replace_block(tensor, {})
        self.placement.drop_block(tensor)

    def allocate(self, size: int) -> int:
        return cuda.allocate(size, self.device)

    def release(self, address: int) -> None:
        cuda.release(address)

    def trim(self) -> None:
        cuda.trim()

    def end_engine_call(self) -> None:
        """Any regroup in it has dropped the blocks that this worker no longer holds."""
        self._lent.clear()
        while self._parked:
            self._set_block(*self._parked.popitem())

    # Putting it in place

    def _unpack(self, device: torch.device) -> dict[str, Any]:
        assert self.received
        state: dict[str, Any] = serialization.loads(self.received.packed, device)
        check_version("the program's state", state, VERSION)
        return state

    def enter(self) -> Position:
        """Once the engine has joined. Returns the job's position."""
        assert self.received
        if self.received.origin == "start" and self._is_first_rank:
            self.placement.begin(is_start=True)
            return Position()

        state = self._unpack(self.device)
        position: Position = state["position"]
        if position.is_past_a_section():
            self.received.own_keep = bytearray().join(serialization.dump_pieces(self.keep.state()))
        self._put_in_place(state, is_last_time=False)
        self.record.answers, self.keep_history = state["record"], state["keep_history"]
        if self.received.origin in ("checkpoint", "earlier job") and position.place == "in step":
            self.metrics.pending += state["logged"]
        self.reader.set_state(state["data"])
        self.placement.begin(is_start=self.received.origin == "start")
        return position

    def put_keep_in_place(self) -> None:
        """Once more before the worker arrives, for objects that have been made anew."""
        self._set_keep(self._unpack(self.device)["keep"], is_last_time=False)

    def keep_weights(self, tensor: int) -> None:
        """What a parameter has now is what it gets when this worker arrives."""
        self.placement.keep(tensor)
        if self.received and (block := self.received.blocks.get(tensor)):
            for kept, now in zip(block[1], self.placement.arrays_of_block(tensor), strict=False):
                kept.copy_(now)

    def rewind_keep(self) -> None:
        """For the code between the sections that this worker passes over."""
        assert self.received
        if self.received.own_keep:
            self._set_keep(serialization.loads(self.received.own_keep, self.device), is_last_time=False)
        self.received.own_keep = None

    def arrive(self) -> None:
        assert self.received
        if self.received.origin != "start":
            self.placement.arrive()
            state = self._unpack(self.device)
            self._put_in_place(state, is_last_time=True)
            self.reader.source.set_generator_states(state["data"]["generators"])
        self.received.files.close()
        self.received = None

    def _set_keep(self, saved: Any, is_last_time: bool) -> None:
        assert self.received
        for each in self.keep.objects():  # a framework's state
            getattr(each, "note_origin", lambda _: None)(self.received.origin)
        with as_it_lies():
            here = [each for each in self.parameters.tensors if each.untyped_storage().nbytes()]
            in_use = {address_of(each) for each in [*here, *self.modules.buffers().values()]}
        self.keep.set_state(saved, in_use, is_last_time)

    def _put_in_place(self, state: dict[str, Any], is_last_time: bool) -> None:
        assert self.received
        vars(self.seeds).update(state["seeds"])
        self.scan_modules()
        self.modules.set_buffers(state["buffers"])
        self._set_keep(state["keep"], is_last_time)
        if is_last_time:
            self.modules.require_buffers(state["buffers"])

        self.modules.set_modes(state["modes"])
        for parameter, requires_grad in zip(self.parameters.tensors, state["requires_grad"], strict=True):
            parameter.requires_grad_(requires_grad)
        self.gradients.set_left_over(state["gradients"])
        self.gradients.may_overlap, self.gradients.trains_frozen = (
            state["may_overlap"],
            state["trains_frozen"],
        )

        self.optimizers.set_replicated_state(state["optimizers"])
        self.optimizers.accept_known_groups(not is_last_time)
        for tensor in range(len(self.parameters.tensors)) if is_last_time else ():
            self._replace_block(tensor, {})
        for tensor, block in self.received.blocks.items():
            self._set_block(tensor, block)
        self._first_settings = state["first_settings"]
        self.hooks.load(state["callbacks"], is_last_time)
