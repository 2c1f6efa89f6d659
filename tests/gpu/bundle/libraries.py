"""Reports which copies of NVIDIA's libraries a job loads. A process must have one copy of each."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from .case import Case, Check, Failure, Setup
from .jobs import Job, gpt_job, python_command, start_native, start_python
from .native_checks import small_gpt

LOADED = re.compile(r"calling init: (.*/(lib(?:cuda|cudart|cublas|cublasLt|cudnn|nccl|nvrtc)\.so).*)")

Start = Callable[[Case, dict[str, str]], Job]  # in that environment


def copies_in(trace: Path) -> list[list[str]]:
    """For each library."""
    copies = defaultdict(set)
    for path, name in LOADED.findall(trace.read_text(errors="replace")):
        copies[name].add(str(Path(path).resolve()))
    return [sorted(each) for each in copies.values()]


def check_loads(start: Start, case: Case) -> None:
    """The dynamic linker writes a file for each process."""
    try:
        start(case, {"LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": str(case.folder / "loads")}).finish()
    finally:
        libraries = [each for trace in case.folder.glob("loads.*") for each in copies_in(trace)]
        case.figures["loaded"] = sorted({path for each in libraries for path in each})
    if twice := [each for each in libraries if len(each) > 1]:
        raise Failure(f"one process loaded both of {twice[0]}")


def start_gpt(trainer: dict[str, object], case: Case, env: dict[str, str]) -> Job:
    return start_native(case, gpt_job(case, small_gpt(case), max_steps=2, batch_size=2, **trainer), env)


def start_loop(case: Case, env: dict[str, str]) -> Job:
    return start_python(case, 1, python_command(case, "survive.py", "none"), env=env)


def libraries(_: Setup) -> dict[str, Check]:
    return {
        "native": partial(check_loads, partial(start_gpt, {})),
        "fused": partial(check_loads, partial(start_gpt, {"precision": "bf16", "fused_kernels": True})),
        "python": partial(check_loads, start_loop),
    }
