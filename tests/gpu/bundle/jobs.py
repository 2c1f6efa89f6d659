"""Starts troupe's jobs for a case, and reads their results."""

import json
import random
import re
import struct
from pathlib import Path
from typing import Any

from .case import Case, Failure

Keys = dict[str, Any]

# Ranks share the GPU, as separate hosts for NCCL, so its traffic goes over loopback.
SHARING = {"TROUPE_GPU_SHARING": "3", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
PYTHON_PACKAGES = ("torch", "numpy", "PyYAML", "safetensors", "cloudpickle")


class Job:
    def __init__(self, case: Case, *arguments: object, env: dict[str, str] | None = None) -> None:
        self._case = case
        self.out = case.folder / f"out-{len(list(case.folder.glob('command-*')))}"
        self.command = case.start(case.setup.troupe, "run", "--out", self.out, *arguments, env=env)

    def finish(self) -> "Job":
        """Its warnings go into the report, since one may say that a fused kernel took a slower path."""
        if warnings := re.findall(r"warning: (.*)", self.command.finish()):
            self._case.figures["warnings"] = sorted({*warnings, *self._case.figures.get("warnings", ())})
        return self

    def events(self, kind: str) -> list[Keys]:
        path = self.out / "events.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def column(self, key: str) -> list[Any]:
        return [event[key] for event in self.events("step")]

    def await_training(self) -> list[int]:
        """Returns the workers' process ids, by rank."""
        self.command.wait_until(lambda: self.events("step"), "its first step")
        return [worker["pid"] for worker in self.events("membership")[-1]["workers"]]

    def require_one_loss(self) -> None:
        """One of the first workers was replaced, the others stayed, and no step was lost."""
        groups = [{worker["pid"] for worker in event["workers"]} for event in self.events("membership")]
        steps, replaced = self.column("step"), len(groups[0] - groups[-1])
        self._case.figures |= {"generations": len(groups), "replaced": replaced}
        if self.events("rollback") or steps != list(range(1, len(steps) + 1)):
            raise Failure("the job lost or repeated steps")
        if replaced != 1:
            raise Failure(f"{replaced} workers were replaced, and not 1")


def start_native(case: Case, keys: Keys, env: dict[str, str] | None = None) -> Job:
    (case.folder / "job.yaml").write_text(json.dumps({"device": "cuda", **keys}))
    return Job(case, "job.yaml", env=SHARING | (env or {}))


def mlp_job(case: Case, sizes: list[int], samples: int, **trainer: Any) -> Keys:
    """On random bytes, as IDX."""
    rng = random.Random(0)
    header = struct.pack(">III", 0x802, samples, sizes[0])
    (case.folder / "x").write_bytes(header + rng.randbytes(samples * sizes[0]))
    labels = bytes(rng.choices(range(sizes[-1]), k=samples))
    (case.folder / "y").write_bytes(struct.pack(">II", 0x801, samples) + labels)
    data = {"train": {"x": "x", "y": "y"}, "normalize": {"std": 255}}
    return job_of({"plugin": "mlp", "sizes": sizes}, data, trainer)


def gpt_job(case: Case, sizes: dict[str, int], **trainer: Any) -> Keys:
    """On random words, which it soon begins to learn."""
    rng = random.Random(0)
    words = [bytes(rng.choices(range(ord("a"), ord("z")), k=rng.randrange(2, 9))) for _ in range(64)]
    (case.folder / "text").write_bytes(b" ".join(rng.choices(words, k=1 << 17)))
    return job_of({"plugin": "gpt2", **sizes}, {"train": {"text": "text"}}, trainer)


def job_of(model: Keys, data: Keys, trainer: Keys) -> Keys:
    """It takes no checkpoint before its end."""
    steps = trainer["max_steps"]
    return {
        "model": model,
        "data": data,
        "optimizer": {"name": "adamw"},
        "trainer": {"log_every": steps, **trainer},
        "checkpoint": {"every_steps": 2 * steps},
    }


def python_command(case: Case, program: str, *arguments: object) -> list[object]:
    case.need(*PYTHON_PACKAGES)
    setup, programs = case.setup, case.setup.root / "programs"
    variables = {
        "PYTHONPATH": f"{setup.root / 'python'}:{programs}",
        "TROUPE_BUILD": setup.root,
        **({"SIM_EAGER": 1} if setup.is_rehearsal else {}),
    }
    emulation = [programs / "emulated_gpu.py"] if setup.is_rehearsal else []
    settings = [f"{name}={value}" for name, value in variables.items()]
    return ["env", *settings, setup.python, *emulation, programs / program, *arguments]


def start_python(
    case: Case, workers: int, command: list[object], *settings: str, env: dict[str, str] | None = None
) -> Job:
    flags = [f"--set={each}" for each in ("device=cuda", *settings)]
    return Job(case, f"-n{workers}", *flags, "--", *command, env=SHARING | (env or {}))


def take_figures(folder: Path, name: str) -> Any:
    """What a program has given to gpu_place.report."""
    path = folder / f"{name}.json"
    figures = json.loads(path.read_text())
    path.unlink()
    return figures
