"""Takes each backward pass's gradients to the engine, and gives the step's back as `.grad`.

A gradient is added to the engine's buffer, times its weight, as soon as autograd has it. So `.grad` is empty
between passes, and the reduction can overlap with backward. What the program then finds in `.grad` is
PyTorch's own memory, which no regroup frees.
"""

import functools
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from .. import _engine
from ..errors import Refused
from . import partitioned, transfers
from .group import Group
from .models import Parameters
from .sums import Sums


class Unfinished(torch.Tensor):
    """Is `.grad` from step.backward to the pass's end. With None there, clipping would do nothing."""

    @staticmethod
    def __new__(cls, parameter: torch.Tensor) -> "Unfinished":
        return torch.Tensor._make_wrapper_subclass(
            cls, parameter.shape, dtype=parameter.dtype, device=parameter.device
        )

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function in (torch.ops.aten.zero_.default, torch.ops.aten._foreach_zero_.default):
            return arguments[0] if torch.is_tensor(arguments[0]) else None
        raise Refused(
            "inside `for batch in step`, .grad is not yet the step's gradient; "
            "clip or read it after the inner loop"
        )


class Gradients:
    def __init__(self, parameters: Parameters, group: Group, sums: Sums, zero_stage: int) -> None:
        self._parameters, self._tensors, self._group = parameters, parameters.tensors, group
        self.sums, self._zero_stage, self.are_partitioned = sums, zero_stage, zero_stage >= 2
        self._hooks: dict[int, Any] = {}  # on every tensor that has required a gradient
        self._unfinished = functools.cache(lambda index: Unfinished(self._tensors[index]))

        # A tensor can leave once it has had as many gradients as in any earlier pass. Later stages must not
        # keep them all even in their first, and so start by expecting one.
        self._expected = [int(self.are_partitioned)] * len(self._tensors)
        self.may_overlap = True  # never once the passes have made collectives, whose order it would disturb
        self.trains_frozen = False  # the engine has room for the gradients of tensors that began frozen

        # In an attempt at a step.
        self.used: set[int] = set()
        self.cleared: set[int] = set()  # by zero_grad, inside the inner loop
        self.has_collectives = False
        self.has_late_gradient = False  # for a tensor that had left, so the step must be made again
        self._earlier: dict[int, tuple[torch.Tensor, int]] = {}  # what .grad held before, and its version
        self._were_hidden: set[int] = set()

        # In a pass.
        self._weight: float | None = None  # while `backward` runs
        self._arrivals: dict[int, int] = {}
        self._released: set[int] = set()
        self._overlaps = self._has_begun_backward = self._is_torn = False

    def close(self) -> None:
        for hook in self._hooks.values():
            hook.remove()
        partitioned.reveal(self._tensors)

    # An attempt

    def begin_attempt(self) -> None:
        """At a boundary."""
        self.sums.begin_attempt()
        self._hook_trained()

        self.trains_frozen |= self.wants_frozen()
        if self.trains_frozen:
            _engine.unfreeze()

        self.used, self.has_late_gradient, self.has_collectives = set(), False, False
        for index in self._hooks if self.are_partitioned else ():
            if partitioned.is_hidden(self._tensors[index]):
                self._were_hidden.add(index)
            else:
                self._tensors[index].grad = None  # zero_grad may have left zeros, on its holders alone
        found = ((index, partitioned.gradient_of(self._tensors[index])) for index in self._hooks)
        self._earlier = {index: (each, each._version) for index, each in found if each is not None}

    def _hook_trained(self) -> None:
        for index, parameter in enumerate(self._tensors):
            if parameter.requires_grad and index not in self._hooks:
                self._hooks[index] = parameter.register_post_accumulate_grad_hook(  # type: ignore[no-untyped-call]
                    functools.partial(self._take, index)
                )

    def wants_frozen(self) -> bool:
        were_frozen = self._parameters.were_frozen
        return any(were_frozen[index] for index in self._hooks)

    def begin_pass(self, is_round_full: bool) -> None:
        self._arrivals, self._released = {}, set()
        self._overlaps = (self.may_overlap and is_round_full) or not self.sums.has_fixed_order
        self._has_begun_backward = self._is_torn = False

    def backward(self, run: Callable[[], None], weight: float) -> None:
        self._check_untouched()
        self._hook_trained()
        for index in self._earlier:
            partitioned.set_gradient(self._tensors[index], None)

        self._weight, self._has_begun_backward, was_torn = weight, True, self._is_torn
        try:
            self._is_torn = True
            run()
            self._is_torn = was_torn
        finally:
            self._weight = None
            for index in self._arrivals:
                partitioned.set_gradient(self._tensors[index], self._unfinished(index))
            for index, (gradient, _) in self._earlier.items():
                partitioned.set_gradient(self._tensors[index], gradient)

    def end_pass(self) -> None:
        if self._is_torn and self._arrivals:
            raise Refused(
                "step.backward raised after it had added part of a gradient, so the step cannot go on"
            )
        self._check_untouched()
        self.cleared |= {
            index for index in self._were_hidden if not partitioned.is_hidden(self._tensors[index])
        }
        for index, count in self._arrivals.items():
            self._expected[index] = max(self._expected[index], count)

    def abandon_pass(self) -> None:
        for parameter in self._tensors:
            if type(partitioned.gradient_of(parameter)) is Unfinished:
                partitioned.set_gradient(parameter, None)

    @property
    def is_in_backward(self) -> bool:
        return self._weight is not None

    def before_collective(self, weight: float | None) -> None:
        """Every worker must have queued the same reductions by then, which is none or all.

        From here on, a backward pass carries the others' losses too, and so has `weight` even if it had none.
        """
        if weight and self.is_in_backward:
            self._weight = weight
        if not self.sums.has_fixed_order:
            return
        if self._overlaps and self._has_begun_backward:
            for index in range(len(self._tensors)):
                self._release(index)
        self._overlaps, self.has_collectives = False, True

    def _check_untouched(self) -> None:
        """Inside the inner loop, the program may only clear `.grad`."""
        touched = {}
        for index in self._hooks:
            gradient, earlier = partitioned.gradient_of(self._tensors[index]), self._earlier.get(index)
            if earlier is None and gradient is None:
                continue
            if type(gradient) is Unfinished:
                partitioned.set_gradient(self._tensors[index], None)
                continue
            if earlier and gradient is earlier[0] and gradient._version == earlier[1]:
                continue
            touched[index] = gradient is not None and transfers.download(gradient.any())

        if any(map(torch.is_tensor, touched.values())):
            transfers.wait()
        for index, has_values in touched.items():
            if has_values:
                raise Refused(
                    f"{self._parameters.names[index]} got a gradient that covers only this worker's batch; "
                    "call step.backward(loss) in place of loss.backward()"
                )
            self._tensors[index].grad = None
            self._earlier.pop(index, None)
            self.cleared.add(index)

    # From autograd to the engine

    def _take(self, index: int, parameter: torch.Tensor) -> None:
        gradient = partitioned.gradient_of(parameter)
        if self._weight is None or gradient is None:
            return
        partitioned.set_gradient(parameter, None)
        if gradient.layout != torch.strided:
            raise Refused(
                f"{self._parameters.names[index]} has a sparse gradient, which Loop does not reduce; "
                "make its embedding with sparse=False"
            )

        self._group.share_stream()  # autograd runs this on the stream of the tensor's forward pass
        arrivals = self._arrivals[index] = self._arrivals.get(index, 0) + 1
        if index in self._released or (self._parameters.were_frozen[index] and not self.trains_frozen):
            self.has_late_gradient = True
        elif self._weight > 0 and self.sums.add(index, gradient.detach(), self._weight):
            self.used.add(index)
        if self._overlaps and arrivals == self._expected[index]:
            self._release(index)

    def _release(self, index: int) -> None:
        self._released.add(index)
        self.sums.release(index)

    # From the engine to the program

    def deliver(
        self, used: Sequence[float], cleared: Sequence[float], total_weight: float, may_lend: bool
    ) -> None:
        """After the step's vote. As in one process, it adds to a gradient that has not been cleared.

        With `may_lend`, `.grad` may be the engine's memory, which is for one update to read.
        """
        self._group.share_stream()
        for index, parameter in enumerate(self._tensors):
            if cleared[index]:
                parameter.grad = None
            if not used[index]:
                if partitioned.is_hidden(parameter):
                    partitioned.hide(parameter, None, is_stale=True)
                continue

            mean = self.sums.mean(index, total_weight, may_lend)
            if self.are_partitioned:
                partitioned.hide(parameter, mean, is_stale=partitioned.is_hidden(parameter))
            elif parameter.grad is None:
                parameter.grad = mean
            elif mean is not None:
                parameter.grad.detach().add_(mean)
        self._earlier, self._were_hidden, self.cleared = {}, set(), set()

    def deliver_zeros(self) -> None:
        """For the code after an inner loop that a newcomer passes over, whose effects are then undone."""
        for parameter in self._tensors if self._zero_stage < 3 else ():
            if parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter)

    def left_over(self) -> dict[int, torch.Tensor]:
        """What the next step would add to, which a newcomer needs."""
        found = {} if self.are_partitioned else dict(enumerate(each.grad for each in self._tensors))
        return {index: each.detach() for index, each in found.items() if each is not None}

    def set_left_over(self, saved: dict[int, torch.Tensor]) -> None:
        for index, parameter in enumerate(self._tensors):
            is_left = index in saved and not self.are_partitioned
            parameter.grad = saved[index].to(parameter.device) if is_left else None

    def share_norms(self, operation: str, ours: dict[int, torch.Tensor]) -> dict[int, float]:
        """Those of every tensor that has a gradient on any worker. From stage 2 it is an operation."""
        norms = dict(zip(ours, torch.stack(list(ours.values())).tolist() if ours else (), strict=True))
        for part in self._group.all_gather(operation, pickle.dumps(norms)) if self.are_partitioned else ():
            norms |= pickle.loads(part)
        return norms

    def clip_norm(
        self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float
    ) -> torch.Tensor:
        """torch's clip_grad_norm_, with each tensor's norm from a worker that has its gradient."""
        tensors = list(parameters)
        if not self.are_partitioned:
            return torch.nn.utils.clip_grad_norm_(tensors, max_norm, norm_type)

        ours = partitioned.current_gradients(tensors)
        by_index = self.share_norms(
            "loop.clip_grad_norm_",
            {index: torch.linalg.vector_norm(each, norm_type) for index, each in ours.items()},
        )
        in_order = torch.tensor([norm for _, norm in sorted(by_index.items())], device=transfers.CPU)
        in_order = transfers.upload(in_order, self._group.device)
        total: torch.Tensor = torch.linalg.vector_norm(in_order, norm_type) if by_index else torch.tensor(0.0)
        factor = (max_norm / (total + 1e-6)).clamp(max=1)
        for gradient in ours.values():
            gradient.mul_(factor)
        return total

    def clip_value(self, limit: float) -> None:
        for parameter in self._tensors:
            if (gradient := partitioned.current_gradient(parameter)) is not None:
                gradient.clamp_(-limit, limit)
