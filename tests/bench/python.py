"""Trains torch_train.py's models with troupe.Trainer and with tuned DDP, in turn. Then kills workers."""

import argparse
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import median

from recovery import pauses, torchrun_pauses
from running import Running, spread, started, tuned_ddp

SCRIPT = str(Path(__file__).with_name("torch_troupe.py"))
MODELS = {"mlp": (468, "samples", 1), "gpt": (100, "tokens", 128)}  # steps, and what is counted in a sample


def training(python: str, model: str, *flags: str) -> AbstractContextManager[Running]:
    return started(lambda out: [python, SCRIPT, model, out, *flags])


def compare(python: str, model: str, rounds: int) -> None:
    steps, unit, per_sample = MODELS[model]
    ours, theirs = [], []
    for _ in range(rounds):
        with training(python, model, f"--steps={steps}") as run:
            run.finish()
            ours.append(run.rate() * per_sample)
        theirs.append(tuned_ddp(python, f"--model={model}", f"--steps={steps}")[f"{unit}_per_s"])

    leads = [a / b for a, b in zip(ours, theirs, strict=True)]
    print(f"{model}, {unit}/s: troupe {spread(ours, ',.0f')}, DDP {spread(theirs, ',.0f')}")
    print(f"troupe's lead, by round: {spread(leads, '.2f')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peer", required=True, help="a Python that has PyTorch, and finds the troupe package"
    )
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    for model in MODELS:
        compare(args.peer, model, args.rounds)

    torchrun = torchrun_pauses(args.peer, 3)
    with training(args.peer, "mlp", "--steps=100000000", "--elastic") as run:
        seconds = pauses(run, 2 * args.rounds)
        times = [event["time"] for event in run.events("step")]
    print(
        f"troupe: {spread(seconds, '.3f')} s, and none lost, {median(torchrun) / median(seconds):.0f}x faster"
    )
    longest = max(b - a for a, b in zip(times, times[1:], strict=False))
    print(f"The longest time between two steps, newcomers' starts included: {longest:.3f} s")


if __name__ == "__main__":
    main()
