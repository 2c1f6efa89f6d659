"""Runs the real troupe command, and finds every process that it started."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import time
import uuid
from pathlib import Path

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("TROUPE_BUILD", ROOT / "build"))
TROUPE = BUILD / "bin/troupe"
TROUPE_WITH_FAULTS = BUILD / "tests/bin/troupe"
SANITIZED = bool(os.environ.get("TROUPE_SANITIZE"))
PATIENCE = int(os.environ.get("TROUPE_TEST_PATIENCE", 120))  # seconds; only a hang takes this long
BACKENDS = ["shm", "gloo"]
CASES = [
    ROOT / "tests/reference/cases" / name
    for name in ("mlp-adam-mse", "mlp-adamw", "mlp-sgd-clip", "mlp-three-parameters")
]


GPT_CASE = ROOT / "tests/reference/cases/gpt2-adamw"
JOIN_CASES = sorted((ROOT / "tests/reference/cases").glob("join-*"))


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.01)
    return value


def processes_tagged(tag):
    """Command lines by process id."""
    found = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):  # not pathlib, since this runs after every command
        try:
            with open(f"/proc/{pid}/environ", "rb", buffering=0) as environment:
                if tag.encode() in environment.read():
                    found[int(pid)] = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
        except OSError:
            pass  # it has ended
    return found


def parent_of(pid):
    """0 if it has none, or has gone."""
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    return 0


def kill_together(pids):
    """So that none tells of another's death. Children go first, since a stopped orphan is woken."""

    def depth(pid):
        return 1 + depth(parent_of(pid)) if pid else 0

    children_first = sorted(pids, key=depth, reverse=True)
    for number, order in ((signal.SIGSTOP, children_first[::-1]), (signal.SIGKILL, children_first)):
        for pid in order:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


def is_frozen(pid):
    return "State:\tT" in Path(f"/proc/{pid}/status").read_text()


def require(*command):
    """Skips the test on a machine that cannot run this."""
    if not shutil.which(command[0]) or subprocess.run(command, capture_output=True).returncode != 0:
        pytest.skip(f"this machine cannot run: {shlex.join(command)}")


def after(script):
    """A prefix that runs a command once that script has prepared its process."""
    return ["sh", "-c", f'{script} && exec "$@"', "sh"]


def unshared(script):
    """As `after`, with mounts that only this command sees."""
    require("unshare", "--mount", "true")
    return ["unshare", "--mount", *after(script)]


def mounting(folder, size="16m"):
    """A prefix for a command that finds an empty disk of its own at that folder."""
    return unshared(f"mount -t tmpfs -o size={size} none {folder}")


def until_exists(path):
    """A line of shell that waits for the file."""
    return f"until [ -e {path} ]; do sleep 0.02; done"


def slow_disk(folder, bytes_per_second=None):
    """The environment in which TROUPE_WITH_FAULTS has that folder on the disk of slow_disk.c."""
    rate = {"TROUPE_SLOW_DISK_RATE": str(bytes_per_second)} if bytes_per_second else {}
    return {"TROUPE_SLOW_DISK": str(folder), **rate}


def contents(folder):
    """The text of each file there, by its path from there."""
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def probe(**options):
    return {"plugin": str(BUILD / "tests/plugins/probe.so"), **options}


def gated(**options):
    return {"plugin": str(BUILD / "tests/plugins/gated.so"), **options}


def defective(**options):
    return {"plugin": str(BUILD / "tests/plugins/defect.so"), **options}


def tensors(**options):
    return {"plugin": str(BUILD / "tests/plugins/tensors.so"), **options}


def faulty(**options):
    return {"plugin": str(BUILD / "tests/plugins/faulty.so"), **options}


def example(name, **options):
    return {"plugin": str(BUILD / f"examples/{name}.so"), **options}


def as_flags(settings):
    """`trainer__seed=1` sets trainer.seed."""
    for key, value in settings.items():
        text = yaml.safe_dump(value, default_flow_style=True, width=10**6).removesuffix("...\n")
        yield f"--set={key.replace('__', '.')}={text}"


class Results:
    """A job's results folder, `out`."""

    def events(self, kind=None):
        path = self.out / "events.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [event for event in map(json.loads, lines) if kind in (None, event["event"])]

    def last(self, kind):
        """Quick however long the job is. None if there is no such event."""
        path = self.out / "events.jsonl"
        text = path.read_text() if path.exists() else ""
        at = text.rfind(f'{{"event": "{kind}"', 0, text.rfind("\n"))
        return json.loads(text[at : text.index("\n", at)]) if at >= 0 else None

    def column(self, key, kind="step"):
        return [event[key] for event in self.events(kind)]

    def metric(self, name):
        return [(event["step"], event["value"]) for event in self.events("metric") if event["name"] == name]

    def log(self, rank):
        path = self.out / f"logs/rank-{rank}.log"
        return path.read_text() if path.exists() else ""

    def workers(self):
        """The process ids of the latest generation, by rank."""
        return [worker["pid"] for worker in self.events("membership")[-1]["workers"]]

    def checkpoints(self):
        return sorted(int(path.name[5:]) for path in self.out.glob("checkpoints/step-*"))

    def weights(self):
        return load_file(self.out / "model.safetensors")

    def model_bytes(self):
        return (self.out / "model.safetensors").read_bytes()


class Faults:
    """Arms the fault points of TROUPE_WITH_FAULTS, as faults.c describes."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        self.options = {"program": [TROUPE_WITH_FAULTS], "env": {"TROUPE_FAULTS": str(folder)}}

    def arm(self, who, point, step="any", action="kill"):
        draft = self.folder / "draft"
        draft.write_text(action)
        draft.rename(self.folder / f"{who}.{point}.{step}")

    def hold(self, *steps):
        """Has every worker wait as it begins those steps."""
        for step in steps:
            self.arm("all", "step", step)

    def await_held(self, results, step):
        """Returns the workers' process ids, once all wait and what they have done is reported."""

        def held():
            pids = results.events("membership") and results.workers()
            is_there = pids and results.column("step")[-1:] in ([step - 1], [])
            is_there = is_there and (step == 1 or results.events("step"))
            return is_there and all((self.folder / f"{pid}.held").exists() for pid in pids) and pids

        return wait_until(held, f"the workers wait at step {step}")

    def await_holding(self, pid):
        wait_until((self.folder / f"{pid}.held").exists, f"process {pid} waits at a fault point")

    def disarm(self, who, point, step="any"):
        (self.folder / f"{who}.{point}.{step}").unlink()

    def release(self, step):
        (self.folder / f"all.step.{step}").unlink()

    def have_fired(self):
        return all(path.suffix in (".fired", ".held") for path in self.folder.iterdir())


class Run(Results):
    """One troupe command. All its descendants inherit a tag in their environment."""

    def __init__(self, folder, arguments, out=None, env=None, program=(TROUPE,), **popen):
        self.tag = f"TROUPE_TEST_{uuid.uuid4().hex}"
        self.out = out
        self._stdout, self._stderr = folder / f"{self.tag}.out", folder / f"{self.tag}.err"
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            self.process = subprocess.Popen(
                [*program, *map(str, arguments)],
                cwd=folder,
                env={**os.environ, self.tag: "1", **(env or {})},
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr, **popen},
            )

    @property
    def stdout(self):
        return self._stdout.read_text(errors="backslashreplace")

    @property
    def stdout_bytes(self):
        return self._stdout.read_bytes()

    @property
    def stderr(self):
        return self._stderr.read_text(errors="replace")

    def processes(self):
        return processes_tagged(self.tag)

    def pid_of(self, role):
        return next(pid for pid, command in self.processes().items() if role in command)

    def finish(self, status=0):
        assert self.process.wait(PATIENCE) == status, self.stderr[-4000:]
        assert self.processes() == {}
        assert "Sanitizer" not in self.stderr and "runtime error" not in self.stderr, self.stderr[-4000:]
        return self

    def signal_all(self, number):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill_all(self):
        self.signal_all(signal.SIGKILL)
        self.process.wait()

    def await_training(self):
        """Returns the workers' process ids."""
        wait_until(lambda: self.events("step") or self.process.poll() is not None, "the first step")
        assert self.process.poll() is None, self.stderr
        return self.workers()


class Project:
    """A folder with a small job: 50 samples, so four steps to an epoch."""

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

    def start(self, *flags, options=None, **settings):
        out = self.folder / f"out-{len(self.runs)}"
        return self.command(
            "run", "job.yaml", "--out", out, *flags, *as_flags(settings), out=out, **(options or {})
        )

    def train(self, *flags, **settings):
        return self.start(*flags, **settings).finish()

    def refusal(self, *flags, **settings):
        """What a job that must be refused before it starts is told."""
        run = self.start(*flags, **settings).finish(2)
        assert not run.out.exists()
        return run.stderr


# A job that trains until it is stopped, and meanwhile neither logs nor saves.
ENDLESS = {"trainer__max_epochs": 10**9, "trainer__log_every": 10**9, "checkpoint__every_steps": 10**9}

# A job of 12 steps whose bytes no failure may change. Its optimizer has state; its rate and clipping vary.
EXACT = {
    "model__sizes": [4, 90, 70, 3],
    "schedule": {"name": "cosine", "warmup_steps": 2},
    "trainer": {
        "max_epochs": 3,
        "batch_size": 16,
        "micro_batch_size": 3,
        "exact": True,
        "clip_grad_norm": 0.7,
    },
}

# The same for a transformer, in 8 steps.
GPT = {
    "model": {"plugin": "gpt2", "layers": 2, "heads": 3, "width": 24, "context": 19, "vocab": 61},
    "data": {
        "train": {"tokens": str(GPT_CASE / "train-1000.npy")},
        "val": {"tokens": str(GPT_CASE / "val-200.npy")},
    },
    "trainer": {"max_steps": 8, "batch_size": 10, "micro_batch_size": 2, "exact": True, "clip_grad_norm": 1},
}


def assert_same_events(results, reference, last_step=None):
    """Each step and validation is reported once, unless a rollback precedes its repeat. With `last_step`,
    the job was stopped there, perhaps before its validation."""

    def comparable(events):
        kept = []
        for event in events:
            if event["event"] == "rollback":
                kept = [earlier for earlier in kept if earlier["step"] <= event["step"]]
            elif event["event"] in ("step", "validation") and (not last_step or event["step"] < last_step):
                kept.append({key: value for key, value in event.items() if key not in ("time", "world_size")})
        return kept

    assert comparable(results.events()) == comparable(reference.events())


def assert_same_training(results, reference):
    assert results.model_bytes() == reference.model_bytes()
    assert_same_events(results, reference)
