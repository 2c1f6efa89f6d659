#!/usr/bin/env python3
"""Checks and measures troupe on this machine's first GPU. pack.sh makes this the bundle's `run`.

Exits with 0 if every stage passed, 1 if one failed or fell short, and 2 if there is no GPU.
The benchmark needs PyTorch in this Python, and the sanitizer stage compute-sanitizer on the PATH.
"""

import argparse
import json
import os
import random
import re
import signal
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent
TROUPE = str(HERE / "bin/troupe")
SIZES, BATCH, STEPS, WARMUP = [784, 512, 512, 10], 128, 1500, 200  # the model of tests/bench/mlp.yaml
GPT = {"layers": 12, "heads": 12, "width": 768, "context": 1024, "vocab": 50257}
GPT_BATCH, GPT_STEPS, GPT_WARMUP = 8, 25, 5
LEAST_BANDWIDTH, LEAST_LEAD = 0.85, 1.5

# Ranks share the GPU, as separate hosts for NCCL, so its traffic goes over loopback.
SHARING = {"TROUPE_GPU_SHARING": "3", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


class Failure(Exception):
    pass


class Stage:
    """Runs commands until its time is up."""

    def __init__(self, seconds: float, cases: list[Path], jobs: int = 1) -> None:
        self.deadline = time.monotonic() + seconds
        self.cases, self.jobs = cases, jobs

    def run(self, *command: object, env: dict[str, str] | None = None) -> str:
        """Commands get the bundle's libraries, unless `env` says otherwise."""
        words = [str(word) for word in command]
        with subprocess.Popen(
            words,
            env={**os.environ, "LD_LIBRARY_PATH": library_path(), **(env or {})},
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as process:
            try:
                output = process.communicate(timeout=max(0, self.deadline - time.monotonic()))[0]
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                raise Failure(f"out of time in: {' '.join(words)}") from None
        if process.returncode != 0:
            raise Failure(f"exit {process.returncode} from: {' '.join(words)}\n{output[-3000:]}")
        return output


def library_path() -> str:
    """cuBLAS and NCCL come from the toolkit, or else from the wheels that came with PyTorch."""
    wheels = [folder for path in sys.path for folder in Path(path).glob("nvidia/*/lib")]
    given = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    return ":".join(
        str(folder) for folder in [HERE / "lib/system", *given, "/usr/local/cuda/lib64", *wheels] if folder
    )


def kernels(stage: Stage) -> str:
    stage.run(HERE / "bin/test_kernels")
    return "every kernel agrees with the CPU's"


def reference(stage: Stage) -> str:
    spreads = [("nccl", 1, 1), *(("nccl", n, zero) for n in (2, 3) for zero in (0, 1, 2)), ("gloo", 2, 2)]

    def check(spread: tuple[str, int, int]) -> None:
        backend, workers, zero = spread
        settings = [f"--set={s}" for s in ("device=cuda", f"backend={backend}", f"trainer.zero_stage={zero}")]
        stage.run(
            sys.executable,
            HERE / "check.py",
            TROUPE,
            *stage.cases,
            f"--workers={workers}",
            *settings,
            env=SHARING,
        )

    with ThreadPoolExecutor(stage.jobs) as pool:
        list(pool.map(check, spreads))
    return f"{len(stage.cases) * len(spreads)} runs on 1 to 3 ranks match PyTorch"


def loop(stage: Stage) -> str:
    env = SHARING | {"PYTHONPATH": str(HERE / "python"), "TROUPE_BUILD": str(HERE)}
    spreads: list[tuple[str, int, list[str]]] = [("nccl", 1, ["--half"]), ("nccl", 2, []), ("gloo", 0, [])]
    for backend, zero, flags in spreads:
        settings = [f"--set={s}" for s in ("device=cuda", f"backend={backend}", f"trainer.zero_stage={zero}")]
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "kill").touch()
            program = [sys.executable, HERE / "torch_loop.py", f"{scratch}/kill", *flags]
            stage.run(TROUPE, "run", "-n3", f"--out={scratch}/out", *settings, "--", *program, env=env)
    return f"{len(spreads)} runs of troupe.Loop on 3 ranks match PyTorch through a kill"


def sanitizer(stage: Stage) -> str:
    """Only our own kernels are checked, whose names all hold that of their struct, "..._task"."""
    tools = ("memcheck", "racecheck", "synccheck")
    for tool in tools:
        options = ["--tool", tool, "--kernel-name", "kns=_task", "--error-exitcode", 1]
        stage.run("compute-sanitizer", *options, HERE / "bin/test_kernels")
    return f"{', '.join(tools)} found nothing"


def bandwidth(stage: Stage) -> str:
    rates = json.loads(stage.run(HERE / "bin/bench_update", 1 << 27))
    update, copy = rates["update_gb_per_s"], rates["copy_gb_per_s"]
    share = update / copy
    report = f"AdamW moves {update:.0f} GB/s, {share:.0%} of a copy's {copy:.0f}"
    if share < LEAST_BANDWIDTH:
        raise Failure(f"{report}; the target is {LEAST_BANDWIDTH:.0%}")
    return report


def write_job(folder: Path) -> Path:
    """Random bytes of Fashion-MNIST's shape, as IDX."""
    samples, rng = 60000, random.Random(0)
    (folder / "x").write_bytes(
        struct.pack(">III", 0x802, samples, SIZES[0]) + rng.randbytes(samples * SIZES[0])
    )
    (folder / "y").write_bytes(
        struct.pack(">II", 0x801, samples) + bytes(rng.choices(range(SIZES[-1]), k=samples))
    )
    job = {
        "device": "cuda",
        "model": {"plugin": "mlp", "sizes": SIZES},
        "data": {"train": {"x": "x", "y": "y"}, "normalize": {"std": 255}},
        "optimizer": {"name": "adamw"},
        "trainer": {"max_steps": STEPS, "batch_size": BATCH, "log_every": STEPS},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


def time_ours(stage: Stage, job: Path, warmup: int) -> tuple[float, str]:
    """The seconds of a step, and its phases in microseconds."""
    with tempfile.TemporaryDirectory() as out:
        stage.run(TROUPE, "run", job, "--out", out)
        events = [json.loads(line) for line in Path(out, "events.jsonl").read_text().splitlines()]
    times = [event["time"] for event in events if event["event"] == "step"]
    phases = next(event["phases"] for event in events if event["event"] == "profile")
    profile = ", ".join(f"{phase['name']} {1e6 * phase['seconds'] / len(times):.0f}" for phase in phases)
    return (times[-1] - times[warmup - 1]) / (len(times) - warmup), profile


def time_theirs(stage: Stage, script: str, *flags: object) -> float:
    own_libraries = {"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
    printed = stage.run(sys.executable, HERE / script, *flags, env=own_libraries)
    return float(json.loads(printed.splitlines()[-1])["step_s"])


def judge(ours: tuple[float, str], theirs: dict[str, float], target: float) -> str:
    seconds, profile = ours
    leads = [f"{name} {1e6 * step:.0f} us: {step / seconds:.2f}x" for name, step in theirs.items()]
    report = f"a step takes {1e6 * seconds:.0f} us ({profile}); {'; '.join(leads)}"
    if min(theirs.values()) / seconds < target:
        raise Failure(f"{report}; the target is {target}x")
    return report


def speed(stage: Stage) -> str:
    flags = ["--sizes", *SIZES, "--batch", BATCH, "--steps", STEPS, "--warmup", WARMUP]
    with tempfile.TemporaryDirectory() as scratch:
        job = write_job(Path(scratch))
        rounds = [
            (time_ours(stage, job, WARMUP), time_theirs(stage, "torch_step.py", *flags)) for _ in range(3)
        ]
    ours, theirs = zip(*rounds, strict=True)
    return judge(sorted(ours)[1], {"PyTorch": median(theirs)}, LEAST_LEAD)


def gpt(stage: Stage) -> str:
    job = {
        "device": "cuda",
        "model": {"plugin": "gpt2", **GPT},
        "data": {"train": {"text": "tokens"}},
        "optimizer": {"name": "adamw"},
        "trainer": {"max_steps": GPT_STEPS, "batch_size": GPT_BATCH, "precision": "bf16"},
        "checkpoint": {"every_steps": 2 * GPT_STEPS},
    }
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "tokens").write_bytes(random.Random(0).randbytes(1 << 20))
        Path(scratch, "job.yaml").write_text(json.dumps(job))
        ours = time_ours(stage, Path(scratch, "job.yaml"), GPT_WARMUP)

    sizes = {**GPT, "batch": GPT_BATCH, "steps": GPT_STEPS, "warmup": GPT_WARMUP}
    flags = ["torch_gpt.py", *(f"--{name}={size}" for name, size in sizes.items())]
    return judge(
        ours, {"eager": time_theirs(stage, *flags), "compiled": time_theirs(stage, *flags, "--compile")}, 1
    )


# With their seconds, which add up to under 10 minutes.
STAGES: dict[str, tuple[Callable[[Stage], str], int]] = {
    "kernels": (kernels, 20),
    "reference": (reference, 150),
    "loop": (loop, 110),
    "sanitizer": (sanitizer, 90),
    "bandwidth": (bandwidth, 10),
    "speed": (speed, 60),
    "gpt": (gpt, 130),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(STAGES), help="stages to run (default: %(default)s)")
    parser.add_argument("--cases", default="*", help="a glob of the reference cases to run")
    jobs = max(1, min(4, len(os.sched_getaffinity(0)) // 4))
    parser.add_argument(
        "--jobs", type=int, default=jobs, help="reference runs at once (default: %(default)s)"
    )
    parser.add_argument("--patience", type=float, default=1, help="multiplies each stage's time limit")
    args = parser.parse_args()
    cases = sorted((HERE / "cases").glob(args.cases))
    if not cases or not STAGES.keys() >= set(args.only.split(",")):
        parser.error("no such case or stage")

    doctor = Stage(20, cases).run(TROUPE, "doctor")
    first = re.search(r"^device +cuda:(\S+)", doctor, re.MULTILINE)
    print(doctor, file=sys.stdout if first else sys.stderr, flush=True)
    if not first:
        print("There is no usable GPU here, so nothing was checked.", file=sys.stderr)
        return 2
    os.environ["CUDA_VISIBLE_DEVICES"] = first[1]

    failed = False
    for name in args.only.split(","):
        play, seconds = STAGES[name]
        began = time.monotonic()
        try:
            result = f"PASS  {name}: {play(Stage(seconds * args.patience, cases, args.jobs))}"
        except (Failure, OSError) as problem:
            result, failed = f"FAIL  {name}: {problem}", True
        print(f"{result} ({time.monotonic() - began:.0f} s)", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
