"""Steers own_program.c, a command that attaches to its job and trains for 8 steps."""

import json
import os
import signal
from pathlib import Path

import yaml
from harness import BUILD, as_flags, wait_until

OWN_PROGRAM = BUILD / "tests/own_program"
STEPS = list(range(1, 9))
EXACT = {"trainer": {"exact": True}}  # as keywords


class Program:
    """Workers go by their numbers: the first are numbered by rank, and each later one gets the next."""

    def __init__(self, project):
        self.project, self.control = project, project.folder.with_name(f"{project.folder.name}-control")
        self.control.mkdir()

    def command(self, **keywords):
        return [OWN_PROGRAM, self.control, json.dumps(keywords)]

    def run(self, count, *flags, command=None, **settings):
        out = self.project.folder / f"out-{len(self.project.runs)}"
        arguments = [
            "-n",
            count,
            "--out",
            out,
            *flags,
            *as_flags(settings),
            "--",
            *(command or self.command()),
        ]
        return self.project.command("run", *arguments, out=out)

    def result(self):
        return (self.project.folder / "result").read_bytes()

    def hold(self, *places):
        """A place is `step3` for every worker, or `step3-0` for worker 0."""
        for place in places:
            (self.control / f"hold-{place}").touch()

    def release(self, *places):
        for place in places:
            (self.control / f"hold-{place}").unlink()

    def exit_at(self, place, status):
        (self.control / f"exit-{place}").write_text(str(status))

    def fail_at(self, place):
        (self.control / f"fail-{place}").touch()

    def reached(self, place):
        """The workers that have."""
        return sorted(int(path.name.rpartition("-")[2]) for path in self.control.glob(f"at-{place}-*[0-9]"))

    def forget(self, place):
        for path in self.control.glob(f"at-{place}-*"):
            path.unlink()

    def await_at(self, place, *workers):
        """Returns their process ids."""
        paths = [self.control / f"at-{place}-{worker}" for worker in workers]
        wait_until(lambda: all(map(Path.exists, paths)), f"workers {workers} are at {place}")
        return [int(path.read_text()) for path in paths]

    def kill_at(self, place, *workers):
        for pid in self.await_at(place, *workers):
            os.kill(pid, signal.SIGKILL)


def under_shell(command):
    """The shell stays as the program's parent."""
    return ["sh", "-c", '"$@"; exit $?', "sh", *command]


def sizes(results):
    """Of its generations."""
    return [len(event["workers"]) for event in results.events("membership")]


def description(results):
    return yaml.safe_load((results.out / "job.yaml").read_text())


def await_event(results, kind, step):
    wait_until(lambda: step in results.column("step", kind), f"the {kind} event of step {step}")
