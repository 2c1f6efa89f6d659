"""Modules, data and callbacks for the tests that need no Lightning, which takes seconds to import."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import IterableDataset, TensorDataset


def samples(count, seed=0):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :3].argmax(1))


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 17), *middle, nn.Tanh(), nn.Linear(17, 3))


class Stream(IterableDataset):
    def __init__(self, dataset, noise=0):
        self.dataset, self.noise = dataset, noise

    def __iter__(self):
        for x, y in self.dataset:
            yield x + self.noise * torch.randn(6), y


class Duck(nn.Module):
    """Has what troupe asks of a LightningModule."""

    def __init__(self, *middle):
        super().__init__()
        self.net = mlp(*middle)

    def on_fit_start(self):
        """A newcomer's call must change nothing, and a mirror must see the others'."""
        self.net[0].weight.data.mul_(0.5)

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def is_first_time(name):
    """True for one worker only."""
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Victim(Duck):
    """Kills the worker of a rank in the forward pass of a step, after its buffers have changed."""

    def __init__(self, kills, *middle):
        super().__init__(*middle)
        self.kills = kills

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        step = self.trainer.global_step + 1
        if self.kills.get(step) == self.trainer.rank and is_first_time(f"killed-{step}"):
            os.kill(os.getpid(), signal.SIGKILL)
        return loss


class WaitForNewcomer:
    """From a step on, goes slowly until the group has all its workers again. Counts its calls."""

    def __init__(self, step, workers):
        self.step, self.workers, self.calls = step, workers, 0

    def on_train_batch_end(self, trainer, module):
        self.calls += 1
        if trainer.global_step >= self.step and trainer.world_size < self.workers:
            time.sleep(0.5)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def column(trainer, key, kind="step"):
    return [event[key] for event in trainer.events() if event["event"] == kind]


def metric(trainer, name):
    return [event["value"] for event in trainer.events() if event.get("name") == name]


def assert_same_update(ours, theirs, before, tolerance=1e-3):
    """Each tensor's change is that of the reference, to within a fraction of its size."""
    for name, expected in theirs.state_dict().items():
        error, update = (ours.state_dict()[name] - expected).norm(), (expected - before[name]).norm()
        assert error <= tolerance * update, name
    assert any((value != before[name]).any() for name, value in theirs.state_dict().items())
