"""What a checkpoint holds, and when one is taken."""

import contextlib
import copy
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import troupe
from harness import wait_until
from torch import nn
from trainer_cases import (
    RATE,
    Classifier,
    assert_same,
    samples,
    train_plainly,
    trainer,
)

pytestmark = pytest.mark.usefixtures("forked_workers", "seeded")


def first_epoch(module, data, **keys):
    run = trainer(max_epochs=1, **keys)
    run.fit(copy.deepcopy(module), data)
    return run.out


def test_a_new_learning_rate_counts_after_a_resume():
    """The manual lets the rate change, so the module's new one is used."""
    module, data = Classifier(), samples()
    out, plain = first_epoch(module, data), train_plainly(copy.deepcopy(module), data)
    module.rate = plain.rate = RATE / 10
    train_plainly(plain, data)
    trainer(max_epochs=2).fit(module, data, resume=out)
    assert_same(module, plain)


class WarmedUp(Classifier):
    passes = 0

    def training_step(self, batch, batch_idx):
        self.passes += 1
        return super().training_step(batch, batch_idx) * min(1, self.passes / 8)

    def get_extra_state(self):
        return {"passes": self.passes}

    def set_extra_state(self, state):
        self.passes = state["passes"]


def test_extra_state_survives_a_resume():
    """What `get_extra_state` puts in the module's state_dict is in the checkpoint, as with torch.save."""
    module, data = WarmedUp(), samples()
    plain = train_plainly(copy.deepcopy(module), data, epochs=2)
    trainer(max_epochs=2).fit(module, data, resume=first_epoch(module, data))
    assert_same(module, plain)


def test_a_resume_does_not_mix_a_checkpoint_with_another_frozen_base():
    """Frozen weights that differ from the first run's are put back."""
    module, data = Classifier(), samples()
    module.net[0].requires_grad_(False)
    out, plain = first_epoch(module, data), train_plainly(copy.deepcopy(module), data, epochs=2)
    module.net[0].reset_parameters()
    trainer(max_epochs=2).fit(module, data, resume=out)
    assert_same(module, plain)


class Wide(Classifier):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 4200), nn.Tanh(), nn.Linear(4200, 4200))  # 67 MiB


class Average(troupe.Callback):
    def __init__(self):
        self.weights = {}

    def on_train_batch_end(self, trainer, module):
        for name, weight in module.state_dict().items():
            self.weights[name] = torch.lerp(self.weights.get(name, weight), weight, 0.25)

    def state_dict(self):
        return self.weights

    def load_state_dict(self, state):
        self.weights = dict(state)


def test_a_moving_average_of_the_weights_may_be_as_large_as_the_model():
    """A callback's state of over 64 MiB goes into a checkpoint, out of it, and back to the caller."""
    module, data, ours, theirs = Wide(), samples(16), Average(), Average()
    plain = copy.deepcopy(module)
    train_plainly(plain, data, epochs=2, after_step=lambda: theirs.on_train_batch_end(None, plain))
    out = first_epoch(module, data, callbacks=Average())
    trainer(max_epochs=2, callbacks=ours).fit(module, data, resume=out)
    assert_same(ours.weights, theirs.weights)


SCRIPT = """
import os, tempfile, time
from trainer_cases import Classifier, samples, trainer

class Slow(Classifier):
    def on_train_batch_end(self):
        time.sleep(0.05)

tempfile.tempdir = os.getcwd()  # a script that is killed leaves its files behind
trainer(max_steps=900, checkpoint={"every_steps": 1000}, out="run").fit(Slow(), samples())
"""


def family(pid):
    """A process and all that descend from it."""
    children = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            children += map(int, listing.read_text().split())
    return [pid, *(each for child in children for each in family(child))]


def test_sigusr1_leaves_a_checkpoint():
    """Slurm's warning, sent to every process of the job, makes it take a checkpoint. It may then end."""
    events = Path("run/events.jsonl")
    with subprocess.Popen([sys.executable, "-c", SCRIPT]) as script:
        try:
            wait_until(lambda: events.exists() and events.read_text().count('"loss"') >= 3, "it trains")
            for pid in (processes := family(script.pid)):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGUSR1)
            wait_until(
                lambda: any(Path("run/checkpoints").glob("step-*/manifest.json")), "it has a checkpoint"
            )
        finally:
            script.terminate()
    wait_until(
        lambda: not any(Path(f"/proc/{pid}/cwd").exists() for pid in processes), "its job has ended too"
    )
