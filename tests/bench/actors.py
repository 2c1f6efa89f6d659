"""Runs `troupe-bench actors` and tuned Ray in turn."""

import argparse
import json
import subprocess
from collections.abc import Callable
from pathlib import Path
from statistics import median

from running import PATIENCE, Event, run_peer, spread


def creation(report: Event) -> float:
    seconds = report["create_to_reply_s"]
    return float(median(seconds) if isinstance(seconds, list) else seconds)


METRICS: dict[str, tuple[Callable[[Event], float], str]] = {
    "calls/s, one at a time": (lambda report: report["sync_calls_per_s"], ",.0f"),
    "calls/s, pipelined": (lambda report: report["async_calls_per_s"], ",.0f"),
    "seconds to a new actor's reply": (creation, ".3f"),
    "MiB an actor (PSS)": (
        lambda report: report["many"]["added"]["pss_mb"] / report["many"]["actors"],
        ".1f",
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench", help="troupe-bench")
    parser.add_argument("--peer", required=True, help="a Python that has Ray")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    ours, theirs = [], []
    for _ in range(args.rounds):
        ours.append(json.loads(subprocess.check_output([args.bench, "actors"], timeout=PATIENCE)))
        theirs.append(
            run_peer(["chrt", "-b", "0", args.peer, str(Path(__file__).with_name("ray_actors.py"))])
        )

    for name, (read, form) in METRICS.items():
        troupe, ray = [read(report) for report in ours], [read(report) for report in theirs]
        lead = median(troupe) / median(ray)
        print(f"{name}: troupe {spread(troupe, form)}, Ray {spread(ray, form)}: {lead:.3g}x")


if __name__ == "__main__":
    main()
