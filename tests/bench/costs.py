"""What a feature costs on mlp.yaml: its steps against plain ones, in alternating rounds."""

import argparse

from running import running, spread

MICRO = "trainer.micro_batch_size=64"
NO_CHECKPOINT = "checkpoint.every_steps=1000000"


def rate(troupe: str, settings: list[str]) -> float:
    with running(troupe, "trainer.max_epochs=2", "data.val=null", NO_CHECKPOINT, *settings) as run:
        run.finish()
        return run.rate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("troupe")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()

    comparisons: dict[str, tuple[list[str], list[str]]] = {
        "a mirror": ([], ["recovery.mirrors=1"]),
        "exact mode": ([MICRO], [MICRO, "trainer.exact=true"]),
        "a checkpoint every 50 steps": ([], ["checkpoint.every_steps=50"]),
    }
    for name, (plain, featured) in comparisons.items():
        costs = [1 - rate(args.troupe, featured) / rate(args.troupe, plain) for _ in range(args.rounds)]
        print(f"{name}: {spread(costs, '.1%')} of the throughput")


if __name__ == "__main__":
    main()
