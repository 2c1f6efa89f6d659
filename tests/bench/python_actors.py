"""Runs ray_core_costs.py on troupe and on tuned Ray in turn, in the same Python."""

import argparse
from pathlib import Path
from statistics import median

from running import run_peer, spread

RATES = {
    "sync_calls_per_s": "actor calls/s, one at a time",
    "async_calls_per_s": "actor calls/s, pipelined",
    "sync_tasks_per_s": "empty tasks/s, one at a time",
    "async_tasks_per_s": "empty tasks/s, pipelined",
}
TIMES = {
    "first_result_s": "ms from init to the first result",
    "first_put_s": "ms for the first put of 100 MB",
    "put_s": "ms for a later one",
    "get_s": "ms for its get",
    "read_s": "ms to read all that was got",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="a Python that has Ray, and can import troupe")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    command = ["chrt", "-b", "0", args.peer, str(Path(__file__).with_name("ray_core_costs.py"))]
    rounds = [(run_peer([*command[3:], "troupe"]), run_peer([*command, "ray"])) for _ in range(args.rounds)]
    for key, name in (RATES | TIMES).items():
        scale, form = (1, ",.0f") if key in RATES else (1e3, ".4g")
        troupe, ray = ([each[side][key] * scale for each in rounds] for side in (0, 1))
        lead = median(a / b if key in RATES else b / a for a, b in zip(troupe, ray, strict=True))
        print(f"{name}: troupe {spread(troupe, form)}, Ray {spread(ray, form)}: {lead:.3g}x")


if __name__ == "__main__":
    main()
