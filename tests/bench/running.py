"""Starting troupe on the benchmark job, and following its events."""

import argparse
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

JOB = Path(__file__).with_name("mlp.yaml")
PATIENCE = 300  # seconds
WARMUP = 20  # steps left out of every rate, as in torch_train.py
TUNING = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}

Event = dict[str, Any]


class Running:
    def __init__(self, command: list[str], out: Path) -> None:
        self.out = out
        self.started = time.time()
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def events(self, kind: str) -> list[Event]:
        path = self.out / "events.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def await_steps(self, count: int) -> list[int]:
        """Returns the workers' process ids."""
        while len(self.events("step")) < count:
            if self.process.poll() is not None or time.time() > self.started + PATIENCE:
                raise RuntimeError(f"{self.process.args!r} did not reach step {count}")
            time.sleep(0.05)
        return self.workers()

    def workers(self) -> list[int]:
        return [worker["pid"] for worker in self.events("membership")[-1]["workers"]]

    def rate(self) -> float:
        """Samples a second by the wall clock, so with reporting, which PyTorch's rate leaves out."""
        steps = self.events("step")
        seconds: float = steps[-1]["time"] - steps[WARMUP - 1]["time"]
        return int(sum(step["samples"] for step in steps[WARMUP:])) / seconds

    def finish(self, expected: int = 0) -> None:
        if self.process.wait(PATIENCE) != expected:
            raise RuntimeError(f"{self.process.args!r} exited with {self.process.returncode}")


@contextmanager
def started(command: Callable[[str], list[str]]) -> Iterator[Running]:
    """`command` takes the results folder."""
    with tempfile.TemporaryDirectory() as folder:
        run = Running(command(folder), Path(folder))
        try:
            yield run
        finally:
            run.process.send_signal(signal.SIGINT)
            run.process.wait(PATIENCE)


def running(troupe: str, *settings: str, job: Path = JOB) -> AbstractContextManager[Running]:
    return started(lambda out: [troupe, "run", str(job), "--out", out, *(f"--set={s}" for s in settings)])


def run_peer(command: list[str], **environment: str) -> Event:
    """Runs PyTorch or Ray, tuned and with no network but loopback. Returns the JSON that it prints last."""
    done = subprocess.run(
        [str(JOB.with_name("isolated.sh")), *command],
        env={name: value for name, value in {**os.environ, **TUNING, **environment}.items() if value},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    if done.returncode != 0:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-2000:]}")
    report: Event = json.loads(done.stdout.splitlines()[-1])
    return report


def torchrun(python: str) -> list[str]:
    """Of 2 workers, with one thread each."""
    launcher = [python, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    return ["env", "OMP_NUM_THREADS=1", "chrt", "-b", "0", *launcher]


def tuned_ddp(python: str, *flags: str) -> Event:
    """torch_train.py on 2 workers, at its best."""
    script = [
        str(JOB.with_name("torch_train.py")),
        "--mode=ddp",
        "--fused",
        "--flush-denormal",
        "--bucket-view",
        "--pin",
    ]
    return run_peer([*torchrun(python), *script, *flags])


def parse_arguments(description: str | None, rounds: int) -> argparse.Namespace:
    """Those of a benchmark that compares the troupe command with PyTorch."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("troupe")
    parser.add_argument("--peer", required=True, help="a Python that has PyTorch")
    parser.add_argument("--rounds", type=int, default=rounds)
    return parser.parse_args()


def spread(values: list[float], form: str) -> str:
    return f"{median(values):{form}} ({min(values):{form}} - {max(values):{form}})"
