"""PyTorch's process-wide settings, which a job's workers take over from the process that starts them."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

Accessors = tuple[Callable[[], Any], Callable[[Any], None]]

# Under torch.backends. Setting one may change those after it, and never one before it.
ATTRIBUTES = (
    *("cudnn.enabled", "cudnn.benchmark", "cudnn.benchmark_limit", "cudnn.deterministic", "cudnn.allow_tf32"),
    *("fp32_precision", "cudnn.fp32_precision", "cudnn.conv.fp32_precision", "cudnn.rnn.fp32_precision"),
    *("cuda.matmul.fp32_precision", "mkldnn.matmul.fp32_precision", "cuda.matmul.allow_fp16_accumulation"),
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
)
# An old switch for TF32, once one of the new ones disagrees with it. And in PyTorch 2.10 those of
# `cudnn.rnn`, once an RNN has imported the module of that name.
UNREADABLE = RuntimeError, AttributeError
ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")


def get_determinism() -> list[bool]:
    return [
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    ]


def set_determinism(value: list[bool]) -> None:
    torch.use_deterministic_algorithms(value[0], warn_only=value[1])


def accessors() -> dict[str, Accessors]:
    found: dict[str, Accessors] = {
        "determinism": (get_determinism, set_determinism),
        "float32_matmul_precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    }
    for path in ATTRIBUTES:
        *owners, name = path.split(".")
        owner = functools.reduce(getattr, owners, torch.backends)
        found[path] = functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)
    for kernel in ATTENTION_KERNELS:
        cuda = torch.backends.cuda
        found[f"{kernel}_sdp"] = getattr(cuda, f"{kernel}_sdp_enabled"), getattr(cuda, f"enable_{kernel}_sdp")
    return found


def capture() -> dict[str, Any]:
    settings = {}
    for name, (get, _) in accessors().items():
        with suppress(*UNREADABLE):
            settings[name] = get()
    return settings


def adopt(settings: dict[str, Any]) -> None:
    """Only those that differ, since to set one of the new switches may make an old one unreadable."""
    for name, (get, put) in accessors().items():
        with suppress(AttributeError):
            if name in settings and get() != settings[name]:
                put(settings[name])
