"""The program's optimizers, with their state partitioned by whole tensors.

Each worker runs the program's own `optimizer.step()`, with no gradient on the tensors whose state it does not
hold. The step's last hook then gathers those tensors from their holders.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from ..errors import Refused
from . import partitioned, serialization
from .group import Group
from .held_state import HeldState, refuse
from .keep import merge
from .models import Parameters
from .placement import Placement
from .separable import is_separable, is_standard, own_attributes

Block = dict[int, dict[str, Any]]  # one tensor's state, by optimizer


def check_optimizer(optimizer: Any) -> None:
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise Refused(f"optimizer: expected a torch.optim.Optimizer or a list of them, found a {name}")
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise Refused(
            f"{name} needs a closure, which would see only one worker's batch; use another optimizer"
        )
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise Refused(
            f"{name} needs sparse gradients, which Loop does not reduce; use Adam, and sparse=False"
        )


def parameters_of(*optimizers: Optimizer) -> list[torch.Tensor]:
    return [each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]]


def add_group_if_new(optimizer: Optimizer, param_group: dict[str, Any]) -> None:
    given = param_group["params"]
    tensors = [given] if torch.is_tensor(given) else list(given)
    known = set(parameters_of(optimizer))
    if not known.issuperset(each[1] if isinstance(each, tuple) else each for each in tensors):
        type(optimizer).add_param_group(optimizer, param_group | {"params": tensors})


def find_inseparable(optimizers: Sequence[Optimizer]) -> Optimizer | None:
    return next((each for each in optimizers if not is_separable(each)), None)


class Optimizers:
    def __init__(
        self, optimizers: Sequence[Optimizer], parameters: Parameters, placement: Placement, group: Group
    ) -> None:
        self._placement = placement
        self.all, self._parameters, self._group = optimizers, parameters, group
        self._standard = {index: each for index, each in enumerate(optimizers) if is_standard(each)}
        self._hooks: list[Any] = []
        self._steps_under_way: list[ExitStack] = []  # a subclass's step may call its base's
        self._checked_count = 0
        self._may_show_state = False

    def install(self, may_be_partitioned: bool, may_communicate: Callable[[Optimizer], bool]) -> None:
        """`may_communicate` raises where no step may be taken, and is false on a worker that catches up."""
        self._may_communicate = may_communicate
        for optimizer in self.all:
            if not hasattr(optimizer, "_optimizer_step_post_hooks"):  # a wrapper, which is never partitioned
                continue
            self._hooks.append(optimizer.register_step_pre_hook(self._before_step))
            self._hooks.append(optimizer.register_step_post_hook(self._after_step))
            after: Any = optimizer._optimizer_step_post_hooks  # the program's own must see whole weights
            after.move_to_end(self._hooks[-1].id, last=False)
            if may_be_partitioned:
                self._hooks.append(optimizer.register_state_dict_pre_hook(self._before_state_dict))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.accept_known_groups(False)

    def accept_known_groups(self, is_catching_up: bool) -> None:
        """A worker that catches up already has the job's groups, which its program may go on to add."""
        for optimizer in self._standard.values():
            vars(optimizer).pop("add_param_group", None)
            if is_catching_up:
                vars(optimizer)["add_param_group"] = functools.partial(add_group_if_new, optimizer)

    def check_groups(self) -> None:
        optimized = parameters_of(*self.all)
        if len(optimized) != self._checked_count and not self._parameters.known.issuperset(optimized):
            raise Refused(
                "the optimizer has a parameter that the Loop does not know; "
                "make it part of the model before you make the Loop, frozen if need be"
            )
        self._checked_count = len(optimized)

    # A step

    def _before_step(
        self, optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> None:
        stack = ExitStack()
        if not self._steps_under_way:
            if any(map(callable, [*arguments[1:], *keywords.values()])):
                raise Refused("optimizer.step was given a closure, which would see only one worker's batch")
            if self._may_communicate(optimizer):
                self.check_groups()
                stack.enter_context(self._stepping(optimizer))
        self._steps_under_way.append(stack)

    def _after_step(self, *_: Any) -> None:
        self._steps_under_way.pop().close()

    def require_no_step_under_way(self) -> None:
        if self._steps_under_way and self._group.most > 1:
            raise Refused(
                "optimizer.step() raised, and may have updated some tensors, so the job cannot go on"
            )
        while self._steps_under_way:
            self._after_step()

    @contextmanager
    def _stepping(self, optimizer: Optimizer) -> Iterator[None]:
        held, indices, tensors = self._group.held, self._parameters.indices, parameters_of(optimizer)
        with self._placement.updating("optimizer.step()"), partitioned.revealed(tensors):
            elsewhere = (
                [each for each in tensors if each in indices and not held[indices[each]]] if held else []
            )
            gradients = [each.grad for each in elsewhere]
            for parameter in elsewhere:
                parameter.grad = None
            yield
            for parameter, gradient in zip(elsewhere, gradients, strict=True):
                parameter.grad = gradient
                optimizer.state.pop(parameter, None)  # load_state_dict gives every worker all of it
            if held and not isinstance(optimizer.state, HeldState):
                optimizer.state = HeldState(optimizer.state, self._is_elsewhere)

    # Their state

    def block(self, tensor: int) -> Block:
        parameter = self._parameters.tensors[tensor]
        return {
            index: each.state[parameter]
            for index, each in self._standard.items()
            if dict.__contains__(each.state, parameter)
        }

    def set_block(self, tensor: int, block: Block) -> None:
        parameter = self._parameters.tensors[tensor]
        for index, optimizer in self._standard.items():
            optimizer.state.pop(parameter, None)
            if index in block:
                optimizer.state[parameter] = {  # a job on the CPU may have stored it
                    key: each.to(parameter.device) if torch.is_tensor(each) and each.dim() else each
                    for key, each in block[index].items()
                }

    def _before_state_dict(self, _: Optimizer) -> None:
        if not self._may_show_state:
            refuse("optimizer.state_dict()")

    def _is_elsewhere(self, key: Any) -> bool:
        held, index = self._group.held, self._parameters.indices.get(key)
        return bool(held and index is not None and not held[index] and not self._steps_under_way)

    def whole_state_dict(
        self, optimizer: Optimizer, all_gather: Callable[[bytes], list[bytearray]]
    ) -> dict[str, Any]:
        """The tensors that other workers hold arrive on the host."""
        self._may_show_state = True
        try:
            whole = optimizer.state_dict()
        finally:
            self._may_show_state = False

        if self._group.held:
            for part in all_gather(serialization.dumps(whole["state"])):
                whole["state"] = serialization.loads(part, torch.device("cpu")) | whole["state"]
            whole["state"] = dict(sorted(whole["state"].items()))
        return whole

    def replicated_state(self) -> list[dict[str, Any]]:
        """All but the blocks."""
        return [
            self._describe(each) if index in self._standard else {"state_dict": each.state_dict()}
            for index, each in enumerate(self.all)
        ]

    def _describe(self, optimizer: Optimizer) -> dict[str, Any]:
        indices = self._parameters.indices
        return {
            "param_groups": [
                group | {"params": [indices[each] for each in group["params"] if each in indices]}
                for group in optimizer.param_groups
            ],
            "attributes": own_attributes(optimizer),
            "state": {
                key: each for key, each in optimizer.state.items() if not isinstance(key, torch.Tensor)
            },
        }

    def set_replicated_state(self, saved: list[dict[str, Any]]) -> None:
        for optimizer, state in zip(self.all, saved, strict=True):
            if "state_dict" in state:
                optimizer.load_state_dict(state["state_dict"])
            else:
                self._set_groups(optimizer, state["param_groups"])
                vars(optimizer).update(state["attributes"])
                optimizer.state.update(state["state"])

    def _set_groups(self, optimizer: Optimizer, saved: list[dict[str, Any]]) -> None:
        """In place, since the program may hold a group, or a rate that is a tensor."""
        groups, tensors = optimizer.param_groups, self._parameters.tensors
        groups[len(saved) :] = []
        groups.extend({"params": []} for _ in saved[len(groups) :])
        for group, theirs in zip(groups, saved, strict=True):
            indices = theirs.pop("params")
            if indices != [
                self._parameters.indices[each] for each in group["params"] if each in self._parameters.indices
            ]:
                group["params"] = [tensors[index] for index in indices]
            group.update({key: merge(group.get(key), value) for key, value in theirs.items()})

    def rate(self) -> float:
        rate = self.all[0].param_groups[0].get("lr")
        return float("nan") if rate is None else float(rate)

    def settings(self) -> list[Any]:
        """What the workers must agree on."""
        return [
            value
            for each in self.all
            for group in each.param_groups
            for key, value in group.items()
            if key != "params"
        ]
