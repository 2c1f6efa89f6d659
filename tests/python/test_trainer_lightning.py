"""What a module or a script that was written for Lightning relies on."""

import copy
import os
from unittest import mock

import lightning
import pytest
import torch
import torchmetrics
import troupe
from plain import metric
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from trainer_cases import (
    BATCH,
    RATE,
    Classifier,
    assert_same,
    samples,
    train_plainly,
    trainer,
)

pytestmark = pytest.mark.usefixtures("forked_workers", "seeded")


def differ(one, other):
    return any(not torch.equal(a, b) for a, b in zip(one.parameters(), other.parameters(), strict=True))


@pytest.mark.parametrize("chance", ["shuffling", "dropout"])
def test_seed_everything_seeds_the_job(chance):
    """From the same weights two seeds give two runs, as a mean over seeds needs."""
    start, data = Classifier(), samples()
    start.net.insert(2, nn.Dropout(0.5 if chance == "dropout" else 0))

    def train(seed):
        module = copy.deepcopy(start)
        with mock.patch.dict(os.environ):
            lightning.seed_everything(seed, verbose=False)
            trainer(max_epochs=1, shuffle=chance == "shuffling").fit(module, data)
        return module

    assert differ(train(1), train(2)), "both seeds gave the same weights"


def test_a_dataloaders_generator_seeds_its_shuffling():
    """DataLoaders with differently seeded generators give two orders."""
    start, data = Classifier(), samples()

    def train(seed):
        module, generator = copy.deepcopy(start), torch.Generator().manual_seed(seed)
        trainer(max_epochs=1, shuffle=True).fit(module, DataLoader(data, BATCH, True, generator=generator))
        return module

    assert differ(train(1), train(2)), "both generators gave the same weights"


class Counted(Classifier):
    def __init__(self, metric):
        super().__init__()
        self.seen = metric

    def training_step(self, batch, batch_idx):
        self.seen(torch.ones(len(batch[0])))
        self.log("seen", self.seen, on_step=True, on_epoch=False)
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        self.log("total", self.seen.compute())


def test_a_metric_that_is_logged_by_step_is_reset_after_each_epoch():
    """What it computes at an epoch's end covers that epoch, and not all so far."""
    module, data = Counted(torchmetrics.SumMetric()), samples()
    run = trainer(max_epochs=3)
    run.fit(module, data)
    assert metric(run, "total") == [len(data)] * 3


class Scorer(troupe.Callback):
    def __init__(self, metric):
        self.metric = metric

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.metric.update(batch[0][:, 0])

    def on_train_epoch_end(self, trainer, module):
        trainer.log("highest", self.metric.compute())


def test_a_metric_that_a_callback_holds_covers_every_worker():
    """Its `compute` is over the samples of all, as under DDP."""
    scorer, data = Scorer(torchmetrics.MaxMetric()), samples()
    run = trainer(workers=2, max_epochs=1, callbacks=scorer)
    run.fit(Classifier(), data)
    assert metric(run, "highest") == pytest.approx([data.tensors[0][:, 0].max().item()])


class Halving(Classifier):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": halving, "interval": "step"}}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("rate", self.trainer.optimizers[0].param_groups[0]["lr"])


def test_a_scheduler_has_stepped_by_on_train_batch_end():
    """As in Lightning, that hook sees the next step's rate, so one that it sets is the one used."""
    run = trainer(max_epochs=1)
    run.fit(Halving(), samples())
    assert metric(run, "rate") == pytest.approx([RATE / 2**step for step in (1, 2, 3, 4)])


class Improving(Classifier):
    def on_train_epoch_end(self):
        self.log("val_f1", 0.5 + self.trainer.current_epoch / 10)


def test_best_model_does_not_keep_the_lowest_f1():
    """With no `mode`, the best of three epochs is that of the highest F1."""
    run = trainer(max_epochs=3, callbacks={"plugin": "best_model", "monitor": "val_f1"})
    run.fit(Improving(), samples())
    assert_same(load_file(run.out / "best.safetensors"), load_file(run.out / "model.safetensors"))


def test_batch_norm_keeps_the_mean_of_every_workers_samples():
    """The running mean in the result is not that of rank 0's share alone."""
    x, y = samples().tensors
    data = TensorDataset(x + 10 * (torch.arange(len(x)) % BATCH >= BATCH // 2)[:, None], y)
    module = Classifier()
    module.net.insert(0, nn.BatchNorm1d(4))
    plain = train_plainly(copy.deepcopy(module), data)
    trainer(workers=2, max_epochs=1).fit(module, data)
    torch.testing.assert_close(module.net[0].running_mean, plain.net[0].running_mean)
