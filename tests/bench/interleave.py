"""Resolves small differences between jobs on a noisy machine. They all run at once, and take short turns on
the cores, so that the machine's slow and fast spells fall on all alike."""

import os
import random
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from statistics import mean

from running import WARMUP, Running

TURN = 0.5  # seconds


def send(workers: list[int], number: signal.Signals) -> None:
    for pid in workers:
        os.kill(pid, number)


def take_turn(workers: list[int]) -> tuple[float, float]:
    send(workers, signal.SIGCONT)
    start = time.time()
    time.sleep(TURN)
    end = time.time()
    send(workers, signal.SIGSTOP)
    return start, end


def mean_step(run: Running, turns: list[tuple[float, float]]) -> float:
    """Of the steps that lie whole in a turn."""
    times = [event["time"] for event in run.events("step")]
    steps = zip(times, times[1:], strict=False)
    return float(mean(b - a for a, b in steps if any(start < a and b < end for start, end in turns)))


def step_seconds(
    jobs: Mapping[str, Callable[[], AbstractContextManager[Running]]], turns: int
) -> dict[str, float]:
    """Each job must train for ever, and have a recovery.timeout that outlasts its waits."""
    with ExitStack() as stack:
        runs, workers = {}, {}
        for name, start in jobs.items():
            runs[name] = stack.enter_context(start())
            workers[name] = runs[name].await_steps(WARMUP)
            send(workers[name], signal.SIGSTOP)
            stack.callback(send, workers[name], signal.SIGCONT)

        taken: dict[str, list[tuple[float, float]]] = {name: [] for name in jobs}
        for _ in range(turns):
            for name in random.sample(list(jobs), len(jobs)):
                taken[name].append(take_turn(workers[name]))
        return {name: mean_step(run, taken[name]) for name, run in runs.items()}
