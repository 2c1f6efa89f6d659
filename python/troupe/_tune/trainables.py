"""The two things that a trial can run: a job file and a function."""

import contextlib
import json
import math
import os
import shutil
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from .._command import ask
from .._remote import api, current
from .._remote.messenger import Link
from .._remote.placement import STOP_GRACE_MS
from ..client import Client, Job, as_flags
from ..errors import Error, Refused
from .reporting import Metrics, TrialActor

ANY_NUMBER_OF_CPUS = 1 << 16

Stop = Callable[[], object]
OnStop = Callable[[Stop], None]

unanswered: dict[str, deque[tuple[Link, int, Metrics]]] = {}  # the reports of each function's trial


class Returned(Metrics):
    """What a function has returned. It is too late then to prune its trial."""


class Trainable(Protocol):
    def count_cpus(self, parallel: int) -> int:
        """For a cluster of the search's own."""

    def run(self, config: dict[str, Any], folder: Path, metric: str, on_stop: OnStop) -> Generator[Metrics]:
        """Yields the trial's reports, and raises if it fails. Closing it ends the trial at once, and so does
        what it gives to `on_stop`, from any thread."""


def flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if type(value) is dict and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


class JobFile:
    def __init__(self, path: str, flags: Sequence[str] = ()) -> None:
        if not os.path.isfile(path):
            raise Refused(f"there is no job file {path}")
        self._path, self._flags = os.path.abspath(path), flags

    def count_cpus(self, parallel: int) -> int:
        """A machine that is alone takes all the workers, as under `troupe run`."""
        return ANY_NUMBER_OF_CPUS

    def run(self, config: dict[str, Any], folder: Path, metric: str, on_stop: OnStop) -> Generator[Metrics]:
        for path in folder.iterdir():  # from a try that was interrupted
            shutil.rmtree(path) if path.is_dir() else path.unlink()

        runtime = current.require()
        cluster = runtime.cluster_file(runtime.lease)
        flags = [f"--cluster={cluster}", *self._flags, *as_flags(dict(flatten(config)))]
        job = Client(cluster).job(ask("submit", *flags, self._path))
        on_stop(lambda: runtime.messenger.peer.cancel(job.id, "its search was interrupted", 0, True))
        try:
            yield from self._read_reports(job)
            job.wait()
        except GeneratorExit:
            runtime.messenger.peer.cancel(job.id, "its trial was pruned", 0, True)
            with contextlib.suppress(Error):
                job.wait()
            raise
        finally:
            job.fetch(folder)
            if runtime.has_own_cluster:  # whose temporary folder would otherwise have every trial again
                job.remove()

    def _read_reports(self, job: Job) -> Iterator[Metrics]:
        """An event has null for a number that is not finite."""
        for event in job.events(follow=True):
            figures = {event["name"]: event["value"]} if event["event"] == "metric" else event
            if event["event"] in ("metric", "step", "epoch", "validation"):
                yield {
                    name: math.nan if value is None else value
                    for name, value in figures.items()
                    if name != "event"
                }


class Function:
    def __init__(self, function: Callable[[dict[str, Any]], Any], cpus: float, gpus: float) -> None:
        self._function, self._cpus = function, cpus
        self._actor_class = api.remote(TrialActor, num_cpus=cpus, num_gpus=gpus)

    def count_cpus(self, parallel: int) -> int:
        return max(len(os.sched_getaffinity(0)), math.ceil(parallel * self._cpus))

    def run(self, config: dict[str, Any], folder: Path, metric: str, on_stop: OnStop) -> Generator[Metrics]:
        (folder / "config.json").write_text(json.dumps(config, default=repr, skipkeys=True) + "\n")
        runtime, key, actor = current.require(), os.urandom(12).hex(), self._actor_class.remote()
        reports = unanswered[key] = deque()
        runtime.messenger.handlers["report"] = take_report
        on_stop(lambda: api.kill(actor))
        try:
            result = actor.run.remote(self._function, config, str(folder), runtime.contact, key)
            with open(folder / "reports.jsonl", "w") as log:
                while runtime.wait_until(lambda: reports or result.value is not None) and reports:
                    link, number, metrics = reports.popleft()
                    print(json.dumps(metrics), file=log, flush=True)
                    yield metrics
                    runtime.messenger.run(link.answer, number)
        except BaseException:
            api.kill(actor)
            raise
        finally:
            del unanswered[key]

        try:
            returned = api.get(result)
        finally:
            runtime.messenger.peer.cancel(actor._actor_id, "its trial has ended", STOP_GRACE_MS, True)
        if returned is not None:
            yield Returned(returned if isinstance(returned, dict) else {metric: returned})


def take_report(link: Link, number: int, key: str, metrics: Metrics) -> None:
    unanswered.get(key, deque()).append((link, number, metrics))


def trainable_of(given: Any, cpus: float | None, gpus: float | None) -> Trainable:
    if isinstance(given, (str, os.PathLike)):
        if cpus is not None or gpus is not None:
            raise Refused(
                "cpus and gpus are for a function; a job file has resources.cpus and resources.gpus"
            )
        return JobFile(os.fspath(given))
    if not callable(given):
        raise Refused(f"expected a job file or a function of a dict, found a {type(given).__name__}")
    return Function(given, 1 if cpus is None else cpus, gpus or 0)
