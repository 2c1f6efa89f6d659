"""The blocks of a model at stage 3: the modules whose parameters are gathered and released together."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from ..errors import Refused
from .models import Parameters

CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.Sequential

# Each block makes the workers wait for one another, which costs more than the memory that a small one saves.
LEAST_BYTES = 4 << 20

Chooser = Callable[[nn.Module, nn.Module | None], bool]  # of a module and its parent


class Block(NamedTuple):
    modules: list[nn.Module]  # one, unless they are small
    tensors: list[int]


def is_layer_of_list(module: nn.Module, parent: nn.Module | None) -> bool:
    return isinstance(parent, CONTAINERS) and not isinstance(module, CONTAINERS)


def check_blocks(given: Any, models: Sequence[nn.Module]) -> Chooser:
    """`given` is a Loop's argument: a class or a module, or several."""
    if given is None:
        return is_layer_of_list

    is_several = isinstance(given, (list, tuple, set, nn.ModuleList))
    named = list(given) if is_several else [given]
    modules = {module for model in models for module in model.modules()}
    for each in named:
        if not isinstance(each, (type, nn.Module)):
            raise Refused(f"blocks: expected modules or their classes, found a {type(each).__name__}")
        if not any(is_named(module, each) for module in modules):
            kind = each if isinstance(each, type) else type(each)
            raise Refused(f"blocks: the model has no such {kind.__name__}")
    return lambda module, _: any(is_named(module, each) for each in named)


def is_named(module: nn.Module, name: type | nn.Module) -> bool:
    return isinstance(module, name) if isinstance(name, type) else module is name


def outermost(module: nn.Module, parent: nn.Module | None, is_block: Chooser) -> Iterator[nn.Module]:
    if is_block(module, parent):
        yield module
    else:
        for child in module.children():
            yield from outermost(child, module, is_block)


def find_blocks(models: Sequence[nn.Module], is_block: Chooser, parameters: Parameters) -> list[Block]:
    """In the model's order. A tensor that a block shares with any other module is in none."""
    blocks = dict.fromkeys(each for model in models for each in outermost(model, None, is_block))
    modules = {module for model in models for module in model.modules()}
    uses = Counter(each for module in modules for each in module.parameters(recurse=False))
    sharers = Counter(each for block in blocks for each in block.parameters())

    found: list[Block] = []
    size = LEAST_BYTES
    for block in blocks:
        inside = Counter(each for module in block.modules() for each in module.parameters(recurse=False))
        own = [each for each, count in inside.items() if count == uses[each] and sharers[each] == 1]
        if not (own := [each for each in own if each in parameters.indices]):
            continue
        if size >= LEAST_BYTES:
            found.append(Block([], []))
            size = 0
        found[-1].modules.append(block)
        found[-1].tensors.extend(parameters.indices[each] for each in own)
        size += sum(each.nbytes for each in own)
    return found
