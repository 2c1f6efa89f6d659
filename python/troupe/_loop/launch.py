"""Attaches the program to its job. With no launcher, it starts a job whose one worker is this process."""

import faulthandler
import os
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import torch
import yaml
from torch.utils.data._utils import signal_handling

from .. import _engine
from .._command import PathLike, as_yaml, failure, started
from .._settings import Keys, job_of
from .._uncaught import TICKET, stop_reporting
from ..errors import Refused
from . import cuda

STDERR = 2  # and not sys.stderr, which a program may replace

# The training keys that a Loop acts on. The rest describe a loop, a model or data, which are the program's.
SECTIONS = ("backend", "callbacks", "checkpoint", "recovery")
TRAINER_KEYS = (
    *("clip_grad_norm", "clip_grad_value", "exact", "log_every", "max_epochs", "max_steps"),
    *("max_shard_size", "seed", "trace", "zero_stage"),
)
COUNTERPARTS = {
    "accumulate_grad_batches": "batches_per_step",
    "gradient_accumulation_steps": "batches_per_step",
    "deterministic": "exact",
    "mixed_precision": "torch.autocast",
    "scheduler": "keep={'scheduler': scheduler}",
}


def accepted_keys() -> list[str]:
    return [
        key
        for key in _engine.keys()
        if key.partition(".")[0] in SECTIONS or key.removeprefix("trainer.") in TRAINER_KEYS
    ]


def command_line(*flags: str) -> str:
    return shlex.join(["troupe", "run", *flags, "--", "python", *sys.orig_argv[1:]])


def refuse_other_launchers(environment: Mapping[str, str]) -> None:
    """Each of their processes would train alone, on all of the data."""

    def count(*names: str) -> int:
        return next((int(environment[name]) for name in names if environment.get(name, "").isdigit()), 1)

    tasks = count("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") if "SLURM_PROCID" in environment else 1
    for launcher, workers, is_found in (
        ("torchrun", count("WORLD_SIZE"), "TORCHELASTIC_RUN_ID" in environment),
        ("srun", tasks, False),
        ("mpirun", count("OMPI_COMM_WORLD_SIZE", "PMI_SIZE"), False),
        ("a launcher such as torchrun", count("WORLD_SIZE"), False),
    ):
        if is_found or workers > 1:
            prefix = "srun --ntasks-per-node=1 " if "SLURM_PROCID" in environment else ""
            raise Refused(
                f"this program was started by {launcher}, but troupe must start a Loop's workers: "
                f"{prefix}{command_line('-n', str(workers))}"
            )


@cache
def protect_loader_workers() -> None:
    """A batch system signals every process, and the program needs its forked workers until its checkpoint."""

    def set_both() -> None:
        torch._C._set_worker_signal_handlers()
        _engine.obey_only_parent()

    signal_handling._set_worker_signal_handlers = set_both  # type: ignore[attr-defined]


class Launch:
    def __init__(
        self,
        keywords: dict[str, Any],
        out: PathLike | None,
        resume: PathLike | None,
        also_accepted: Sequence[str] = (),
    ) -> None:
        self._host = ExitStack()
        self._process: subprocess.Popen[str] | None = None
        keys = job_of(keywords, "Loop", COUNTERPARTS)
        ticket = os.environ.get(TICKET)
        self.is_alone = not ticket
        if ticket and resume is not None:
            raise Refused(
                f"under a launcher, resume= is its flag: {command_line('--resume', os.fspath(resume))}"
            )

        stop_reporting()
        protect_loader_workers()
        if ticket:
            faulthandler.register(_engine.stack_signal(), file=STDERR)
        try:
            job, self.gpu = _engine.attach(
                ticket or self._start_host(keys, out, resume),
                as_yaml(keys),
                [*accepted_keys(), *also_accepted],
            )
        except BaseException:
            self._host.close()
            raise
        self.gpu = cuda.visible_index(self.gpu)
        self.job: Keys = yaml.safe_load(job)
        self.device = torch.device("cpu") if self.gpu < 0 else cuda.device_at(self.gpu)

    def _start_host(self, keys: Keys, out: PathLike | None, resume: PathLike | None) -> str:
        refuse_other_launchers(os.environ)
        name = Path(sys.argv[0]).stem if sys.argv[0].endswith(".py") else "python"
        flags = [
            f"--{flag}={os.fspath(value)}" for flag, value in (("out", out), ("resume", resume)) if value
        ]
        process = self._host.enter_context(started("_host", f"--name={name}", *flags, job=keys))
        assert process.stdout and process.stderr
        if not (ticket := process.stdout.readline().strip()):
            raise failure(process.wait(), process.stderr.read())
        self._process = process
        return ticket

    def start_device(self) -> None:
        """As soon as a failure can be reported. Its settings last until `close`."""
        if self.gpu >= 0:
            cuda.start(self.device)
            if self.setting("trainer.exact"):
                self._host.enter_context(cuda.deterministic())

    def setting(self, key: str, default: Any = None) -> Any:
        section, _, name = key.partition(".")
        value = self.job.get(section, default if not name else {})
        return value.get(name, default) if name else value

    def workers(self) -> tuple[int, int]:
        count = self.setting("workers")
        return (count["min"], count["max"]) if isinstance(count, dict) else (count, count)

    def close(self) -> None:
        """Once the engine has ended. The results are whole when this returns."""
        with self._host:
            if self._process:
                sys.stderr.write(self._process.communicate()[1])
                self._process = None
