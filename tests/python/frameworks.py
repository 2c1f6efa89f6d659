"""Runs a test's function as a program of Lightning or transformers, on troupe and without it.

The function takes a Setting, and returns what is to be compared. Its other arguments are JSON.
"""

import contextlib
import importlib
import json
import os
import sys
import time
from pathlib import Path

import torch
from harness import PATIENCE
from looping import Programs, assert_no_step_lost, die_once
from troupe._loop.shutdown import end_earlier_job

WORKERS = 3


class Setting:
    def __init__(self, is_plain, keys=None):
        self.is_plain, self.is_main = is_plain, True
        self.keys = keys or {}  # troupe's keywords
        self.scale = WORKERS if is_plain else 1  # of a training batch
        self._delay = 0

    def pace(self, loop):
        """A group that is short of workers slows down, so that the job is still there when they come."""
        is_short = loop and loop.world_size < int(os.environ.get("TEST_WORKERS", 1))
        self._delay = min(2 * self._delay or 0.05, PATIENCE / 10) if is_short else 0
        time.sleep(self._delay)

    def kill(self, place, is_chosen):
        if is_chosen and not self.is_plain:
            die_once(place)


def plain(function, **arguments):
    """In a folder of its own."""
    folder = Path("plain")
    folder.mkdir(exist_ok=True)
    with contextlib.chdir(folder):
        return function(Setting(is_plain=True), **arguments)


def alone(function, **arguments):
    """In this process, with the steps of all the workers."""
    try:
        return function(Setting(is_plain=False, keys={"batches_per_step": WORKERS}), **arguments)
    finally:
        end_earlier_job()


def assert_alike(found, expected, tolerance=1e-4, path="result"):
    """Up to rounding, through dicts and lists."""
    if isinstance(expected, dict):
        assert sorted(found) == sorted(expected), path
        for key, each in expected.items():
            assert_alike(found[key], each, tolerance, f"{path}[{key!r}]")
    elif isinstance(expected, (list, tuple)):
        assert len(found) == len(expected), path
        for index, each in enumerate(expected):
            assert_alike(found[index], each, tolerance, f"{path}[{index}]")
    elif expected is None or isinstance(expected, str):
        assert found == expected, path
    else:
        found, expected = (torch.as_tensor(each, dtype=torch.float64) for each in (found, expected))
        torch.testing.assert_close(
            found, expected, rtol=tolerance, atol=tolerance / 10, msg=lambda why: f"{path}: {why}"
        )


def scalars_in(folder):
    """What TensorBoard would show, by tag."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
    return {
        tag: sorted((each.step, each.value) for each in events.Scalars(tag))
        for tag in events.Tags()["scalars"]
    }


class Jobs(Programs):
    def command(self, function, given=None):
        return [*self.python, __file__, function.__module__, function.__name__, json.dumps(given or {})]

    def check(self, function, workers="1:3", *flags, given=None, tolerance=1e-4, **options):
        """It must give the framework's own result."""
        run = self.train(function, workers, *flags, given=given, **options)
        assert_alike(run.result, plain(function, **given or {}), tolerance)
        return run

    def on_machines(self, cluster, function, kill):
        """Three, with no shared disk. Returns the folder of the job's files."""
        for name in "abc":
            cluster.add_machine(name)
        (self.project.folder / f"kill {kill}").touch()
        env = {"TEST_WORKERS": "3", "TEST_KILLS": str(self.project.folder)}
        job = cluster.submit_command("2:3", self.command(function), env=env).finish()
        assert_no_step_lost(job)
        assert not list(self.project.folder.glob("kill *"))
        return job.fetch() / "files"


def main(module, name, given):
    setting = Setting(is_plain=False)
    result = getattr(importlib.import_module(module), name)(setting, **json.loads(given))
    if setting.is_main:
        torch.save(result, "result.draft")
        Path("result.draft").rename("result.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
