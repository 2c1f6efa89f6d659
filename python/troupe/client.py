"""Submits jobs to a cluster, and follows them."""

import json
import os
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ._command import STDIN, PathLike, as_yaml, ask, failure, started
from ._remote import current
from .errors import JobFailed

Record = dict[str, Any]


def as_flags(settings: Mapping[str, Any] | None, after: Iterable["Job"] = ()) -> list[str]:
    sets = [f"--set={key}={as_yaml(value)}" for key, value in (settings or {}).items()]
    return sets + [f"--after={job.id}" for job in after]


def as_options(**values: object) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items() if value is not None]


class Client:
    """`cluster` is the scheduler's cluster.yaml, by default the one that TROUPE_CLUSTER names."""

    def __init__(self, cluster: PathLike | None = None) -> None:
        self._flags = [] if cluster is None else [f"--cluster={os.path.abspath(cluster)}"]

    def submit(
        self,
        job: PathLike | Mapping[str, Any],
        settings: Mapping[str, Any] | None = None,
        *,
        resume: "Job | PathLike | None" = None,
        after: Iterable["Job"] = (),
    ) -> "Job":
        """Queues a job file, or its keys as a dict. `settings` replace dotted keys, as `--set` does.
        `resume` is an earlier job, a results folder or one checkpoint. It starts once the jobs `after` have
        succeeded."""
        flags = as_flags(settings, after)
        if resume is not None:
            flags.append(f"--resume={resume.id if isinstance(resume, Job) else os.fspath(resume)}")
        if isinstance(job, Mapping):
            return self.job(ask("submit", *self._flags, *flags, STDIN, job={"name": "job", **job}))
        return self.job(ask("submit", *self._flags, *flags, os.path.abspath(job)))

    def submit_command(
        self,
        command: Sequence[str],
        workers: int = 1,
        *,
        settings: Mapping[str, Any] | None = None,
        resume: "Job | None" = None,
        after: Iterable["Job"] = (),
    ) -> "Job":
        """Queues copies of a program, as torchrun would start them, with the current folder and what the job
        `resume` wrote. `settings` are dotted keys, as for `--set`."""
        flags = as_flags(settings, after) + ([] if resume is None else [f"--resume={resume.id}"])
        return self.job(ask("submit", *self._flags, *flags, "-n", workers, "--", *command))

    def job(self, id: int | str) -> "Job":
        """By its id, or by its name, which stands for the newest job that has it now."""
        if not str(id).strip().isdecimal():
            id = json.loads(ask("status", *self._flags, "--json", id))["id"]
        return Job(self, int(id))

    def jobs(
        self, *, state: str | None = None, name: str | None = None, since: str | None = None
    ) -> list[Record]:
        """The filters are those of `troupe jobs`."""
        filters = as_options(state=state, name=name, since=since)
        return list(json.loads(ask("jobs", *self._flags, *filters, "--json")))

    def nodes(self) -> list[Record]:
        return list(json.loads(ask("nodes", *self._flags, "--json")))


@dataclass(frozen=True)
class Job:
    client: Client
    id: int

    def _words(self, command: str, *more: object) -> list[object]:
        return [command, *self.client._flags, self.id, *more]

    def status(self) -> Record:
        """What `troupe status --json` gives, such as "state"."""
        return dict(json.loads(ask(*self._words("status", "--json"))))

    def logs(self, rank: int | None = None, *, tail: int | None = None) -> str:
        return ask(*self._words("logs", *as_options(rank=rank, tail=tail)))

    def rerun(self, settings: Mapping[str, Any] | None = None) -> "Job":
        """Queues its code and files again, with those dotted keys replaced."""
        return self.client.job(ask(*self._words("rerun", *as_flags(settings))))

    def events(self, follow: bool = False) -> Iterator[Record]:
        waiting = current.blocked() if follow else nullcontext()
        with waiting, started(*self._words("events", *(["--follow"] if follow else []))) as process:
            yield from map(json.loads, process.stdout or ())
            errors = process.communicate()[1]
        if process.returncode != 0:
            raise failure(process.returncode, errors)

    def wait(self, timeout: float | None = None) -> Record:
        """Returns its status if it succeeds. A TimeoutError leaves it running."""
        with current.blocked(), started(*self._words("wait")) as process:
            try:
                errors = process.communicate(timeout=timeout)[1]
            except subprocess.TimeoutExpired:
                raise TimeoutError(f"job {self.id} has not ended after {timeout} s") from None

        status = self.status()
        if status["state"] == "succeeded":
            return status
        problem = failure(process.returncode, errors)
        raise JobFailed(str(problem)) if status["state"] in ("failed", "cancelled") else problem

    def cancel(self) -> None:
        ask(*self._words("cancel"))

    def remove(self) -> None:
        """Deletes it from the scheduler, with its results. It must have ended."""
        ask(*self._words("remove"))

    def scale(self, workers: int) -> None:
        ask(*self._words("scale", workers))

    def fetch(self, out: PathLike, *, code: bool = False) -> Path:
        """Copies its results folder here, or brings a copy up to date. With `code`, it copies the files that
        the job was submitted with."""
        ask(*self._words("fetch", "--out", os.fspath(out), *(["--code"] if code else [])))
        return Path(out)
