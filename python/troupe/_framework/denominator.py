"""Finds how many things a loss is the mean of, from its autograd graph.

A mean over unmasked tokens, or with class weights, must weigh as much as those do, and not as its samples.
"""

from typing import Any

import torch

MEAN = 1  # as PyTorch numbers its reductions
WEIGHTED_MEANS = ("NllLossBackward0", "NllLoss2DBackward0")
SUMS = ("SumBackward0", "DotBackward0")
SELECTIONS = ("IndexBackward0", "MaskedSelectBackward0")
ON_SCALARS = ("Add", "Sub", "Mul", "Div", "Neg", "ToCopy", "Clone", "Squeeze", "View")


def inputs_of(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions if each is not None]


def own_denominator(node: Any) -> float | None:
    name, first = node.name(), next((each.name() for each in inputs_of(node)), "")
    if name in WEIGHTED_MEANS and node._saved_reduction == MEAN:
        return float(node._saved_total_weight)
    if name == "MeanBackward0" and first in SELECTIONS:
        return float(node._saved_self_sym_numel)
    if name == "DivBackward0" and first in SUMS and len(inputs_of(node)) == 1:
        divisor = node._saved_other  # a Python number, as in `/ len(x)`, may also be a mere scale
        return abs(float(divisor)) if torch.is_tensor(divisor) and not is_python_number(divisor) else None
    return None


def is_python_number(tensor: torch.Tensor) -> bool:
    """Autograd saves it as a tensor that takes no part in type promotion."""
    small = torch.zeros((), dtype=torch.float16)
    return tensor.dtype == torch.float64 and torch.result_type(tensor, small) == small.dtype


def denominator(loss: Any) -> float | None:
    """That of its first term which has one. It must be asked before the backward pass frees the graph."""
    waiting = [loss.grad_fn] if torch.is_tensor(loss) and loss.grad_fn and loss.numel() == 1 else []
    for node in waiting:  # which grows
        try:
            if (found := own_denominator(node)) is not None:
                return found
        except RuntimeError:  # what it saved has been freed, or has several elements
            continue
        if node.name().startswith(ON_SCALARS) and len(waiting) < 64:
            waiting += inputs_of(node)
    return None
