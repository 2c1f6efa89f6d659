"""What callbacks add to a step: jobs with and without them, in turn."""

import argparse
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from interleave import step_seconds
from running import Running, parse_arguments, running, spread, started

HERE = Path(__file__).parent
TURNS, EVER, PATIENT = 25, 10**6, "recovery.timeout=1h"

Training = AbstractContextManager[Running]


def hook_share(troupe: str, callbacks: str) -> float:
    """Of hooks and votes, on the worker that spends least there: the other's time is mostly its wait."""
    with running(troupe, f"callbacks={callbacks}") as run:
        run.finish()
        profiles = [{p["name"]: p["seconds"] for p in event["phases"]} for event in run.events("profile")]
        return float(min((p["callbacks"] + p["vote"]) / sum(p.values()) for p in profiles))


def measure_idle(args: argparse.Namespace) -> None:
    idle = Path(args.troupe).resolve().parents[1] / "tests/plugins/idle.so"
    ten = f"[{', '.join([str(idle)] * 10)}]"
    shares = [hook_share(args.troupe, ten) - hook_share(args.troupe, "") for _ in range(args.rounds)]
    print(f"ten idle callbacks add {spread(shares, '.2%')} of the MLP's step to hooks and votes")


def compare(title: str, train: Callable[[str], Training], rounds: int) -> None:
    """A second job with no callback shows what the method can resolve."""
    ways = {"plain": "", "plain again": "", "ema": "[ema]", "grad_norms": "[grad_norms]"}
    jobs = {name: partial(train, callbacks) for name, callbacks in ways.items()}
    results = [step_seconds(jobs, TURNS) for _ in range(rounds)]

    print(f"{title}: a step takes {spread([each['plain'] * 1e3 for each in results], '.1f')} ms")
    for name in list(ways)[1:]:
        print(f"  {name} adds {spread([each[name] / each['plain'] - 1 for each in results], '.1%')}")


def main() -> None:
    args = parse_arguments(__doc__, rounds=7)

    def natively(callbacks: str) -> Training:
        endless = f"trainer.max_steps={EVER}", f"trainer.max_epochs={EVER}", f"checkpoint.every_steps={EVER}"
        return running(args.troupe, f"callbacks={callbacks}", PATIENT, *endless, job=HERE / "gpt.yaml")

    def under_loop(callbacks: str) -> Training:
        program = [args.peer, str(HERE / "torch_loop.py"), "gpt", f"--steps={EVER}"]
        flags = ["-n", "2", f"--set=callbacks={callbacks}", f"--set={PATIENT}"]
        return started(lambda out: [args.troupe, "run", *flags, "--out", out, "--", *program])

    measure_idle(args)
    compare("the GPT", natively, args.rounds)
    compare("the GPT under Loop", under_loop, args.rounds)


if __name__ == "__main__":
    main()
