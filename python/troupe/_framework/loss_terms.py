"""Finds the terms of a loss in its autograd graph, and what each has been divided by.

A mean over unmasked tokens must weigh as much as those do, and not as its samples. A sum is no mean at all.
The graph must be read before the backward pass frees it.
"""

import itertools
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from .counts import Counts

MEAN, SUM = 1, 2  # as PyTorch numbers its reductions
WEIGHTED_MEANS = ("NllLossBackward0", "NllLoss2DBackward0")
ELEMENTWISE_LOSSES = ("MseLoss", "BinaryCrossEntropy", "SmoothL1Loss", "HuberLoss", "SoftMarginLoss")
SUMS = ("SumBackward0", "DotBackward0")
SELECTIONS = ("IndexBackward0", "MaskedSelectBackward0")
ADDITIONS = ("Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "Squeeze", "View")
SCALINGS = ("Mul", "Div")
MOST_NODES = 64


class Kind(IntEnum):
    """In the order in which they decide a pass's weight."""

    COUNTED = 1  # a mean over things that the graph has counted
    SUM = 2
    SIZE = 3  # a mean over a tensor's size or a Python number, which may be a constant and no count
    PER_SAMPLE = 4
    UNKNOWN = 5  # such as a penalty on the weights, or what a compiled function returns


class Divisor(NamedTuple):
    kind: Kind
    things: float  # the batch's samples, if it has no count of its own


class Term(NamedTuple):
    divisor: Divisor
    parent: Any  # the node that adds it to the others, if there are any
    slot: int  # among that node's inputs


def shares_of(divisors: Sequence[Divisor], samples: Sequence[float]) -> list[float]:
    """What to multiply a term of each batch by, so that they add up to that of all the batches together."""
    if divisors[0].kind == Kind.SUM:
        return [1.0] * len(divisors)
    counts: Sequence[float] = [each.things for each in divisors]
    if divisors[0].kind == Kind.SIZE and len(set(counts)) == 1:
        counts = samples
    total = sum(counts)
    return [each / total if total else 0.0 for each in counts]


def inputs_of(node: Any) -> list[tuple[int, Any]]:
    return [(slot, each) for slot, (each, _) in enumerate(node.next_functions) if each is not None]


def reduction_of(node: Any) -> int | None:
    """Of one of PyTorch's loss functions."""
    return getattr(node, "_saved_reduction", None)


def is_python_number(divisor: Any) -> bool:
    """Autograd may save it as a tensor that takes no part in type promotion."""
    small = torch.zeros((), dtype=torch.float16 if torch.is_floating_point(divisor) else torch.int8)
    return divisor.dtype != small.dtype == torch.result_type(divisor, small)


def own_divisor(node: Any, samples: int, counts: Counts) -> Divisor | None:
    name, inputs = node.name(), [each for _, each in inputs_of(node)]
    if name in WEIGHTED_MEANS and reduction_of(node) == MEAN:
        return Divisor(Kind.COUNTED, counts.of_targets(node))
    if name == "MeanBackward0":
        return Divisor(
            Kind.COUNTED if inputs[0].name() in SELECTIONS else Kind.SIZE, node._saved_self_sym_numel
        )
    if reduction_of(node) == MEAN and name.startswith(ELEMENTWISE_LOSSES):
        return Divisor(Kind.SIZE, node._saved_self.numel())
    if name.startswith("MeanBackward") or reduction_of(node) == MEAN:
        return Divisor(Kind.PER_SAMPLE, samples)
    if name.startswith("Div") and [slot for slot, _ in inputs_of(node)] == [0] and is_total(inputs[0]):
        divisor = node._saved_other
        is_number = not torch.is_tensor(divisor) or is_python_number(divisor)
        return Divisor(Kind.SIZE if is_number else Kind.COUNTED, abs(counts.of_divisor(divisor)))
    return None


def is_total(node: Any) -> bool:
    """Whether it is made of sums alone."""
    waiting = [node]
    for each in itertools.islice(waiting, MOST_NODES):  # which grows
        if each.name() in SUMS or reduction_of(each) == SUM:
            continue
        if not each.name().startswith((*ADDITIONS, "Mul")):
            return False
        waiting += [inner for _, inner in inputs_of(each)]
    return True


def inner_divisor(node: Any, samples: int, counts: Counts) -> Divisor:
    """Of a product of scalars, as of a loss and its learnt weight."""
    waiting = [node]
    for each in waiting:  # which grows
        if found := own_divisor(each, samples, counts):
            return found
        if each.name().startswith((*ADDITIONS, *SCALINGS)) and len(waiting) < MOST_NODES:
            waiting += [inner for _, inner in inputs_of(each)]
    return Divisor(Kind.UNKNOWN, samples)


def summands(root: Any, samples: int, counts: Counts) -> Iterator[tuple[Term, Any, str]]:
    """Each with its node, and the names of the nodes that scale it."""
    waiting = [(root, None, 0, "")]
    for node, parent, slot, scalings in waiting:  # which grows
        name, inputs, found = node.name(), inputs_of(node), own_divisor(node, samples, counts)
        is_scaling = name.startswith(SCALINGS) and len(inputs) == 1
        if not found and (is_scaling or name.startswith(ADDITIONS)) and len(waiting) < MOST_NODES:
            waiting += [(each, node, index, scalings + name * is_scaling) for index, each in inputs]
        else:
            yield Term(found or inner_divisor(node, samples, counts), parent, slot), node, scalings


def terms_of(root: Any, samples: int, counts: Counts) -> list[Term]:
    """`root` is the loss's grad_fn. There is at least one term.

    Only a plain `reduction="sum"` shows that the program means to sum over its batch. Beside one, so does any
    other sum with a row for each sample.
    """
    found = list(summands(root, samples, counts)) if root else []
    has_sum = any(reduction_of(node) == SUM and not scalings for _, node, scalings in found)

    def is_sum(node: Any, scalings: str) -> bool:
        is_of_rows = node.name() == SUMS[0] and node._saved_self_sym_sizes[:1] == (samples,)
        return has_sum and "Div" not in scalings and (reduction_of(node) == SUM or is_of_rows)

    summed = Divisor(Kind.SUM, samples)
    terms = [term._replace(divisor=summed) if is_sum(*rest) else term for term, *rest in found]
    return terms or [Term(Divisor(Kind.UNKNOWN, samples), None, 0)]


def main_divisor(terms: Sequence[Term]) -> Divisor:
    return min((each.divisor for each in terms), key=lambda each: each.kind)


def divisor_of(value: Any, samples: int, counts: Counts) -> Divisor | None:
    """Of something that a step logs, if that has a graph."""
    if not (torch.is_tensor(value) and value.grad_fn and value.numel() == 1):
        return None
    try:
        return main_divisor(terms_of(value.grad_fn, samples, counts))
    except RuntimeError:  # a backward pass has freed it
        return None
