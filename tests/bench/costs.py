"""What a mirror, exact mode and checkpoints cost on mlp.yaml."""

import argparse
from functools import partial
from statistics import mean

from interleave import step_seconds
from running import running, spread

TURNS, EVER = 3, 10**6
ENDLESS = [
    f"trainer.max_epochs={EVER}",
    f"checkpoint.every_steps={EVER}",
    "data.val=null",
    "recovery.timeout=1h",
]
FEATURES = {
    "nothing": [],
    "nothing again": [],  # which shows what the method can resolve
    "a mirror": ["recovery.mirrors=1"],
    "exact mode": ["trainer.micro_batch_size=64", "trainer.exact=true"],
}
PERIOD, CHECKPOINTS, QUOTED_PERIOD = 200, 30, 50  # the periods are in steps


def compare_jobs(troupe: str, rounds: int) -> None:
    jobs = {name: partial(running, troupe, *ENDLESS, *settings) for name, settings in FEATURES.items()}
    results = [step_seconds(jobs, TURNS) for _ in range(rounds)]
    print(f"A step takes {spread([each['nothing'] * 1e3 for each in results], '.2f')} ms")
    for name in list(FEATURES)[1:]:
        costs = [1 - each["nothing"] / each[name] for each in results]
        print(f"{name}: {spread(costs, '.1%')} of the throughput")


def checkpoint_cost(troupe: str) -> float:
    """Within one job. A checkpoint ends in the first half of a period, so the second is without one."""
    settings = f"checkpoint.every_steps={PERIOD}", f"trainer.max_steps={PERIOD * (CHECKPOINTS + 1)}"
    with running(troupe, *ENDLESS, *settings) as run:
        run.finish()
        times = [event["time"] for event in run.events("step")][PERIOD - 1 :: PERIOD // 2]

    halves = [after - before for before, after in zip(times, times[1:], strict=False)]
    with_it, without = mean(halves[0::2]), mean(halves[1::2])
    return float((with_it - without) / (with_it - without + without * QUOTED_PERIOD / (PERIOD // 2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("troupe")
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()

    compare_jobs(args.troupe, args.rounds)
    costs = [checkpoint_cost(args.troupe) for _ in range(args.rounds // 3)]
    print(f"a checkpoint every {QUOTED_PERIOD} steps: {spread(costs, '.1%')} of the throughput")


if __name__ == "__main__":
    main()
