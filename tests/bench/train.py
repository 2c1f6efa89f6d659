"""Trains mlp.yaml and gpt.yaml with troupe and with tuned PyTorch, in turn, and times starts and stops."""

import os
import signal
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from running import WARMUP, parse_arguments, run_peer, running, spread, tuned_ddp

HERE = Path(__file__).parent
GPT_CONTEXT, GPT_STEPS = 128, 100

# Of the matrix products. Backward takes twice forward's, but needs no gradient of the MLP's inputs.
MLP_FLOPS_A_SAMPLE = 2 * (2 * 784 * 512 + 3 * 512 * 512 + 3 * 512 * 10)
GPT_FLOPS_A_TOKEN = 6 * (4 * (12 * 128 * 128 + 128 * GPT_CONTEXT) + 128 * 256)  # half of attention is masked
STOPS = [
    ("a killed worker", signal.SIGKILL, False),
    ("Ctrl-C", None, True),
    ("Ctrl-C with a frozen worker", signal.SIGSTOP, True),
]


@dataclass
class Result:
    rate: float  # samples a second
    first_step: float  # seconds from the command
    accuracy: float


def time_troupe(troupe: str, settings: list[str], phases: dict[str, float]) -> Result:
    with running(troupe, *settings) as run:
        run.finish()
        steps = run.events("step")
        for profile in run.events("profile"):
            for phase in profile["phases"]:
                phases[phase["name"]] += phase["seconds"]
        return Result(
            run.rate(), steps[0]["time"] - run.started, run.events("validation")[-1]["val_accuracy"]
        )


def time_pytorch(python: str, distributed: bool) -> Result:
    alone = [
        python,
        str(HERE / "torch_train.py"),
        "--fused",
        "--flush-denormal",
        "--mode=local",
        "--threads=2",
    ]
    report = (
        tuned_ddp(python, "--epochs=1")
        if distributed
        else run_peer([*alone, "--epochs=1"], OMP_NUM_THREADS="2")
    )
    return Result(report["samples_per_s"], report["launch_to_first_step_s"], report["test_accuracy"][-1])


def measure_peak(troupe: str) -> float:
    """Floating-point operations a second, of two cores at once."""
    program = Path(troupe).parents[1] / "tests/bench_peak"
    cores = [subprocess.Popen(program, stdout=subprocess.PIPE) for _ in range(2)]
    return 1e9 * sum(float(core.communicate()[0]) for core in cores)


def time_stop(troupe: str, backend: str, to_worker: int | None, interrupt: bool) -> float:
    with running(troupe, f"backend={backend}", "trainer.max_epochs=1000", "recovery.max_restarts=0") as run:
        workers = run.await_steps(WARMUP)
        began = time.monotonic()
        if to_worker:
            os.kill(workers[1], to_worker)
        if interrupt:
            run.process.send_signal(signal.SIGINT)
        run.finish(130 if interrupt else 1)
        return time.monotonic() - began


def report(results: dict[str, list[Result]]) -> None:
    print(f"{'':30}samples/s  (least - most)   first step  accuracy  troupe's lead, by round")
    for name, runs in results.items():
        rates = [run.rate for run in runs]
        leads = [ours.rate / run.rate for ours, run in zip(results["troupe, shm"], runs, strict=True)]
        print(
            f"{name:30}{median(rates):9,.0f}  ({min(rates):6,.0f} - {max(rates):6,.0f})"
            f"{median(run.first_step for run in runs):10.2f} s{median(run.accuracy for run in runs):10.1%}"
            f"  {median(leads):.2f}x ({min(leads):.2f} - {max(leads):.2f})"
        )


def compare_gpt(troupe: str, python: str, rounds: int) -> None:
    ours, theirs, shares = [], [], []
    for _ in range(rounds):
        with running(troupe, f"trainer.max_steps={GPT_STEPS}", job=HERE / "gpt.yaml") as run:
            run.finish()
            ours.append(run.rate() * GPT_CONTEXT)
        shares.append(ours[-1] * GPT_FLOPS_A_TOKEN / measure_peak(troupe))
        theirs.append(tuned_ddp(python, "--model=gpt", f"--steps={GPT_STEPS}")["tokens_per_s"])

    leads = [a / b for a, b in zip(ours, theirs, strict=True)]
    print(f"\nThe GPT, tokens/s: troupe {spread(ours, ',.0f')}, tuned DDP {spread(theirs, ',.0f')}")
    print(f"troupe's lead, by round: {spread(leads, '.2f')}; its share of the peak: {spread(shares, '.0%')}")


def main() -> None:
    args = parse_arguments(__doc__, rounds=5)

    phases: dict[str, float] = defaultdict(float)
    contenders: dict[str, Callable[[], Result]] = {
        "troupe, shm": lambda: time_troupe(args.troupe, [], phases),
        "PyTorch DDP, tuned": lambda: time_pytorch(args.peer, distributed=True),
        "troupe, gloo": lambda: time_troupe(args.troupe, ["backend=gloo"], defaultdict(float)),
        "PyTorch, 1 process, 2 threads": lambda: time_pytorch(args.peer, distributed=False),
    }
    results: dict[str, list[Result]] = {name: [] for name in contenders}
    peaks = []
    for _ in range(args.rounds):
        peaks.append(measure_peak(args.troupe))
        for name, contend in contenders.items():
            results[name].append(contend())

    print(f"One epoch of Fashion-MNIST on 2 workers; medians of {args.rounds} alternating rounds\n")
    report(results)
    rates = {name: [run.rate for run in runs] for name, runs in results.items()}
    leads = [a / b for a, b in zip(rates["troupe, gloo"], rates["PyTorch DDP, tuned"], strict=True)]
    shares = [a * MLP_FLOPS_A_SAMPLE / b for a, b in zip(rates["troupe, shm"], peaks, strict=True)]
    print(f"\nOn gloo, troupe's lead over DDP is {spread(leads, '.2f')}")
    print(f"On shm it reaches {spread(shares, '.0%')} of a peak of {median(peaks) / 1e9:.0f} GFLOP/s")
    total = sum(phases.values())
    print("\nA step, on shm:", ", ".join(f"{name} {seconds / total:.1%}" for name, seconds in phases.items()))
    for cause, to_worker, interrupt in STOPS:
        slowest = max(time_stop(args.troupe, b, to_worker, interrupt) for b in ["shm", "gloo"] * args.rounds)
        print(f"From {cause} to the command's exit: at most {slowest:.2f} s")
    compare_gpt(args.troupe, args.peer, args.rounds)


if __name__ == "__main__":
    main()
