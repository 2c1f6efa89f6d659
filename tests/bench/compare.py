"""Has two builds of troupe take turns at what train.py and recovery.py measure."""

import argparse
from collections import defaultdict
from collections.abc import Callable
from statistics import median

from recovery import ELASTIC, SIZES, pauses
from running import running, spread
from train import GPT_CONTEXT, GPT_STEPS, HERE, time_troupe


def mlp_rate(*settings: str) -> Callable[[str], float]:
    return lambda troupe: time_troupe(troupe, list(settings), defaultdict(float)).rate


def gpt_rate(troupe: str) -> float:
    with running(troupe, f"trainer.max_steps={GPT_STEPS}", job=HERE / "gpt.yaml") as run:
        run.finish()
        return run.rate() * GPT_CONTEXT


def pause(width: int) -> Callable[[str], float]:
    def measure(troupe: str) -> float:
        with running(troupe, *ELASTIC, f"model.sizes=[784, {width}, {width}, 10]") as run:
            return 1000 * median(pauses(run, 4 if width == min(SIZES.values()) else 1))

    return measure


MEASURES = {
    "MLP on shm, samples/s": mlp_rate(),
    "MLP on TCP, samples/s": mlp_rate("backend=gloo"),
    "MLP with a mirror, samples/s": mlp_rate("recovery.mirrors=1"),
    "GPT, tokens/s": gpt_rate,
    **{f"Recovery of a model {name}, ms": pause(width) for name, width in SIZES.items()},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old")
    parser.add_argument("new")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--only", default="", help="a part of the names of the measures to take")
    args = parser.parse_args()

    for name in (name for name in MEASURES if args.only in name):
        old: list[float] = []
        new: list[float] = []
        for turn in range(args.rounds):  # each goes first in half of them
            for troupe, found in [(args.old, old), (args.new, new)][:: 1 if turn % 2 else -1]:
                found.append(MEASURES[name](troupe))
        ratios = [b / a for a, b in zip(old, new, strict=True)]
        print(f"{name}: old {spread(old, ',.1f')}, new {spread(new, ',.1f')}", end="")
        print(f"; new / old {spread(ratios, '.3f')}", flush=True)


if __name__ == "__main__":
    main()
