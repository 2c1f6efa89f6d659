"""How late heartbeats come while a cluster takes in a large upload and removes a folder of many files."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from files import Cluster, cluster_with_files

BLOCK_BYTES = 1 << 20

# It trains all along, and sends five heartbeats a second.
NEIGHBOUR = """
model: {plugin: mlp, sizes: [4, 3]}
data: {train: {csv: table.csv, label: y}}
trainer: {max_steps: 1000000000000, batch_size: 2}
checkpoint: {every_steps: 1000000000000}
recovery: {stop_timeout: 1s}
callbacks: [{plugin: PLUGIN, pace_us: 50000}]
"""

# It waits once its files are made, so that their removal falls within the upload.
MAKE_FILES = """
import os, sys, time
for i in range(int(sys.argv[1])):
    if i % 1000 == 0:
        os.mkdir(folder := str(i))
    open(f"{folder}/{i}", "w").close()
open("made", "w").close()
while not os.path.exists(sys.argv[2]):
    time.sleep(0.1)
"""


def delay(cluster: Cluster) -> float:
    listing = subprocess.check_output([cluster.troupe, "nodes", "--json"], env=cluster.env)
    return float(json.loads(listing)[0]["heartbeat_delay"])


def write_random(path: Path, size: int) -> None:
    block = os.urandom(BLOCK_BYTES)
    with path.open("wb") as file:
        for _ in range(size // BLOCK_BYTES):
            file.write(block)


def start_neighbour(cluster: Cluster) -> None:
    plugin = Path(cluster.troupe).parents[1] / "tests/plugins/defect.so"
    (cluster.project / "table.csv").write_text("a,b,c,d,y\n" + "1,2,3,4,x\n4,1,2,3,y\n3,4,1,2,z\n" * 100)
    (cluster.project / "job.yaml").write_text(NEIGHBOUR.replace("PLUGIN", str(plugin)))
    cluster.call("submit", "job.yaml")


def measure(troupe: str, gibibytes: int, count: int) -> str:
    with cluster_with_files(troupe, 0, "--cpus", "3") as cluster:
        start_neighbour(cluster)
        go = cluster.home / "go"
        cluster.call("submit", "-n1", "--", sys.executable, "-c", MAKE_FILES, str(count), str(go))
        cluster.await_file("state/jobs/2/files/made")
        write_random(cluster.project / "large", gibibytes << 30)
        before = delay(cluster)

        began = time.monotonic()
        command = [troupe, "submit", "-n1", "--wait", "--", "true"]
        with subprocess.Popen(
            command, cwd=cluster.project, env=cluster.env, stdout=subprocess.DEVNULL
        ) as upload:
            go.touch()
            cluster.call("wait", "2")
            cluster.call("remove", "2")
        while any(
            (cluster.home / folder).exists() for folder in ("work/jobs/2", "work/jobs/3", "state/jobs/2")
        ):
            time.sleep(0.1)
        seconds, late = time.monotonic() - began, delay(cluster)

        neighbour = json.loads(subprocess.check_output([troupe, "status", "1", "--json"], env=cluster.env))
        if upload.returncode != 0 or (neighbour["state"], neighbour["restarts"]) != ("running", 0):
            raise RuntimeError(
                f"the upload exited with {upload.returncode}, and its neighbour is {neighbour}"
            )
        cluster.call("cancel", "1")
        return f"in {seconds:.0f} s, the latest heartbeat was {late:.3f} s late; before that, {before:.3f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("troupe", type=os.path.abspath)
    parser.add_argument("--gibibytes", type=int, default=4)
    parser.add_argument("--files", type=int, default=500_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for _ in range(arguments.rounds):
        print(measure(arguments.troupe, arguments.gibibytes, arguments.files), flush=True)


if __name__ == "__main__":
    main()
