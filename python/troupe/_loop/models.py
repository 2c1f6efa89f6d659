"""The program's modules: the table of their parameters, and the rest of their state."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .. import _engine
from ..errors import Refused
from . import transfers
from .memory import is_dense
from .partitioned import as_it_lies

LARGE = 1 << 16  # elements

Buffers = dict[str, Any]  # by their names in a state_dict, with any extra state


def named_modules(models: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Each once, with its prefix in a state_dict. torch.compile changes no name."""
    seen: set[nn.Module] = set()
    for index, model in enumerate(models):
        for name, module in model.named_modules(seen, f"{index}" if len(models) > 1 else ""):
            if isinstance(module, (DistributedDataParallel, nn.DataParallel)):
                raise Refused(f"Loop does the work of {type(module).__name__}; give it the plain module")
            yield "".join(f"{part}." for part in name.split(".") if part not in ("", "_orig_mod")), module


def form_of(parameter: torch.Tensor) -> str:
    """What must be the same wherever its bytes go."""
    order = "" if parameter.is_contiguous() else f" with the strides {list(parameter.stride())}"
    return f"{str(parameter.dtype).removeprefix('torch.')} {list(parameter.shape)}{order}"


def layout_of(parameter: torch.Tensor) -> tuple[Any, ...]:
    """Quicker to compare than its form."""
    return parameter.device, parameter.dtype, parameter.shape, parameter.stride()


def is_shareable(name: str, parameter: torch.Tensor, device: torch.device) -> bool:
    """Frozen weights of a type of their own, as in a quantized model, are left as the program has them."""
    if nn.parameter.is_lazy(parameter) or parameter.is_meta:
        raise Refused(f"{name} has no values yet; run a batch through the model before you make the Loop")
    is_plain = (
        type(parameter.data) is torch.Tensor and parameter.layout == torch.strided and is_dense(parameter)
    )
    if parameter.requires_grad and not is_plain:
        raise Refused(f"{name} is not a dense tensor, so Loop cannot train it")
    if parameter.device != device:
        raise Refused(f"{name} is on {parameter.device}, and this worker trains on {device}")
    return is_plain and parameter.numel() > 0


class Parameters:
    """Those of the models and the optimizers, each once. They stay PyTorch's own memory."""

    def __init__(
        self, models: Sequence[nn.Module], optimized: Iterable[torch.Tensor], device: torch.device
    ) -> None:
        names: dict[torch.Tensor, str] = {}
        for prefix, module in named_modules(models):
            for name, own in module.named_parameters(recurse=False):
                names.setdefault(own, prefix + name)
        for index, parameter in enumerate(optimized):
            names.setdefault(parameter, f"the optimizer's parameter {index}")

        self.known = set(names)
        self.tensors = [each for each, name in names.items() if is_shareable(name, each, device)]
        self.names = [names[each] for each in self.tensors]
        self.indices = {each: index for index, each in enumerate(self.tensors)}
        self.were_frozen = [not each.requires_grad for each in self.tensors]
        if all(self.were_frozen):
            raise Refused("no parameter requires a gradient, so there is nothing to train")
        self._forms = [(layout_of(each), form_of(each)) for each in self.tensors]
        self._addresses = [each.data_ptr() for each in self.tensors]

    def table(self) -> list[tuple[str, int, int, int, bool]]:
        rows = zip(self.names, self.tensors, self._addresses, self.were_frozen, strict=True)
        return [
            (name, each.numel() * (2 if each.is_complex() else 1), address, each.nbytes, is_frozen)
            for name, each, address, is_frozen in rows
        ]

    def fingerprint(self) -> dict[str, str]:
        items = {"the number of parameters": str(len(self.tensors))}
        for index, (name, each) in enumerate(zip(self.names, self.tensors, strict=True)):
            items[f"parameter {index}"] = (
                f"{name}, {form_of(each)}{', frozen' if self.were_frozen[index] else ''}"
            )
        return items

    def locate(self) -> None:
        """Before the engine uses them: `parameter.data = ...` gives one other memory."""
        addresses = [each.data_ptr() for each in self.tensors]
        if addresses != self._addresses:
            self.check_forms()
            _engine.locate(addresses)
            self._addresses = addresses

    def check_forms(self) -> None:
        with as_it_lies():
            found = [layout_of(each) for each in self.tensors]
        for name, each, now, (earlier, form) in zip(
            self.names, self.tensors, found, self._forms, strict=True
        ):
            if now != earlier and (form_of(each), each.device) != (form, earlier[0]):
                raise Refused(
                    f"{name} was {form} on {earlier[0]}, and is now {form_of(each)} on {each.device}; "
                    "convert the model before you make the Loop, or after loop.close()"
                )


def has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


class Modules:
    """All that a pass may change in them: persistent buffers, and extra state."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self._models = models
        self._changing: set[str] = set()  # large buffers on a GPU that a pass has been seen to change
        self._in_doubt: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}  # a copy, and whether it differs
        self.scan([])

    def scan(self, kept: Sequence[nn.Module]) -> None:
        """A program may add buffers as it goes. A pass may also run a kept module, such as a teacher."""
        self._modules = list(named_modules(self._models))
        seen = {module for _, module in self._modules}
        for index, each in enumerate(kept):
            self._modules += [
                (f"{name}.", module) for name, module in each.named_modules(seen, f"keep.{index}")
            ]
        self._with_buffers = [(prefix, each) for prefix, each in self._modules if each._buffers]
        self._with_extra_state = [
            (f"{prefix}_extra_state", each) for prefix, each in self._modules if has_extra_state(each)
        ]

    def _slots(self) -> Iterator[tuple[str, nn.Module, str]]:
        for prefix, module in self._with_buffers:
            for name in module._buffers:
                if name not in module._non_persistent_buffers_set:
                    yield prefix + name, module, name

    def buffers(self) -> Buffers:
        """Not copies."""
        found: Buffers = {key: module._buffers[name] for key, module, name in self._slots()}
        return found | {key: module.get_extra_state() for key, module in self._with_extra_state}

    def copy_buffers(self) -> Buffers:
        self._in_doubt.clear()
        return {key: copy_of(value) for key, value in self.buffers().items()}

    def undo_changes(self, before: Buffers, is_kept: bool) -> Buffers:
        """Returns what a pass made of them, if that `is_kept`, apart from its `late_changes`.

        Large ones are often constant masks, which need not travel.
        """
        changed = {
            key: value for key, value in self.buffers().items() if not is_large_copy(value, before.get(key))
        }
        after = {key: copy_of(value) for key, value in changed.items()} if is_kept else {}
        for key in after.keys() - self._changing:
            if transfers.is_on_gpu(after[key]) and are_large_alike(after[key], before.get(key)):
                value = after.pop(key)
                self._in_doubt[key] = value, transfers.download(value.ne(before[key]).any())
        self.set_buffers({key: before[key] for key in changed.keys() & before.keys()})
        return after

    def late_changes(self) -> Buffers:
        """After transfers.wait, those that were compared on a GPU and differ."""
        changed = {key: value for key, (value, differs) in self._in_doubt.items() if differs}
        self._changing.update(changed)
        self._in_doubt.clear()
        return changed

    def set_buffers(self, saved: Buffers) -> None:
        """In place where it can. `saved` stays the caller's."""
        for key, module, name in self._slots():
            if key not in saved:
                continue
            ours, theirs = module._buffers[name], saved[key]
            if ours is None or theirs is None or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
                module._buffers[name] = copy_of(theirs)
            elif ours.is_contiguous() or is_dense(ours):
                transfers.copy_into(ours.data, theirs)
            elif not torch.equal(ours, theirs):  # an expanded one cannot be written
                module._buffers[name] = copy_of(theirs)
        for key, module in self._with_extra_state:
            if key in saved:
                module.set_extra_state(copy_of(saved[key]))

    def require_buffers(self, saved: Buffers) -> None:
        if missing := sorted(saved.keys() - self.buffers().keys()):
            raise Refused(
                f"the job's model has the buffer {missing[0]}, and this worker's has not; one that joins "
                "runs no earlier epoch, so prune or wrap the model before the Loop or the Trainer gets it"
            )

    def modes(self) -> list[tuple[str, bool]]:
        return [(prefix, module.training) for prefix, module in self._modules]

    def set_modes(self, saved: list[tuple[str, bool]]) -> None:
        modes = dict(saved)
        for prefix, module in self._modules:
            module.training = modes.get(prefix, module.training)


def are_large_alike(one: Any, other: Any) -> bool:
    if not (torch.is_tensor(one) and torch.is_tensor(other) and one.numel() >= LARGE):
        return False
    return (one.shape, one.dtype) == (other.shape, other.dtype)


def is_large_copy(one: Any, other: Any) -> bool:
    """False on a GPU, which would have to be waited for."""
    return are_large_alike(one, other) and one.is_cpu and torch.equal(one, other)


def copy_of(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)
