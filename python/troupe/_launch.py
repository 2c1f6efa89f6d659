"""Runs a call on the workers of a job, here or on a cluster, and reads the job's results."""

import json
import math
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from . import _bundle
from ._command import ON_A_NODE, STDIN, PathLike, failure, is_on_terminal, relay, started
from ._folders import claim_folder
from ._remote import current
from ._settings import Keys, look_up, put
from .client import Client, Record
from .errors import Error, JobFailed, Refused

RESULTS = ("events.jsonl", "model.safetensors", "job.yaml", "format.json")
LOCAL_PYTHON = [sys.executable]
PROGRAM = ("-P", "-m", "troupe._run_bundle")


def choose_folder(wanted: PathLike | None, latest: Path | None, name: str, stage: str) -> Path:
    """The first call gets the one that is wanted, and each later one a folder in it."""
    if wanted is None:
        return claim_folder(Path("runs"), name)
    if latest:
        return claim_folder(Path(wanted), stage)
    check_unused(Path(wanted))
    return Path(wanted)


def check_unused(out: Path) -> None:
    if any((out / name).exists() for name in RESULTS):
        raise Refused(f"{out} holds an earlier run, and troupe never overwrites one; choose another out=")


def read_events(out: Path) -> list[Record]:
    path = out / "events.jsonl"
    return [json.loads(line) for line in path.read_text("utf-8").split("\n")[:-1]] if path.exists() else []


def latest_metrics(events: list[Record]) -> dict[str, float]:
    metrics = {}
    for event in events:
        if event["event"] == "metric":
            metrics[event["name"]] = math.nan if event["value"] is None else event["value"]
        elif event["event"] == "validation" and event["val_loss"] is not None:
            metrics["val_loss"] = event["val_loss"]
    return metrics


def conclude(status: int, errors: str, out: Path) -> None:
    if status == 0:
        return
    end = next((event for event in read_events(out) if event["event"] == "end"), None)
    if end and "error" in end:
        raise (Refused if status == 2 else JobFailed)(end["error"])
    raise failure(status, errors)


def run_here(job: Keys, flags: list[str], out: Path) -> None:
    with started("run", STDIN, f"--out={out}", *flags, job=job, on_terminal=is_on_terminal()) as process:
        errors = relay(process)
    conclude(process.returncode, errors, out)


def run_on_cluster(job: Keys, flags: list[str], out: Path, cluster: PathLike) -> None:
    words = ["submit", STDIN, f"--cluster={os.fspath(cluster)}", "--wait", *flags]
    with current.blocked(), started(*words, job=job, on_terminal=is_on_terminal()) as process:
        assert process.stdout
        number = process.stdout.readline()
        if not number:
            errors = relay(process)
            raise failure(process.returncode, errors)

        submitted = Client(cluster).job(number)
        try:
            errors = relay(process)
        except KeyboardInterrupt:
            submitted.cancel()
            raise

    try:
        submitted.fetch(out)
    except Error as problem:
        raise Error(f"the results of job {submitted.id} are still on the cluster: {problem}") from None
    conclude(process.returncode, errors, out)


def most_workers(job: Keys) -> int:
    """The command has yet to check the key."""
    workers = job.get("workers", 1)
    most = workers.get("max", 1) if isinstance(workers, dict) else workers
    return most if isinstance(most, int) else 1


def ask_for_gpus(job: Keys, is_here: bool) -> None:
    """As a model's job does. troupe may see a GPU that this PyTorch cannot use."""
    device = str(job.get("device", "auto")).lower()
    is_asked = device == "cuda" or job.get("backend") == "nccl" or look_up(job, "resources.gpus")
    if is_here and is_asked and not torch.cuda.is_available():
        raise Refused("the job asks for GPUs, and torch.cuda.is_available() is False here")
    has_enough = is_here and device == "auto" and torch.cuda.device_count() >= most_workers(job)
    if (is_asked or has_enough) and look_up(job, "resources.gpus") is None:
        put(job, "resources.gpus", 1)


def run_call(
    call: Callable[..., Any],
    accepted: Sequence[str],
    job: Keys,
    choose_out: Callable[[], Path],
    cluster: PathLike | None,
    resume: PathLike | None,
) -> Any:
    """Returns what it gave on the main worker. Only what lies in the current folder can be uploaded."""
    ask_for_gpus(job, is_here=cluster is None)
    flags = [] if resume is None else [f"--resume={os.fspath(resume)}"]
    parent = (
        os.environ.get("TROUPE_SCRATCH") if cluster is None else "."
    )  # a node removes that if we are killed
    with tempfile.TemporaryDirectory(prefix="troupe-", dir=parent) as scratch:
        _bundle.save(call, accepted, Path(scratch), is_for_cluster=cluster is not None)
        if cluster is None:
            run_here(job | {"command": [*LOCAL_PYTHON, *PROGRAM, scratch]}, flags, out := choose_out())
        else:
            name = Path(scratch).name
            job = job | {"command": ["sh", "-c", ON_A_NODE, sys.executable, *PROGRAM, name]}
            run_on_cluster(
                job | {"files": [*job.get("files", ()), name]}, flags, out := choose_out(), cluster
            )
    return _bundle.take_result(out)
