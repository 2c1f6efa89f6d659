"""Runs a job to its end, here or on a cluster, and reads its results."""

import itertools
import json
import math
import os
import re
from pathlib import Path

from ._command import STDIN, PathLike, failure, is_on_terminal, relay, started
from ._settings import Keys
from .client import Client, Record
from .errors import Error, JobFailed, Refused

RESULTS = ("events.jsonl", "model.safetensors", "job.yaml", "format.json")


def claim_folder(parent: Path, name: str) -> Path:
    stem = re.sub(r"[^\w.-]|^[.-]", "_", name)
    for number in itertools.count(1):
        try:
            (parent / f"{stem}-{number}").mkdir(0o700, parents=True)
        except FileExistsError:
            continue
        break
    return parent / f"{stem}-{number}"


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
    with started(*words, job=job, on_terminal=is_on_terminal()) as process:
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
