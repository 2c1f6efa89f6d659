"""Starting troupe on the benchmark job, and following its events."""

import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

JOB = Path(__file__).with_name("mlp.yaml")
PATIENCE = 300  # seconds

Event = dict[str, Any]


class Running:
    def __init__(self, troupe: str, out: Path, settings: list[str]) -> None:
        self.out = out
        self.started = time.time()
        command = [troupe, "run", str(JOB), "--out", str(out), *(f"--set={s}" for s in settings)]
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
        return [worker["pid"] for worker in self.events("membership")[0]["workers"]]

    def finish(self, expected: int = 0) -> None:
        if self.process.wait(PATIENCE) != expected:
            raise RuntimeError(f"{self.process.args!r} exited with {self.process.returncode}")


@contextmanager
def running(troupe: str, *settings: str) -> Iterator[Running]:
    with tempfile.TemporaryDirectory() as folder:
        run = Running(troupe, Path(folder), list(settings))
        try:
            yield run
        finally:
            run.process.terminate()
            run.process.wait(PATIENCE)
