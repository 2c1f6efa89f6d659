"""Runs a test's function as a program with a troupe.Loop, and again with a loop of plain PyTorch.

The function takes the class of its loop, and returns what is to be compared. Its other arguments are JSON.
"""

import contextlib
import importlib
import inspect
import itertools
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import troupe
from harness import PATIENCE, Results, as_flags
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from troupe._loop import blocks

blocks.LEAST_BYTES = 0  # so that tiny models have several
torch.set_num_threads(1)  # as in the workers, since the last bits depend on it

# What a program is made of


def samples(count=50, seed=0):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :3].argmax(1))


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 7), nn.Tanh(), nn.Linear(7, 3))


def ingredients(count=50):
    model = classifier()
    return model, torch.optim.Adam(model.parameters(), 0.01), DataLoader(samples(count), batch_size=4)


def loss_of(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def train_step(step, model, optimizer):
    for batch in step:
        step.backward(loss_of(model, batch))
    optimizer.step()
    optimizer.zero_grad()


def die_once(name):
    """The first worker to get here is killed, if the test has named this place."""
    try:
        Path(os.environ.get("TEST_KILLS", "."), f"kill {name}").unlink()
    except FileNotFoundError:
        return
    os.kill(os.getpid(), signal.SIGKILL)


def kill_at(loop, step, rank=1):
    if (loop.global_step, loop.rank) == (step, rank):
        die_once("worker")


class PacedLoop(troupe.Loop):
    """A group that is short of workers slows down, so that the job is still there when they come."""

    def steps(self, *arguments):
        for step in super().steps(*arguments):
            is_short = self.world_size < int(os.environ.get("TEST_WORKERS", 1))
            self.delay = min(2 * getattr(self, "delay", 0) or 0.05, PATIENCE / 10) if is_short else 0
            time.sleep(self.delay)
            yield step


# The reference


class PlainStep:
    def __init__(self, index, batches, loop):
        self.index, self.batches, self.loop = index, batches, loop

    def __iter__(self):
        self.terms = []
        for batch in self.batches:
            self.batch = batch
            yield batch
        total = sum(weight for _, weight in self.terms) * len(self.batches) / len(self.terms)
        mean = sum(loss * (weight / total) for loss, weight in self.terms if weight)
        if total:
            mean.backward()
        self.loss = mean.item() if total else float("nan")
        self.loop.global_step += self.batches is not getattr(self, "counted", None)
        self.counted = self.batches

    def backward(self, loss, weight=None):
        self.terms.append((loss, len(self.batch[0]) if weight is None else float(weight)))


class PlainLoop:
    rank, world_size, is_main, device = 0, 1, True, torch.device("cpu")

    def __init__(self, model, optimizer, loader, batches_per_step, **_):
        self.optimizer, self.loader, self.batches_per_step = optimizer, loader, batches_per_step
        self.global_step = self.epoch = 0

    def epochs(self, count):
        for self.epoch in range(count):
            yield self.epoch

    def steps(self, limit=None):
        for part in getattr(self.loader, "sampler", None), getattr(self.loader, "dataset", None):
            if hasattr(part, "set_epoch"):
                part.set_epoch(self.epoch)
        batches = iter(self.loader)
        for index in itertools.islice(itertools.count(), limit):
            if not (chunk := list(itertools.islice(batches, self.batches_per_step))):
                break
            yield PlainStep(index, chunk, self)

    def map(self, function, loader):
        with torch.no_grad():
            return [function(batch) for batch in loader]

    def clip_grad_norm_(self, parameters, limit):
        return nn.utils.clip_grad_norm_(parameters, limit)

    def optimizer_state_dict(self):
        return self.optimizer.state_dict()

    def log(self, name, value):
        pass


def plain(function, batches_per_step=3, **arguments):
    def make(*given, **keywords):
        return PlainLoop(*given, **{"batches_per_step": batches_per_step} | keywords)

    return function(make, **arguments)


def alone(function, **arguments):
    """In this process, with no launcher. `arguments` that the function does not take are the Loop's."""
    known = inspect.signature(function).parameters
    keywords = {"batches_per_step": 3} | {key: arguments.pop(key) for key in arguments.keys() - known}
    with contextlib.ExitStack() as stack:
        return function(
            lambda *given, **own: stack.enter_context(troupe.Loop(*given, **keywords | own)), **arguments
        )


def results(folder="out"):
    found = Results()
    found.out = Path(folder)
    return found


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, equal_nan=True)


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


# Jobs


class Programs:
    """Keywords with __ or a key's name are the job's settings, and `given` is for the function."""

    def __init__(self, project, python):
        self.project, self.python = project, python

    def command(self, function, given=None):
        return [*self.python, __file__, function.__module__, function.__name__, json.dumps(given or {})]

    def start(self, function, workers="1:3", *flags, given=None, kills=(), **settings):
        for name in kills:
            (self.project.folder / f"kill {name}").touch()
        (self.project.folder / "result.pt").unlink(missing_ok=True)
        out = self.project.folder / f"out-{len(self.project.runs)}"
        arguments = "run", "-n", workers, "--out", out, *flags, *as_flags(settings)
        env = {"TEST_WORKERS": str(workers).rpartition(":")[2]}
        return self.project.command(*arguments, "--", *self.command(function, given), out=out, env=env)

    def train(self, *arguments, **keywords):
        """The run, with the function's `result`. Every kill has happened."""
        return self.finish(self.start(*arguments, **keywords))

    def finish(self, run):
        run.finish()
        assert not list(self.project.folder.glob("kill *"))
        run.result = torch.load(self.project.folder / "result.pt", weights_only=False)
        return run

    def failure(self, *arguments, **keywords):
        """What a job that must fail is told."""
        run = self.start(*arguments, **keywords)
        assert run.process.wait(PATIENCE) in (1, 2), run.stderr
        return run.finish(run.process.returncode).stderr


def assert_no_step_lost(run):
    steps = run.column("step")
    assert steps == list(range(1, len(steps) + 1)) and not run.events("rollback")


def survives(programs, function, tolerance=None, given=None, **settings):
    """The function calls kill_at. It must give its plain result, and end with a newcomer in the group."""
    run = programs.train(function, given=given, kills=["worker"], **settings)
    assert_no_step_lost(run)
    assert run.column("world_size")[-1] == 3
    expected = plain(function, **given or {})
    torch.testing.assert_close(run.result, expected, rtol=1e-4, atol=tolerance or 1e-5, equal_nan=True)
    return run


def main(module, name, given):
    def make(*arguments, **keywords):
        loops.append(PacedLoop(*arguments, **keywords))
        return loops[-1]

    loops = []
    result = getattr(importlib.import_module(module), name)(make, **json.loads(given))
    if loops[-1].is_main:
        torch.save(result, "result.draft")
        Path("result.draft").rename("result.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
