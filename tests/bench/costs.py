"""What a feature costs on mlp.yaml: jobs with and without it, which take short turns on the cores."""

import argparse
from functools import partial

from interleave import step_seconds
from running import running, spread

TURNS, EVER = 12, 10**6
ENDLESS = [f"trainer.max_epochs={EVER}", f"checkpoint.every_steps={EVER}", "data.val=null", "recovery.timeout=1h"]
FEATURES = {
    "nothing": [],
    "nothing again": [],  # which shows what the method can resolve
    "a mirror": ["recovery.mirrors=1"],
    "exact mode": ["trainer.micro_batch_size=64", "trainer.exact=true"],
    "a checkpoint every 50 steps": ["checkpoint.every_steps=50"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("troupe")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    jobs = {name: partial(running, args.troupe, *ENDLESS, *settings) for name, settings in FEATURES.items()}
    results = [step_seconds(jobs, TURNS) for _ in range(args.rounds)]
    print(f"A step takes {spread([each['nothing'] * 1e3 for each in results], '.2f')} ms")
    for name in list(FEATURES)[1:]:
        print(f"{name}: {spread([1 - each['nothing'] / each[name] for each in results], '.1%')} of the throughput")


if __name__ == "__main__":
    main()
