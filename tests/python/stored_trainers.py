"""The jobs whose checkpoints are in tests/stored/trainer-1, which commit 3bad238 wrote at step 6.

Its `expected.safetensors` has the weights with which each ended there, when it was not stopped.
"""

import lightning as L
import torch
from plain import mlp, samples
from torch import nn
from torch.nn import functional as F


class Counter:
    steps = 0

    def on_train_batch_end(self, trainer, module):
        self.steps += 1

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Stepped(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def on_fit_start(self):
        self.net[0].weight.data.mul_(0.5)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class Lit(Stepped, L.LightningModule):
    pass


def job(name):
    """The module, the Trainer's keywords, and those of `fit`."""
    keys = {
        "max_epochs": 3,
        "batch_size": 8,
        "callbacks": [Counter(), {"plugin": "early_stopping", "patience": 9}],
    }
    data = {"train": samples(24 if name == "stepped" else 32), "val": samples(9, 1)}
    if name != "plain":
        return (Stepped if name == "stepped" else Lit)(), keys | {"workers": 2}, data
    keys |= {"optimizer": {"lr": 0.1, "momentum": 0.9}, "schedule": {"name": "cosine"}, "seed": 5}
    return mlp(nn.BatchNorm1d(17)), keys, data | {"loss": F.cross_entropy}
