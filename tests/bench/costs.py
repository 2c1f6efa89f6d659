"""What a feature costs on mlp.yaml: its steps against plain ones, in alternating rounds."""

import argparse
from pathlib import Path

from running import running, spread

MICRO = "trainer.micro_batch_size=64"
NO_CHECKPOINT = "checkpoint.every_steps=1000000"


def rate(troupe: str, settings: list[str]) -> float:
    with running(troupe, "trainer.max_epochs=2", "data.val=null", NO_CHECKPOINT, *settings) as run:
        run.finish()
        return run.rate()


def meeting_share(troupe: str, setting: str) -> float:
    """Of hooks and votes, on the worker that spends least there: the other's time is mostly its wait."""
    with running(troupe, setting) as run:
        run.finish()
        profiles = [{p["name"]: p["seconds"] for p in event["phases"]} for event in run.events("profile")]
        return float(min((p["callbacks"] + p["vote"]) / sum(p.values()) for p in profiles))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("troupe")
    parser.add_argument("what", choices=["callbacks", "recovery"])
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()

    idle = Path(args.troupe).resolve().parents[1] / "tests/plugins/idle.so"
    ten = f"callbacks=[{', '.join([str(idle)] * 10)}]"
    comparisons: dict[str, tuple[list[str], list[str]]] = {"ten idle callbacks": ([], [ten])}
    if args.what == "recovery":
        comparisons = {
            "a mirror": ([], ["recovery.mirrors=1"]),
            "exact mode": ([MICRO], [MICRO, "trainer.exact=true"]),
            "a checkpoint every 50 steps": ([], ["checkpoint.every_steps=50"]),
        }

    for name, (plain, featured) in comparisons.items():
        costs = [1 - rate(args.troupe, featured) / rate(args.troupe, plain) for _ in range(args.rounds)]
        print(f"{name}: {spread(costs, '.1%')} of the throughput")
    if args.what == "callbacks":
        shares = [
            meeting_share(args.troupe, ten) - meeting_share(args.troupe, "callbacks=")
            for _ in range(args.rounds)
        ]
        print(f"what they add to hooks and votes: {spread(shares, '.2%')} of a step")


if __name__ == "__main__":
    main()
