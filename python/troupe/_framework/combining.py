"""Makes one large batch of several, and its outputs of theirs."""

import copy
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch

from .._loop.batches import map_tensors
from .._loop.source import Counted
from .._loop.transfers import is_on_gpu


class Mismatch(Exception):
    """The values differ in form."""


def is_column(value: Any) -> bool:
    """A list of samples that were not collated, such as file names."""
    return isinstance(value, (list, tuple)) and all(isinstance(each, (str, Real)) for each in value)


def zip_leaves(combine: Callable[[list[Any]], Any], values: Sequence[Any]) -> Any:
    """A value of their common form."""
    first = values[0]
    if isinstance(first, Mapping):
        if any(not isinstance(each, Mapping) or each.keys() != first.keys() for each in values):
            raise Mismatch
        result: Any = copy.copy(first)
        for key in first:
            result[key] = zip_leaves(combine, [each[key] for each in values])
        return result

    if isinstance(first, (list, tuple)) and not is_column(first):
        if any(not isinstance(each, (list, tuple)) or len(each) != len(first) for each in values):
            raise Mismatch
        parts = [zip_leaves(combine, each) for each in zip(*values, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else type(first)(parts)
    return combine(list(values))


def concatenate_leaves(leaves: list[Any], sizes: Sequence[int | None]) -> Any:
    first = leaves[0]
    if all(each is None for each in leaves):
        return None
    if all(torch.is_tensor(each) and each.dim() and each.shape[1:] == first.shape[1:] for each in leaves):
        if [len(each) for each in leaves] == list(sizes):
            return torch.cat(leaves)
    elif all(map(is_column, leaves)) and [len(each) for each in leaves] == list(sizes):
        return type(first)(item for each in leaves for item in each)
    raise Mismatch


def concatenate(batches: Sequence[Counted]) -> Any:
    """Raises Mismatch for batches that were padded to different lengths."""
    if len(batches) == 1:
        return batches[0].batch
    sizes = [each.samples for each in batches]
    return zip_leaves(lambda leaves: concatenate_leaves(leaves, sizes), [each.batch for each in batches])


def cut(whole: Any, first: int, count: int, total: int) -> Any:
    """Those samples of what `concatenate` gave. Anything that a hook has added is for all."""

    def cut_leaf(leaves: list[Any]) -> Any:
        (leaf,) = leaves
        has_rows = (torch.is_tensor(leaf) and leaf.dim() > 0) or is_column(leaf)
        return leaf[first : first + count] if has_rows and len(leaf) == total else leaf

    return zip_leaves(cut_leaf, [whole])


def weighted_mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """A value that weighs nothing may be NaN."""
    total = sum(weights)
    if not total or len(values) == 1:
        return values[0]
    are_on_gpu = all(map(is_on_gpu, values))
    if not are_on_gpu and all(bool(each == values[0]) for each in values[1:]):
        return values[0]
    mean = sum(value * (weight / total) for value, weight in zip(values, weights, strict=True) if weight)
    return torch.where(torch.stack([*values]).eq(values[0]).all(), values[0], mean) if are_on_gpu else mean


def is_scalar(value: Any) -> bool:
    return isinstance(value, Real) or (torch.is_tensor(value) and value.dim() == 0)


def combine_outputs(outputs: Sequence[Any], sizes: Sequence[int], weights: Sequence[float]) -> Any:
    """Rows follow each other, counts add up, other numbers are means, and the rest is the first batch's."""

    def combine(leaves: list[Any]) -> Any:
        if not all(map(is_scalar, leaves)):
            try:
                return concatenate_leaves(leaves, sizes)
            except Mismatch:
                return leaves[0]
        is_count = not torch.as_tensor(leaves[0]).is_floating_point() and not isinstance(leaves[0], bool)
        is_constant = type(leaves[0]) is int and leaves == leaves[:1] * len(leaves) and leaves != list(sizes)
        return sum(leaves) if is_count and not is_constant else weighted_mean(leaves, weights)

    try:
        return outputs[0] if len(outputs) == 1 else zip_leaves(combine, outputs)
    except Mismatch:
        return outputs[0]


def detached(outputs: Any) -> Any:
    return map_tensors(outputs, lambda each: each.detach() if torch.is_tensor(each) else each)


def loss_in(outputs: Any) -> torch.Tensor | None:
    """Of what a step returns."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    return loss if torch.is_tensor(loss) and loss.numel() == 1 else None
