"""What a command's folder costs: many small files up and back, and following them while nothing changes."""

import argparse
import os
import subprocess
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from running import PATIENCE, spread

FILE_BYTES, FILES_A_FOLDER = 1024, 1000
QUIET_SECONDS = 60

Metrics = dict[str, float]


class Cluster:
    def __init__(self, troupe: str, home: Path) -> None:
        self.troupe, self.home = troupe, home
        self.project = home / "project"
        self.env = {**os.environ, "TROUPE_CLUSTER": str(home / "state/cluster.yaml")}
        self.daemons: dict[str, int] = {}

    @contextmanager
    def daemon(self, name: str, *flags: str) -> Iterator[None]:
        with subprocess.Popen([self.troupe, name, *flags], env=self.env, stderr=subprocess.PIPE) as process:
            try:
                assert process.stderr
                process.stderr.readline()  # it listens, or has joined
                threading.Thread(target=process.stderr.read).start()  # or a full pipe would stop it
                self.daemons[name] = process.pid
                yield
            finally:
                process.terminate()

    def call(self, *arguments: str) -> tuple[float, float]:
        """Returns its seconds, and its peak MiB."""
        began = time.monotonic()
        process = subprocess.Popen(
            [self.troupe, *arguments], cwd=self.project, env=self.env, stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != 0:
            raise RuntimeError(f"troupe {arguments[0]} exited with {process.returncode}")
        return time.monotonic() - began, usage.ru_maxrss / 1024

    def await_file(self, name: str) -> None:
        deadline = time.monotonic() + PATIENCE
        while not (self.home / name).exists():
            if time.monotonic() > deadline:
                raise RuntimeError(f"{name} did not appear")
            time.sleep(0.01)

    def peak_mib(self, name: str) -> float:
        status = Path(f"/proc/{self.daemons[name]}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    def cpu_seconds(self, name: str) -> float:
        tasks = Path(f"/proc/{self.daemons[name]}/task").iterdir()
        return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


@contextmanager
def cluster_with_files(troupe: str, count: int, *node_flags: str) -> Iterator[Cluster]:
    with ExitStack() as stack:
        cluster = Cluster(troupe, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        cluster.project.mkdir()
        for i in range(count):
            path = cluster.project / f"images/{i // FILES_A_FOLDER}/{i}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(os.urandom(FILE_BYTES))
        os.sync()
        stack.enter_context(cluster.daemon("scheduler", "--state", str(cluster.home / "state")))
        stack.enter_context(cluster.daemon("node", "--work", str(cluster.home / "work"), *node_flags))
        yield cluster


def round_trip(troupe: str, count: int) -> Metrics:
    """The job renames the folder, which costs it nothing, and makes every file a new one."""
    with cluster_with_files(troupe, count) as cluster:
        began = time.monotonic()
        subprocess.run("cp -a project copy && sync", shell=True, cwd=cluster.home, check=True)
        copying = time.monotonic() - began

        metrics = {}
        metrics["submit, s"], metrics["submit, MiB"] = cluster.call(
            "submit", "-n1", "--", "mv", "images", "made"
        )
        metrics["to the node and back, s"], _ = cluster.call("wait", "1")
        metrics["fetch, s"], metrics["fetch, MiB"] = cluster.call("fetch", "1", "--out", "out")
        metrics["in all, s"] = sum(value for name, value in metrics.items() if name.endswith(", s"))
        metrics["cp -a and sync, s"] = copying
        for name in cluster.daemons:
            metrics[f"{name}, MiB"] = cluster.peak_mib(name)
        subprocess.run(["diff", "-r", "images", "out/files/made"], cwd=cluster.project, check=True)
        return dict(sorted(metrics.items(), key=lambda item: item[0].endswith("MiB")))


def quiet_job(troupe: str, count: int) -> Metrics:
    """Percent of a core, heartbeats and all."""
    with cluster_with_files(troupe, count) as cluster:
        cluster.call("submit", "-n1", "--", "sh", "-c", "touch started; exec sleep 3600")
        cluster.await_file("state/jobs/1/files/started")
        before = {name: cluster.cpu_seconds(name) for name in cluster.daemons}
        time.sleep(QUIET_SECONDS)
        return {
            name: 100 * (cluster.cpu_seconds(name) - then) / QUIET_SECONDS for name, then in before.items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("troupe", type=os.path.abspath)
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    few, many = arguments.files // 10, arguments.files
    metrics: dict[str, dict[int, list[float]]] = defaultdict(lambda: {few: [], many: []})
    for _ in range(arguments.rounds):
        for count in few, many:
            for name, value in round_trip(arguments.troupe, count).items():
                metrics[name][count].append(value)

    print(f"{'':26}{few:>24,}{many:>24,}   ratio")
    for name, values in metrics.items():
        ratio = median(values[many]) / median(values[few])
        print(f"{name:26}{spread(values[few], '.2f'):>24}{spread(values[many], '.2f'):>24}{ratio:8.1f}")
    for name, percent in quiet_job(arguments.troupe, many).items():
        print(f"a quiet job with {many:,} files costs the {name} {percent:.2f}% of a core")


if __name__ == "__main__":
    main()
