"""Runs the real troupe command, and finds every process that it started."""

import json
import os
import signal
import subprocess
import time
import uuid
from pathlib import Path

import numpy as np
import yaml
from safetensors.numpy import load_file

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("TROUPE_BUILD", ROOT / "build"))
TROUPE = BUILD / "bin/troupe"
SANITIZED = bool(os.environ.get("TROUPE_SANITIZE"))
PATIENCE = 120  # seconds; only a hang takes this long
BACKENDS = ["shm", "gloo"]
CASES = [
    ROOT / "tests/reference/cases" / name
    for name in ("mlp-adam-mse", "mlp-adamw", "mlp-sgd-clip", "mlp-three-parameters")
]


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.01)
    return value


def probe(**options):
    return {"plugin": str(BUILD / "tests/plugins/probe.so"), **options}


def gated(**options):
    return {"plugin": str(BUILD / "tests/plugins/gated.so"), **options}


class Run:
    """One troupe command. All its descendants inherit a tag in their environment."""

    def __init__(self, folder, arguments, out=None, env=None, **popen):
        self.tag = f"TROUPE_TEST_{uuid.uuid4().hex}"
        self.out = out
        self._stdout, self._stderr = folder / f"{self.tag}.out", folder / f"{self.tag}.err"
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            self.process = subprocess.Popen(
                [TROUPE, *map(str, arguments)],
                cwd=folder,
                env={**os.environ, self.tag: "1", **(env or {})},
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr, **popen},
            )

    @property
    def stdout(self):
        return self._stdout.read_text()

    @property
    def stderr(self):
        return self._stderr.read_text(errors="replace")

    def processes(self):
        """Command lines by process id."""
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            try:
                if self.tag.encode() in (entry / "environ").read_bytes():
                    found[int(entry.name)] = (entry / "cmdline").read_text().split("\0")
            except OSError:
                pass  # it has ended
        return found

    def pid_of(self, role):
        return next(pid for pid, command in self.processes().items() if role in command)

    def finish(self, status=0):
        assert self.process.wait(PATIENCE) == status, self.stderr[-4000:]
        assert self.processes() == {}
        assert "Sanitizer" not in self.stderr and "runtime error" not in self.stderr, self.stderr[-4000:]
        return self

    def kill_all(self):
        for pid in self.processes():
            try:
                os.kill(pid, signal.SIGKILL)
            except ProcessLookupError:
                pass
        self.process.wait()

    def events(self, kind=None):
        path = self.out / "events.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [event for event in map(json.loads, lines) if kind in (None, event["event"])]

    def column(self, key, kind="step"):
        return [event[key] for event in self.events(kind)]

    def log(self, rank):
        path = self.out / f"logs/rank-{rank}.log"
        return path.read_text() if path.exists() else ""

    def await_training(self):
        """Returns the workers' process ids."""
        wait_until(lambda: self.events("step") or self.process.poll() is not None, "the first step")
        assert self.process.poll() is None, self.stderr
        return [worker["pid"] for worker in self.events("membership")[0]["workers"]]

    def weights(self):
        return load_file(self.out / "model.safetensors")

    def model_bytes(self):
        return (self.out / "model.safetensors").read_bytes()


class Project:
    """A folder with a small job: 50 samples, so four steps to an epoch. `trainer__seed=1` sets a key."""

    JOB = (
        "name: small\n"
        "workers: 2\n"
        "model: {plugin: mlp, sizes: [4, 9, 3]}\n"
        "data:\n"
        "  train: {x: x.npy, y: y.npy}\n"
        "  val: {x: val-x.npy, y: val-y.npy}\n"
        "optimizer: {name: adamw, lr: 0.01}\n"
        "trainer: {max_epochs: 2, batch_size: 16}\n"
    )

    def __init__(self, folder):
        self.folder, self.runs = folder, []
        self.job = folder / "job.yaml"
        self.job.write_text(self.JOB)
        rng = np.random.default_rng(0)
        self.x = rng.normal(size=(50, 4)).astype(np.float32)
        self.y = self.x[:, :3].argmax(1)
        self.source("", self.x, self.y)
        self.source("val-", self.x[:20], self.y[:20])

    def source(self, prefix, x, y):
        np.save(self.folder / f"{prefix}x.npy", x)
        np.save(self.folder / f"{prefix}y.npy", y)
        return {"x": f"{prefix}x.npy", "y": f"{prefix}y.npy"}

    def command(self, *arguments, **options):
        self.runs.append(Run(self.folder, arguments, **options))
        return self.runs[-1]

    def start(self, *, options=None, **settings):
        out = self.folder / f"out-{len(self.runs)}"
        arguments = ["run", "job.yaml", "--out", out]
        for key, value in settings.items():
            text = yaml.safe_dump(value, default_flow_style=True).removesuffix("...\n")
            arguments += ["--set", f"{key.replace('__', '.')}={text}"]
        return self.command(*arguments, out=out, **(options or {}))

    def train(self, **settings):
        return self.start(**settings).finish()

    def refusal(self, **settings):
        """What a job that must be refused before it starts is told."""
        run = self.start(**settings).finish(2)
        assert not run.out.exists()
        return run.stderr
