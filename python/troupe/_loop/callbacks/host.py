"""Answers <troupe/trainer.h> under a Loop, by the same names. Plugins call it through the extension module,
and Python's callbacks through worker.py. The calls about tensors are here, and the rest in job_host.py.
"""

import ctypes
import functools
import math
import struct
import zlib
from array import array
from typing import TYPE_CHECKING

import torch

from .. import partitioned, serialization
from ..tensor_states import TYPES
from ..weights import send_weights
from .job_host import WITH_GRADIENT, JobHost
from .validation_weights import ValidationWeights

if TYPE_CHECKING:
    from ..iteration import Iteration
    from ..parts import Parts

SLICE, STATE_PART = struct.Struct("PNNIf"), struct.Struct("PPNNIfP")  # troupe_slice and troupe_state_part


class Host(JobHost):
    def __init__(self, parts: "Parts", iteration: "Iteration") -> None:
        super().__init__(parts, iteration)
        self._state, self._tensors = parts.state, parts.state.parameters.tensors
        self._indices = {name: index for index, name in enumerate(parts.state.parameters.names)}

        self.validation_weights = ValidationWeights()

        # Plugins hold on to the addresses of these.
        self._names = [name.encode() for name in self._indices]
        self._shapes = [array("Q", each.shape).tobytes() for each in self._tensors]
        self._state_parts: dict[int, bytes] = {}
        self._name_addresses = [
            ctypes.cast(ctypes.c_char_p(each), ctypes.c_void_p).value for each in self._names
        ]

    # Names and shapes

    def tensor_name(self, index: int) -> bytes | None:
        return self._names[index] if index < len(self._names) else None

    def tensor_size(self, name: str) -> int:
        return self._tensors[self._indices[name]].numel() if name in self._indices else 0

    def tensor_shape(self, name: str) -> bytes | None:
        return self._shapes[self._indices[name]] if name in self._indices else None

    def tensor_is_frozen(self, name: str) -> bool:
        return name in self._indices and not self._parameter(name).requires_grad

    def _parameter(self, name: str) -> torch.Tensor:
        if name not in self._indices:
            self.fail(f"the model has no parameter {name!r}")
        return self._tensors[self._indices[name]]

    # Parameters

    def _floats_for(self, name: str, memory: memoryview) -> torch.Tensor:
        """The plugin's memory, in the shape of that parameter."""
        parameter = self._parameter(name)
        if parameter.is_complex():
            self.fail(f"{name} is complex, so its values are not floats")
        if len(memory) != 4 * parameter.numel():
            self.fail(f"{name} has {parameter.numel()} floats, and not {len(memory) // 4}")
        return torch.frombuffer(memory, dtype=torch.float32).view(parameter.shape)

    def read_parameter(self, name: str, out: memoryview) -> None:
        self._floats_for(name, out).copy_(self._state.placement.read(self._parameter(name)))

    def _may_change_weights(self, function: str) -> bool:
        if self._current(function).hook == "on_membership_change":
            self.fail(f"this hook may not call {function}")
        return self._is_heard(function)

    def _is_starting_validation(self) -> bool:
        return bool(self.call and self.call.hook in ("on_validation_start", "on_validation_epoch_start"))

    def _refuse_others_swap(self) -> None:
        """End hooks fire in the order of start hooks, so each callback would put back the other's weights."""
        call, swapped = self._current("write_parameter"), self.progress.swapped
        if call.hook.startswith("on_validation_") and swapped and swapped[-1] not in call.tensor_states:
            self.fail(
                "write_parameter: another callback has swapped its tensor state in for this validation; use "
                "only one of the two, or let both swap"
            )

    def write_parameter(self, name: str, values: memoryview) -> None:
        floats, requests = self._floats_for(name, values), self.progress.requests
        if self._may_change_weights("write_parameter"):
            self._refuse_others_swap()
            if self._is_starting_validation():
                self.validation_weights.note_write(name, self._parameter(name))
            self._parameter(name).data.copy_(floats)
            self._state.keep_weights(self._indices[name])
            requests.written = hash((requests.written, self._indices[name], zlib.crc32(values)))

    def save_weights(self, name: str) -> None:
        """A hook that is replayed sees later weights than it did the first time."""
        if not self._current("save_weights", is_for_all=False).is_replayed:
            with self._sending():
                send_weights(name, self._state.named_weights(), self._state.placement.read)

    # Gradients

    def _require_gradient(self, function: str) -> None:
        if self._current(function).hook not in WITH_GRADIENT:
            self.fail(f"this hook may not call {function}")

    def _from_holder(self, operation: str, ours: torch.Tensor | None) -> torch.Tensor | None:
        parts = self._group.all_gather(operation, b"" if ours is None else serialization.dumps(ours))
        return next((serialization.loads(part, self._group.device) for part in parts if part), None)

    def gradient(self, name: str) -> torch.Tensor:
        """Zeros if it has none."""
        self._require_gradient("read_gradient")
        parameter, operation = self._parameter(name), self._operation(f"read_gradient ({name})")
        gradient = partitioned.current_gradient(parameter)
        if self._state.gradients.are_partitioned:
            gradient = self._from_holder(operation, gradient)
        return (torch.zeros_like(parameter) if gradient is None else gradient.detach()) / self.gradient_scale

    def read_gradient(self, name: str, out: memoryview) -> None:
        self._floats_for(name, out).copy_(self.gradient(name))

    def _take_norms(self) -> dict[str | None, float]:
        self._require_gradient("gradient_norm")
        ours = {
            index: torch.linalg.vector_norm(each, dtype=torch.promote_types(each.dtype, torch.float32))
            for index, each in partitioned.current_gradients(self._tensors).items()
        }
        found = self._state.gradients.share_norms(self._operation("gradient_norm"), ours)
        scale = float(self.gradient_scale)
        norms = {name: found.get(index, 0.0) / scale for name, index in self._indices.items()}
        return {None: math.hypot(*norms.values())} | norms

    def gradient_norm(self, name: str | None) -> float:
        call = self._current("gradient_norm")
        call.norms = call.norms or self._take_norms()
        if name is not None:
            self._parameter(name)
        return call.norms[name]

    # On the device

    def gpu_stream(self) -> int | None:
        return self._group.stream() if self._group.is_on_gpu else None

    def _slice(self, name: str, tensor: torch.Tensor | None, scale: float) -> bytes:
        if tensor is None:
            return SLICE.pack(0, 0, 0, TYPES[torch.float32], scale)
        if tensor.dtype not in TYPES:
            self.fail(f"{name} is {tensor.dtype}, and a slice is of float32, bfloat16 or float16")
        self._group.share_stream()
        return SLICE.pack(tensor.data_ptr(), 0, tensor.numel(), TYPES[tensor.dtype], scale)

    def parameter_slice(self, name: str) -> bytes:
        return self._slice(name, self._parameter(name), 1.0)

    def gradient_slice(self, name: str) -> bytes:
        self._require_gradient("gradient_slice")
        return self._slice(
            name, partitioned.current_gradient(self._parameter(name)), float(self.gradient_scale)
        )

    # Tensor state

    def _state_name(self, function: str, state: int) -> str:
        names = self._current(function, is_for_all=False).tensor_states
        if not 0 <= state < len(names):
            self.fail(f"{state} is not a tensor state that its create has declared")
        return names[state]

    def state_parts(self, state: int) -> bytes:
        name = self._state_name("state_parts", state)
        if self._current("state_parts", is_for_all=False).hook != "on_after_optimizer_step":
            self.fail("state_parts is for on_after_optimizer_step")

        self._group.share_stream()
        parts = []
        for index, values in self._state.tensor_states.held(name):
            with partitioned.as_it_lies():
                weights = self._tensors[index].data
            fields = weights.data_ptr(), 0, weights.numel(), TYPES[weights.dtype], 1.0
            parts.append(STATE_PART.pack(self._name_addresses[index], *fields, values.data_ptr()))
        if self._state_parts.get(state) != (packed := b"".join(parts)):  # an earlier answer stays valid
            self._state_parts[state] = packed
        return self._state_parts[state]

    def _meet(self, function: str) -> bool:
        """False on a worker that catches up, which does not have the job's tensor states yet."""
        operation = self._operation(function)
        self._iteration.require_outside_inner_loop(operation)
        return not self._iteration.is_catching_up and self._group.agrees(operation, 0)

    def _swap(self, name: str) -> None:
        """States that were swapped in after this one are taken out first, and put in again afterwards."""
        states, swapped = self._state.tensor_states, self.progress.swapped
        if name not in swapped:
            states.swap(name, is_back=False)
            self.progress.swapped = (*swapped, name)
            return

        at = swapped.index(name)
        for each in reversed(swapped[at:]):
            states.swap(each, is_back=True)
        for each in swapped[at + 1 :]:
            states.swap(each, is_back=False)
        self.progress.swapped = swapped[:at] + swapped[at + 1 :]

    def swap_tensor_state(self, state: int) -> None:
        name = self._state_name("swap_tensor_state", state)
        if self._may_change_weights("swap_tensor_state") and self._meet("swap_tensor_state"):
            self._swap(name)
            if self._is_starting_validation():
                self.validation_weights.note_swap(functools.partial(self._swap, name))

    def read_tensor_state(self, state: int, name: str, out: memoryview) -> None:
        states, floats = self._state.tensor_states, self._floats_for(name, out)
        key, index = self._state_name("read_tensor_state", state), self._indices[name]
        values = states.block(index).get(key)
        if self._meet(function := f"read_tensor_state ({name})") and self._group.held:
            values = self._from_holder(self._operation(function), values)
        floats.copy_(states.first_values(index, key) if values is None else values)

    def save_tensor_state(self, state: int, file: str) -> None:
        """A vote that fails may have lost the writer, so the file is written again."""
        name = self._state_name("save_tensor_state", state)
        if not self._meet("save_tensor_state"):
            return
        is_in = name in self.progress.swapped
        self._state.tensor_states.swap(name, is_back=is_in)
        while True:
            if self.rank() == 0:
                self.save_weights(file)
            if self._group.vote(self._operation("save_tensor_state"), array("d")):
                break
        self._state.tensor_states.swap(name, is_back=not is_in)
