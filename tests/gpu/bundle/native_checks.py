"""The checks of troupe's own models and kernels. Each function that takes a Setup gives a stage's cases."""

import math
import os
import re
import shutil
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from .case import Case, Check, Failure, Setup, Skip
from .jobs import SHARING, Job, Keys, gpt_job, mlp_job, python_command, start_native

SPREADS = [
    ("nccl", 1, 1),
    *(("nccl", count, stage) for count in (2, 3) for stage in range(4)),
    ("gloo", 2, 2),
]
LOSS_TOLERANCE, NORM_TOLERANCE = 1e-2, 5e-2  # relative, between 16-bit runs that round differently
FREE_MIB = 384  # while three workers regroup, each of which holds more than twice that


def small_gpt(case: Case) -> dict[str, int]:
    if case.setup.is_rehearsal:
        return {"layers": 1, "heads": 2, "width": 16, "context": 8, "vocab": 256}
    return {"layers": 2, "heads": 2, "width": 128, "context": 128, "vocab": 257}


def run_program(*words: object) -> Check:
    def check(case: Case) -> None:
        case.run(*words)

    return check


def test_commands(setup: Setup) -> dict[str, list[object]]:
    """The test programs, on small shapes."""
    commands: dict[str, list[object]] = {each.name: [each] for each in sorted(setup.root.glob("bin/test_*"))}
    program = commands.pop("test_kernels")
    return {part: [*program, part] for part in ("plain", "fused")} | commands


def kernels(setup: Setup) -> dict[str, Check]:
    return {name: run_program(*command) for name, command in test_commands(setup).items()}


def kernels_at_full_size(setup: Setup) -> dict[str, Check]:
    return {"fused": run_program(setup.root / "bin/test_kernels", "fused" if setup.is_rehearsal else "gpt2")}


def doctor(setup: Setup) -> dict[str, Check]:
    def check(case: Case) -> None:
        """It sees all the GPUs that the user does, so that it can try NCCL between two."""
        unset = [] if (given := os.environ.get("CUDA_VISIBLE_DEVICES")) else ["-u", "CUDA_VISIBLE_DEVICES"]
        output = case.run("env", *unset, setup.troupe, "doctor", env={"CUDA_VISIBLE_DEVICES": given or ""})
        case.figures["output"] = output.splitlines()

    return {"troupe doctor": check}


def sanitize(command: list[object], tool: str, case: Case) -> None:
    """Only our own kernels are checked, whose names all hold that of their struct, "..._task"."""
    if case.setup.is_rehearsal or not shutil.which("compute-sanitizer"):
        raise Skip("it needs a real GPU, and compute-sanitizer on the PATH")
    case.run(
        "compute-sanitizer", "--tool", tool, "--kernel-name", "kns=_task", "--error-exitcode", 1, *command
    )


def sanitizer(setup: Setup) -> dict[str, Check]:
    return {
        f"{tool} {name}": partial(sanitize, command, tool)
        for tool in ("memcheck", "synccheck", "racecheck")
        for name, command in test_commands(setup).items()
    }


# Against PyTorch's stored results, and against the CPU


def check_reference(folder: Path, backend: str, workers: int, stage: int, case: Case) -> None:
    settings = [
        f"--set={each}" for each in ("device=cuda", f"backend={backend}", f"trainer.zero_stage={stage}")
    ]
    checker = sys.executable, case.setup.root / "check.py", case.setup.troupe
    output = case.run(*checker, folder, f"--workers={workers}", *settings, env=SHARING)
    case.figures["error"] = float(re.findall(r"error (\S+)", output)[0])


def reference(setup: Setup) -> dict[str, Check]:
    cases: dict[str, Check] = {}
    for backend, workers, stage in SPREADS:
        for folder in sorted(setup.root.glob("cases/*")):
            fixed = re.findall(r"^workers: (\d+)", (folder / "job.yaml").read_text(), re.MULTILINE)
            if fixed in ([], [str(workers)]):
                name = f"{folder.name} {backend} x{workers} stage {stage}"
                cases[name] = partial(check_reference, folder, backend, workers, stage)
    return cases


def worst_difference(found: list[float | None], expected: list[float | None]) -> float:
    """Relative. A step whose gradient overflowed has no norm, and then must have none in either."""
    pairs = [(one, other) for one, other in zip(found, expected, strict=True) if one != other]
    return max((abs(one / other - 1) if one and other else math.inf for one, other in pairs), default=0)


def check_sixteen_bits(precision: str, is_fused: bool, workers: int, case: Case) -> None:
    job = gpt_job(case, small_gpt(case), max_steps=6, batch_size=4, precision=precision)
    on_cpu = start_native(case, job | {"device": "cpu"}).finish()
    trainer = job["trainer"] | ({"fused_kernels": True} if is_fused else {})
    on_gpu = start_native(case, job | {"workers": workers, "trainer": trainer}).finish()

    limits = {"loss": LOSS_TOLERANCE, "grad_norm": NORM_TOLERANCE}
    differences = {key: worst_difference(on_gpu.column(key), on_cpu.column(key)) for key in limits}
    case.figures |= {f"{key}_difference": min(each, 1e9) for key, each in differences.items()}
    if off := [key for key, limit in limits.items() if not differences[key] <= limit]:
        raise Failure(f"{off[0]} is {on_gpu.column(off[0])}, and on the CPU {on_cpu.column(off[0])}")


def sixteen_bits(_: Setup) -> dict[str, Check]:
    return {
        f"{precision} {kind} x{workers}": partial(check_sixteen_bits, precision, kind == "fused", workers)
        for workers in (1, 2)
        for precision in ("bf16", "fp16")
        for kind in ("plain", "fused")
    }


# Through a kill


def survive(case: Case, job: Keys, before_kill: Callable[[Job], None] = lambda _: None) -> None:
    """Rank 1 is first stopped, so that the job cannot end meanwhile."""
    expected = (start_native(case, job).finish().out / "model.safetensors").read_bytes()
    disturbed = start_native(case, job | {"workers": 3, "recovery": {"mirrors": 1, "timeout": "30s"}})
    victim = disturbed.await_training()[1]
    os.kill(victim, signal.SIGSTOP)
    before_kill(disturbed)
    os.kill(victim, signal.SIGKILL)

    disturbed.finish().require_one_loss()
    if (disturbed.out / "model.safetensors").read_bytes() != expected:
        raise Failure("the weights differ from those of one undisturbed worker")


def check_kill(case: Case, **trainer: object) -> None:
    steps = 30 if case.setup.is_rehearsal else 100
    keys = {"max_steps": steps, "batch_size": 6, "micro_batch_size": 2, "exact": True, **trainer}
    survive(case, gpt_job(case, small_gpt(case), **keys))


def check_kill_in_little_memory(case: Case) -> None:
    """Another process takes the rest of the GPU. What the killed worker frees goes to its replacement."""
    filler = case.start(*python_command(case, "fill_memory.py", FREE_MIB))
    filler.wait_until((case.folder / "ready").exists, "it was ready")

    def fill(_: Job) -> None:
        (case.folder / "fill").touch()
        filler.wait_until((case.folder / "filled.json").exists, "it had filled the GPU")
        case.figures["free_mib"] = int((case.folder / "filled.json").read_text())

    sizes, steps = ([16, 64, 64, 10], 100) if case.setup.is_rehearsal else ([784, *[4096] * 4, 10], 8)
    keys = {"max_steps": steps, "batch_size": 24, "micro_batch_size": 8, "exact": True}
    survive(case, mlp_job(case, sizes, 24 * steps, **keys), fill)
