"""Lets PyTorch's CPU stand for a GPU, so that a Loop runs over the CUDA simulation with SIM_EAGER=1.

    emulated_gpu.py PROGRAM ARG...   runs it so; PROGRAM may also be `-P -m MODULE`

The device "cpu:0" is the GPU. Tensors that are moved there, and those computed from them, say that they are
on it. As on a real one:

- An operation may not mix its tensors with the host's, and NumPy cannot read them.
- To read one, or to copy to or from it without `non_blocking`, is a wait, of which `on_wait` hears.
- A download holds rubbish until the next wait, and an upload on the copy stream until it is awaited.
- Memory that the engine has released holds rubbish.
- A tensor must be aligned to its elements. A fused optimizer, which would be slow, refuses under 16 bytes.

It has one stream and the CPU's generator, so it shows nothing about the order of streams or about seeding.
"""

import ctypes
import os
import runpy
import sys

import torch
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from troupe._loop import cuda, memory

GPU, CPU = torch.device("cpu", 0), torch.device("cpu")
aten = torch.ops.aten
READING = {
    aten._local_scalar_dense.default,
    aten.equal.default,
    aten.nonzero.default,
    aten.masked_select.default,
}
MAY_MIX = {"copy_", "__setitem__", "__getitem__", "__set__", "_has_compatible_shallow_copy_type"}

on_wait = []  # functions
is_full = False  # so PyTorch can allocate nothing
held = {}  # by the engine, by address
released = []
copies = {"download": [], "upload": []}  # that are under way, as destinations and their values
is_installed = False


def tensors_in(*values):
    found = (each for each in tree_leaves(values) if isinstance(each, torch.Tensor) and not is_lazy(each))
    return [each for each in found if each.layout == torch.strided and not is_wrapper(each)]


def is_wrapper(tensor):
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def storage_of(tensor):
    """It gathers no parameter that is partitioned."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.untyped_storage()


def is_on_gpu(tensor):
    return any(getattr(storage_of(each), "is_on_gpu", False) for each in tensors_in(tensor))


def place(result, on_gpu=True):
    for each in tensors_in(result):
        storage_of(each).is_on_gpu = on_gpu and each.is_cpu
    return result


def spoil(tensor):
    tensor.untyped_storage().fill_(0xFF)


def begin_copy(kind, destination):
    copies[kind].append((destination.untyped_storage(), destination.untyped_storage().clone()))
    spoil(destination)


def end_copies(kind):
    while copies[kind]:
        storage, values = copies[kind].pop()
        storage.copy_(values)


def wait():
    for listener in on_wait:
        listener()
    end_copies("download")


def inherit(result, inputs):
    """New tensors are where the operation ran."""
    if any(map(is_on_gpu, inputs)):
        given = {id(storage_of(each)) for each in inputs}
        place([each for each in tensors_in(result) if id(storage_of(each)) not in given])
    return result


def check_alignment(function, inputs):
    for each in filter(is_on_gpu, inputs):
        if each.data_ptr() % (16 if "_fused_" in str(function) else each.element_size()):
            raise RuntimeError(f"{function}: misaligned address")


class Operators(TorchDispatchMode):
    """It also sees backward, and the tensors that autograd saves."""

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        with torch._C.DisableTorchFunction():
            inputs = tensors_in(arguments, keywords)
            if function in READING and any(map(is_on_gpu, inputs)):
                wait()
            if not function.is_view:
                check_alignment(function, inputs)
            return inherit(function(*arguments, **keywords or {}), inputs)


def move(tensor, result, on_gpu, is_blocking):
    """`result` is what the CPU made of the call."""
    if is_on_gpu(tensor) == on_gpu or not result.is_cpu:
        return result
    result = place(result.clone(), on_gpu)
    if is_blocking:
        wait()
    elif not on_gpu:
        begin_copy("download", result)
    return result


def call_to(tensor, *arguments, **keywords):
    is_copy, others = keywords.pop("copy", False), tensors_in(arguments)
    device, dtype, is_async, layout = torch._C._nn._parse_to(*arguments, **keywords)
    device = (GPU if is_on_gpu(others[0]) else CPU) if others else device
    result = tensor.to(CPU if device == GPU else device, dtype, copy=is_copy, memory_format=layout)
    return result if device is None else move(tensor, result, device == GPU, not is_async)


def call_copy(destination, source, non_blocking=False):
    if is_on_gpu(destination) != is_on_gpu(source) and not non_blocking:
        wait()
    return destination.copy_(source)


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords, name = dict(keywords or {}), getattr(function, "__name__", "")
        if name == "to":
            return call_to(*arguments, **keywords)
        if name == "cpu":
            return call_to(arguments[0], CPU)
        if name == "copy_":
            return call_copy(*arguments, **keywords)

        inputs = tensors_in(arguments, keywords)
        places = {is_on_gpu(each) for each in inputs if each.dim()}
        if len(places) > 1 and name not in MAY_MIX:
            raise RuntimeError(f"{name}: expected all tensors to be on the same device")
        if any(map(is_on_gpu, inputs)):
            if name == "__get__" and function.__self__.__name__ in ("device", "is_cpu"):
                return GPU if function.__self__.__name__ == "device" else False
            if name in ("numpy", "__array__"):
                raise TypeError("can't convert a GPU's tensor to numpy")
            if name in ("tolist", "new_tensor"):
                wait()
        if keywords.get("device") is not None:
            return self._make(function, name, arguments, keywords)
        return inherit(function(*arguments, **keywords), inputs)

    def _make(self, function, name, arguments, keywords):
        on_gpu = torch.device(keywords["device"]) == GPU
        if on_gpu and is_full:
            raise torch.OutOfMemoryError("the emulated GPU is full")
        result = function(*arguments, **keywords | ({"device": CPU} if on_gpu else {}))
        if name in ("tensor", "as_tensor"):
            return move(result, result, on_gpu, is_blocking=True)
        return place(result, on_gpu)


# In place of the functions of troupe._loop.cuda


class Stream:
    cuda_stream = 0

    def synchronize(self):
        wait()


def upload_aside(tensor, device):
    moved = tensor.to(device, non_blocking=True)
    begin_copy("upload", moved)
    return moved


def allocate(size, device):
    block = torch.empty(size, dtype=torch.uint8)
    held[block.data_ptr()] = block
    return block.data_ptr()


def release(address):
    released.append(held.pop(address))
    spoil(released[-1])


def view(address, size, device):
    with torch._C.DisableTorchFunction():
        return place(memory.view_of(address, size, CPU))


def strike_fault():
    """Gives the simulated GPU a sticky error, and raises."""
    ctypes.CDLL(os.environ["TROUPE_CUDA_MODULE"]).sim_strike_fault()
    raise ArithmeticError("in words by which no one would know a GPU's fault")


def patch_what_no_mode_sees():
    make_wrapper, group = torch.Tensor._make_wrapper_subclass, torch._C._group_tensors_by_device_and_dtype

    def group_by_device(lists, *rest):
        device = lists[0][0].device
        return {(device, dtype): each for (_, dtype), each in group(lists, *rest).items()}

    torch.Tensor._make_wrapper_subclass = lambda *given, **named: make_wrapper(
        *given, **named | {"device": CPU}
    )
    torch._C._group_tensors_by_device_and_dtype = group_by_device


def install():
    """For the rest of the process."""
    global is_installed
    if is_installed:
        return
    is_installed, stream = True, Stream()
    vars(cuda).update(upload_aside=upload_aside, allocate=allocate, release=release, view=view)
    vars(cuda).update(
        device_at=lambda index: GPU,
        start=lambda device: None,
        current_stream=lambda device: stream,
        pinned=lambda tensor: tensor.clone(),
        await_uploads=lambda tensors, device: end_copies("upload"),
        trim=lambda: None,
        peak_memory=lambda device: sum(map(len, held.values())),
    )
    patch_what_no_mode_sees()
    Operators().__enter__()
    Functions().__enter__()


if __name__ == "__main__":
    import emulated_gpu  # the one that programs see

    emulated_gpu.install()
    del sys.argv[0]
    if sys.argv[:2] == ["-P", "-m"]:
        del sys.argv[:2]
        runpy.run_module(sys.argv[0], run_name="__main__")
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
