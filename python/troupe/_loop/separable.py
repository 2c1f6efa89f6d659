"""Whether an optimizer can be partitioned: each tensor's update must depend on that tensor alone.

PyTorch's own all can. Others may not, as when they divide by the norm of the whole gradient, or draw noise.
So a copy is tried on tiny tensors, once with all of them and once with each half.
"""

import copy
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

SIDE = 4  # the most that a trial tensor has in any dimension
GRADIENT_SCALES = (1.0, 100.0, 0.01, 1.0)  # one for each step, so that any threshold is crossed


def is_standard(optimizer: Optimizer) -> bool:
    """Whether its state is where Optimizer keeps it."""
    return type(optimizer).state_dict is Optimizer.state_dict and hasattr(
        optimizer, "_optimizer_step_post_hooks"
    )


def own_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """Numbers that it keeps beside its state, such as a count of steps."""
    return {
        name: each for name, each in vars(optimizer).items() if type(each) in (bool, int, float, torch.Tensor)
    }


def shrink(tensor: torch.Tensor) -> torch.Tensor:
    corner = tensor.detach()[tuple(slice(SIDE) for _ in tensor.shape)]
    return torch.ones_like(corner, device="cpu") if corner.is_meta else corner.clone()


def tiny_copy(optimizer: Optimizer) -> tuple[Optimizer, list[torch.Tensor]]:
    originals = [each for group in optimizer.param_groups for each in group["params"]]
    copies: dict[int, Any] = {id(each): nn.Parameter(shrink(each), each.requires_grad) for each in originals}
    for parameter in originals:
        for value in optimizer.state.get(parameter, {}).values():
            if isinstance(value, torch.Tensor) and value.shape == parameter.shape:
                copies[id(value)] = shrink(value)

    twin = copies[id(optimizer)] = object.__new__(type(optimizer))
    attributes = {
        name: each for name, each in vars(optimizer).items() if name != "step" and "hooks" not in name
    }
    Optimizer.__setstate__(twin, copy.deepcopy(attributes, copies))  # which adds empty tables of hooks
    return twin, [copies[id(each)] for each in originals if each.requires_grad]


def trial(optimizer: Optimizer, share: slice) -> tuple[list[torch.Tensor], Any]:
    """Steps with gradients on that share of the tensors. Returns them, and the optimizer's own numbers."""
    twin, tensors = tiny_copy(optimizer)
    generator = torch.Generator().manual_seed(0)
    torch.manual_seed(0)
    for scale in GRADIENT_SCALES:
        gradients = [scale * torch.randn(each.shape, generator=generator) for each in tensors]
        for parameter, gradient in zip(tensors[share], gradients[share], strict=True):
            parameter.grad = gradient.to(parameter)
        twin.step()

    groups = [{key: each for key, each in group.items() if key != "params"} for group in twin.param_groups]
    shared = {key: each for key, each in twin.state.items() if not isinstance(key, torch.Tensor)}
    return tensors, repr((groups, shared, own_attributes(twin)))


def is_separable(optimizer: Optimizer) -> bool:
    if not is_standard(optimizer):
        return False
    if type(optimizer).step.__module__.startswith("torch.optim."):
        return True

    halves = slice(0, None, 2), slice(1, None, 2)
    gpus = {each.device for group in optimizer.param_groups for each in group["params"] if each.is_cuda}
    try:
        with torch.random.fork_rng(devices=gpus):
            (whole, numbers), *parts = [trial(optimizer, share) for share in (slice(None), *halves)]
    except Exception:  # it relies on every tensor's gradient, or on their real shapes
        return False
    return all(
        theirs == numbers and all(map(torch.equal, tensors[half], whole[half]))
        for half, (tensors, theirs) in zip(halves, parts, strict=True)
    )
