"""One check's folder, time limit and processes."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

POLL_S = 0.01
TAIL_CHARACTERS = 4000
RUN_TAG = f"TROUPE_BUNDLE_{uuid.uuid4().hex}"  # in the environment of all that this process starts


class Failure(Exception):
    pass


class Skip(Exception):
    pass


@dataclass
class Setup:
    """What all the cases of a run share."""

    root: Path  # the bundle's folder
    python: str  # one with PyTorch
    is_rehearsal: bool  # over the simulation, so sizes are small and speeds are not judged
    env: dict[str, str]  # added to that of every command
    packages: dict[str, str] = field(default_factory=dict)  # their versions in `python`

    @property
    def troupe(self) -> Path:
        return self.root / "bin/troupe"


def tagged_processes(tag: str) -> list[int]:
    """troupe's workers have sessions of their own, so a process group would not cover them."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            found += [int(pid)] * (tag.encode() in Path(f"/proc/{pid}/environ").read_bytes())
    return found


def kill_tagged(tag: str) -> None:
    """A process that is stuck in the driver may not go, so this gives up in the end."""
    deadline = time.monotonic() + 5
    while (pids := tagged_processes(tag)) and time.monotonic() < deadline:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(POLL_S)


class Command:
    def __init__(self, case: "Case", words: list[str], env: dict[str, str], log: Path) -> None:
        self._case, self._words, self.log = case, words, log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                words,
                cwd=case.folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def wait_until(self, condition: Callable[[], T | None], what: str) -> T:
        while True:
            has_ended = self.process.poll() is not None
            if value := condition():
                return value
            if has_ended or time.monotonic() > self._case.deadline:
                self._case.latest = self
                why = f"exit {self.process.returncode}" if has_ended else "out of time"
                raise Failure(f"{why} before {what}: {shlex.join(self._words)}")
            time.sleep(POLL_S)

    def finish(self) -> str:
        self.wait_until(lambda: self.process.poll() == 0, "its success")
        self._case.latest = self
        return self.output()


class Case:
    def __init__(self, setup: Setup, folder: Path, seconds: float) -> None:
        self.setup, self.folder, self.deadline = setup, folder, time.monotonic() + seconds
        self.figures: dict[str, Any] = {}  # for the report, even if it fails
        self.latest: Command | None = None  # whose output a failure shows
        self._tag = f"{RUN_TAG}_{uuid.uuid4().hex}"
        self._commands: list[Command] = []

    def start(self, *words: object, env: dict[str, str] | None = None) -> Command:
        whole = {**os.environ, **self.setup.env, **(env or {}), self._tag: "1"}
        log = self.folder / f"command-{len(self._commands)}.log"
        self.latest = Command(self, [str(each) for each in words], whole, log)
        self._commands.append(self.latest)
        return self.latest

    def run(self, *words: object, env: dict[str, str] | None = None) -> str:
        return self.start(*words, env=env).finish()

    def need(self, *packages: str) -> None:
        if missing := [each for each in packages if each not in self.setup.packages]:
            raise Skip(f"{self.setup.python} lacks {', '.join(missing)}")

    def tail(self) -> str:
        return self.latest.output()[-TAIL_CHARACTERS:] if self.latest else ""

    def close(self) -> None:
        kill_tagged(self._tag)
        for command in self._commands:
            command.process.poll()


Check = Callable[[Case], None]  # it raises unless the case passes
