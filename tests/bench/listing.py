"""How long `troupe jobs` takes, from the shell, among 100,000 ended jobs.

Ten owners really submit them, as arrays. No node runs them: some are cancelled, and some fail for waiting on
those. Each figure is that of a whole command, with its TLS handshake.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from files import Cluster

OWNERS, ARRAYS_EACH, ARRAY_JOBS = 10, 10, 1000
ROUNDS = 20


def troupe(cluster: Cluster, *words: object) -> str:
    command = [cluster.troupe, *map(str, words)]
    return subprocess.check_output(
        command, cwd=cluster.project, env=cluster.env, text=True, stderr=subprocess.DEVNULL
    )


def fill(cluster: Cluster) -> None:
    for owner in range(OWNERS):
        troupe(cluster, "token", "create", f"owner{owner}", "--out", cluster.home / f"owner{owner}.yaml")
    for array in range(OWNERS * ARRAYS_EACH):
        own = ["--cluster", cluster.home / f"owner{array % OWNERS}.yaml"]
        first = troupe(cluster, "submit", *own, "--name", f"prepare-{array}", "-n", 1, "--", "true").strip()
        flags = ["--name", f"sweep-{array}", "--array", f"1-{ARRAY_JOBS - 1}", "--after", first]
        last = troupe(cluster, "submit", *own, *flags, "-n", 1, "--", "python3", "train.py").split()[-1]
        troupe(cluster, "cancel", first)
        while "failed" not in troupe(cluster, "status", last):
            time.sleep(0.05)


def measure(cluster: Cluster, label: str, *words: object) -> None:
    seconds = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        lines = troupe(cluster, *words).count("\n")
        seconds.append(time.perf_counter() - began)
    print(f"{label:44} {lines:5} lines  median {median(seconds):.3f} s, longest {max(seconds):.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("troupe", type=Path)
    with tempfile.TemporaryDirectory() as home:
        cluster = Cluster(str(parser.parse_args().troupe.resolve()), Path(home))
        cluster.project.mkdir()
        with cluster.daemon("scheduler", "--state", f"{home}/state"):
            fill(cluster)
            while troupe(cluster, "jobs", "--state", "queued", "--json").strip() != "[]":
                time.sleep(0.05)
            print(troupe(cluster, "jobs", "--limit", "all").count("\n") - 1, "ended jobs")
            for line in (
                "jobs",
                "jobs --state cancelled",
                "jobs --state succeeded",
                "jobs --name prepare-0",
                "jobs --name *are-1?",
                "jobs --since 2999-01-01",
                "jobs --owner owner0 --name sweep-0 --json",
                "status sweep-0[7]",
            ):
                measure(cluster, line, *line.split())
            own = ["--cluster", f"{home}/owner3.yaml"]
            measure(cluster, "jobs --state cancelled, as an owner", "jobs", *own, "--state", "cancelled")


if __name__ == "__main__":
    main()
