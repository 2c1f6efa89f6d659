"""The stages in their order, the most informative first."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from . import benchmarks, libraries, native_checks, python_checks
from .case import Check, Setup


@dataclass
class Stage:
    part: int
    seconds: int  # a part's add up to at most PART_SECONDS
    cases: Callable[[Setup], dict[str, Check]]
    is_parallel: bool = False


PART_SECONDS = 540  # which leaves a minute of ten for the start, and for clearing up


def kills(_: Setup) -> dict[str, Check]:
    return {
        "native": native_checks.check_kill,
        "python": partial(python_checks.check_survival, "kill"),
        "native fused stage 2": partial(
            native_checks.check_kill, precision="bf16", fused_kernels=True, zero_stage=2
        ),
    }


def fault(_: Setup) -> dict[str, Check]:
    return {"python": partial(python_checks.check_survival, "fault")}


def memory(_: Setup) -> dict[str, Check]:
    return {
        "native": native_checks.check_kill_in_little_memory,
        "python": partial(python_checks.check_survival, "memory"),
    }


STAGES = {
    "libraries": Stage(1, 70, libraries.libraries),
    "kernels": Stage(1, 50, native_checks.kernels),
    "16-bit": Stage(1, 80, native_checks.sixteen_bits, is_parallel=True),
    "kills": Stage(1, 200, kills),
    "reference": Stage(1, 140, native_checks.reference, is_parallel=True),
    "gpt-kernels": Stage(2, 150, native_checks.kernels_at_full_size),
    "gpt": Stage(2, 390, benchmarks.gpt),
    "waits": Stage(3, 210, python_checks.waits),
    "fault": Stage(3, 100, fault),
    "frameworks": Stage(3, 230, python_checks.frameworks),
    "memory": Stage(4, 260, memory),
    "doctor": Stage(4, 160, native_checks.doctor),
    "mlp": Stage(4, 100, benchmarks.mlp),
    "bandwidth": Stage(4, 20, benchmarks.bandwidth),
    "loop": Stage(5, 540, python_checks.loop),
    "sanitizer": Stage(6, 540, native_checks.sanitizer),
}
