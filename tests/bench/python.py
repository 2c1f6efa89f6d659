"""Trains torch_train.py's models under troupe and with tuned DDP, in turn. Then kills workers."""

import argparse
import json
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import median

from recovery import pauses, torchrun_pauses
from running import Running, spread, started, tuned_ddp

HERE = Path(__file__).parent
MODELS = {"mlp": (468, "samples", 1), "gpt": (100, "tokens", 128)}  # steps, and what is counted in a sample

Training = AbstractContextManager[Running]


class Contestants:
    def __init__(self, troupe: str, python: str) -> None:
        self.troupe, self.python = troupe, python

    def loop(self, *arguments: str, workers: str = "2", mirrors: int = 1) -> Training:
        program = [self.python, str(HERE / "torch_loop.py"), *arguments]
        flags = ["-n", workers, f"--set=recovery.mirrors={mirrors}"]
        return started(lambda out: [self.troupe, "run", *flags, "--out", out, "--", *program])

    def trainer(self, model: str, *flags: str) -> Training:
        return started(lambda out: [self.python, str(HERE / "torch_troupe.py"), model, out, *flags])


def compare(contestants: Contestants, model: str, rounds: int) -> None:
    steps, unit, per_sample = MODELS[model]
    ways: dict[str, Callable[[], Training]] = {
        "Loop": lambda: contestants.loop(model, f"--steps={steps}"),
        "Loop with no mirror": lambda: contestants.loop(model, f"--steps={steps}", mirrors=0),
        "Trainer": lambda: contestants.trainer(model, f"--steps={steps}"),
    }
    ours: dict[str, list[float]] = {name: [] for name in ways}
    theirs = []
    for _ in range(rounds):
        theirs.append(tuned_ddp(contestants.python, f"--model={model}", f"--steps={steps}")[f"{unit}_per_s"])
        for name, start in ways.items():
            with start() as run:
                run.finish()
                ours[name].append(run.rate() * per_sample)

    print(f"{model}, {unit}/s: DDP {spread(theirs, ',.0f')}")
    for name, rates in ours.items():
        leads = [a / b for a, b in zip(rates, theirs, strict=True)]
        print(f"  {name}: {spread(rates, ',.0f')}, a lead of {spread(leads, '.2f')}")


def recover(contestants: Contestants, kills: int) -> None:
    torchrun = median(torchrun_pauses(contestants.python, 3))
    for name, training in (
        ("Loop", contestants.loop("mlp", "--steps=100000000", workers="1:2")),
        ("Trainer", contestants.trainer("mlp", "--steps=100000000", "--elastic")),
    ):
        with training as run:
            seconds = pauses(run, kills)
            times = [event["time"] for event in run.events("step")]
        longest = max(b - a for a, b in zip(times, times[1:], strict=False))
        print(f"{name}: {spread(seconds, '.3f')} s, and none lost, {torchrun / median(seconds):.0f}x faster")
        print(f"  The longest time between two steps, newcomers' starts included: {longest:.3f} s")


def measure_state(contestants: Contestants, model: str, workers: int, mirrors: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        flags = "--steps=3", f"--report={folder}/"
        with contestants.loop(model, *flags, workers=str(workers), mirrors=mirrors) as run:
            run.finish()
        reports = [json.loads(path.read_text()) for path in Path(folder).iterdir()]

    most, whole, largest = (max(each[key] for each in reports) / 1024 for key in ("held", "whole", "largest"))
    share = whole * (1 + mirrors) / workers
    print(
        f"{model} on {workers} workers with {mirrors} mirrors: a worker has at most {most:,.0f} KiB of "
        f"Adam's {whole:,.0f}; its share is {share:,.0f}, and one tensor's {largest:,.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("troupe")
    parser.add_argument("--peer", required=True, help="a Python that has PyTorch, and finds troupe's package")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    contestants = Contestants(args.troupe, args.peer)
    for model in MODELS:
        compare(contestants, model, args.rounds)
    recover(contestants, 2 * args.rounds)
    for model in MODELS:
        for workers, mirrors in (2, 0), (4, 0), (4, 1):
            measure_state(contestants, model, workers, mirrors)


if __name__ == "__main__":
    main()
