"""Kills workers of mlp.yaml, with one mirror, beside torchrun's restart from a checkpoint."""

import os
import signal
import time
from pathlib import Path
from statistics import median

from running import PATIENCE, Running, parse_arguments, run_peer, running, spread

ELASTIC = [
    "workers={min: 1, max: 2}",
    "trainer.max_epochs=100000",
    "checkpoint.every_steps=1000000",
    "data.val=null",
]
SIZES = {"the benchmark's": 512, "10 times as large": 2200, "100 times as large": 7800}
RATE_SECONDS, KILL_EVERY = 40, 5


def await_full_strength(run: Running, generations: int) -> None:
    deadline = time.monotonic() + PATIENCE
    while len(groups := run.events("membership")) < generations or len(groups[-1]["workers"]) < 2:
        if time.monotonic() > deadline or run.process.poll() is not None:
            raise RuntimeError("the worker was not replaced")
        time.sleep(0.3)  # reading the events takes a core from the workers
    run.await_steps(groups[-1]["step"] + 3)


def pauses(run: Running, kills: int) -> list[float]:
    """From each kill to the end of the first step that the survivor takes in its new group."""
    found = []
    await_full_strength(run, 1)
    for kill in range(kills):
        generations, victim = len(run.events("membership")), run.workers()[kill % 2]
        killed = time.time()
        os.kill(victim, signal.SIGKILL)
        time.sleep(0.5)
        await_full_strength(run, generations + 1)
        regrouped = run.events("membership")[generations]["step"]
        found.append(run.events("step")[regrouped]["time"] - killed)

    steps = [event["step"] for event in run.events("step")]
    if run.events("rollback") or steps != list(range(1, len(steps) + 1)):
        raise RuntimeError("a step was lost")
    return found


def usual_step(run: Running) -> float:
    """The median of those that two workers took, in seconds."""
    steps = run.events("step")
    pairs = zip(steps, steps[1:], strict=False)
    return float(median(b["time"] - a["time"] for a, b in pairs if a["world_size"] == b["world_size"] == 2))


def rate_over_time(troupe: str, kills: bool) -> float:
    with running(troupe, *ELASTIC) as run:
        await_full_strength(run, 1)
        began = time.monotonic()
        for turn in range(RATE_SECONDS // KILL_EVERY):
            victim = run.workers()[turn % 2]
            if kills:
                os.kill(victim, signal.SIGKILL)
            time.sleep(began + (turn + 1) * KILL_EVERY - time.monotonic())
        return run.rate()


def torchrun_pauses(python: str, rounds: int) -> list[float]:
    script = str(Path(__file__).with_name("torch_elastic.py"))
    reports = [run_peer([python, script], TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1") for _ in range(rounds)]
    torchrun = [report["kill_to_next_step_s"] for report in reports]
    print(
        f"torchrun: {spread(torchrun, '.2f')} s to the next step, and {reports[0]['steps_lost']} steps lost"
    )
    return torchrun


def main() -> None:
    args = parse_arguments(__doc__, rounds=3)

    torchrun = torchrun_pauses(args.peer, args.rounds)
    for name, width in SIZES.items():
        with running(args.troupe, *ELASTIC, f"model.sizes=[784, {width}, {width}, 10]") as run:
            seconds = pauses(run, args.rounds * (4 if width == 512 else 2))
            steps = [each / usual_step(run) for each in seconds]
        lead = f", {median(torchrun) / median(seconds):.0f}x faster" if width == 512 else ""
        print(f"troupe, a model {name}: {spread(seconds, '.3f')} s, and none lost{lead}")
        print(f"  That is {spread(steps, '.1f')} of its steps")

    kept = [
        rate_over_time(args.troupe, True) / rate_over_time(args.troupe, False) for _ in range(args.rounds)
    ]
    print(f"With a kill every {KILL_EVERY} s: {spread(kept, '.1%')} of the undisturbed throughput")


if __name__ == "__main__":
    main()
