"""What the cases of troupe.Trainer share. A job must give the result of plain PyTorch in one process."""

import os
import signal
from pathlib import Path

import torch
import troupe
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCH, RATE = 8, 0.1


def trainer(**keys):
    return troupe.Trainer(**{"batch_size": BATCH, "shuffle": False, "log_every": 10**6, **keys})


def samples(count=32):
    x = torch.randn(count, 4)
    return TensorDataset(x, x[:, :3].argmax(1))


def layers():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def sgd(parameters, rate=RATE):
    return torch.optim.SGD([each for each in parameters if each.requires_grad], lr=rate)


class Classifier(nn.Module):
    """It has a LightningModule's methods, so that no worker waits for Lightning to be imported."""

    def __init__(self):
        super().__init__()
        self.net, self.rate = layers(), RATE

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return sgd(self.parameters(), self.rate)


class Kill(troupe.Callback):
    """Kills rank 1 once, at a moment such as "step 2", "validation batch 3" or "validation end"."""

    def __init__(self, moment):
        self.moment, self.mark = moment, Path("killed").resolve()

    def reach(self, trainer, moment):
        if moment == self.moment and trainer.rank == 1 and not self.mark.exists():
            self.mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def on_train_batch_start(self, trainer, module):
        self.reach(trainer, f"step {trainer.global_step + 1}")

    def on_validation_batch_start(self, trainer, module, batch, batch_idx):
        self.reach(trainer, f"validation batch {batch_idx}")

    def on_validation_epoch_end(self, trainer, module):
        self.reach(trainer, "validation end")


def train_plainly(module, data, epochs=1, loss=None, optimizer=None, after_step=lambda: None):
    """The reference: PyTorch alone, in this process."""
    optimizer = optimizer or (sgd(module.parameters()) if loss else module.configure_optimizers())
    for epoch in range(epochs):
        if hasattr(data, "set_epoch"):
            data.set_epoch(epoch)
        for index, batch in enumerate(DataLoader(data, BATCH)):
            optimizer.zero_grad()
            (loss(module(batch[0]), batch[1]) if loss else module.training_step(batch, index)).backward()
            optimizer.step()
            after_step()
    return module


def assert_same(ours, theirs):
    """Of two modules or state dicts, up to rounding."""
    states = (each.state_dict() if isinstance(each, nn.Module) else each for each in (ours, theirs))
    ours, theirs = ({key: each for key, each in state.items() if torch.is_tensor(each)} for state in states)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
