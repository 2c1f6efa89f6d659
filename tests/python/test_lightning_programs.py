"""Lightning programs whose losses, state or loaders are out of the ordinary."""

import lightning as L
import pytest
import torch
import torchmetrics
import troupe.lightning
from frameworks import alone, assert_alike, plain
from lightning.pytorch import callbacks
from lightning_cases import WITHOUT_WARNINGS, Simple, loaders, make_trainer, outcome
from looping import assert_no_step_lost, assert_same_bits, samples
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

pytestmark = WITHOUT_WARNINGS


def masked(y):
    """Some batches keep no label at all."""
    return y.where(y == 0, -100)


def weighted(scores, y):
    return F.cross_entropy(scores, y, torch.tensor([1.0, 5.0, 0.2]))


LOSSES = {
    "summed": lambda module, scores, y: F.cross_entropy(scores, y, reduction="sum"),
    "summed as in a VAE": lambda module, scores, y: (
        F.mse_loss(scores[:, 0], y.float(), reduction="sum") - 0.5 * torch.sum(1 - scores.square())
    ),
    "a sum over a number": lambda module, scores, y: (
        F.cross_entropy(scores, y, reduction="sum") / len(y)
        + (scores[:, 0] * (y + 1)).sum() / (y + 1).sum().item()
    ),
    "over classes and over samples": lambda module, scores, y: (
        weighted(scores, y) + 0.3 * scores.square().mean()
    ),
    "a term with nothing to count": lambda module, scores, y: (
        F.cross_entropy(scores, masked(y)) + F.mse_loss(scores[:, 1], y.float())
    ),
    "a penalty on the weights": lambda module, scores, y: (
        weighted(scores, y) + sum(each.square().sum() for each in module.parameters()) / 100
    ),
    "very many terms": lambda module, scores, y: (
        sum(scores.square().sum() for _ in range(999)) / (999 * len(y))
    ),
    "a learnt weight": lambda module, scores, y: (
        torch.exp(-module.net[0].bias[0]) * weighted(scores, y) + scores.abs().mean()
    ),
}


class WithLoss(Simple):
    def __init__(self, setting, name):
        super().__init__(setting)
        self.compute, self.f1 = (
            LOSSES[name],
            torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
        )
        self.is_logged = name.startswith("summed")

    def training_step(self, batch, batch_idx):
        self._kill("in a pass", self.global_rank == 0 and self.global_step >= 5)
        loss = self.compute(self, scores := self(batch[0]), batch[1])
        self.log("f1", self.f1(scores, batch[1]), on_epoch=True)
        self.log("loss", loss.item() if self.is_logged else 0.0, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.005)


def with_loss(setting, name):
    trainer = make_trainer(setting, max_epochs=2)
    trainer.fit(WithLoss(setting, name), loaders(setting, 78)[0])
    return outcome(setting, trainer)


@pytest.mark.parametrize("name", LOSSES)
def test_each_term_of_a_loss_is_weighed_by_what_it_counts(name):
    assert_alike(alone(with_loss, name=name), plain(with_loss, name=name), 1e-5)


def test_counting_them_survives_a_kill_with_the_same_bits(jobs):
    given = {"name": "over classes and over samples"}
    calm = jobs.check(with_loss, given=given, trainer__exact=True)
    storm = jobs.train(with_loss, given=given, kills=["in a pass"], trainer__exact=True)
    assert_same_bits(storm.result, calm.result)
    assert "forward runs twice" in calm.stderr


class Scaled(Dataset):
    scale = 1.0

    def __init__(self, count):
        self.samples = samples(count)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index][0] * self.scale, self.samples[index][1]


class WarmingUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.inner = 0, nn.CrossEntropyLoss()

    def forward(self, scores, y):
        self.calls += 1
        return self.inner(scores, y) * min(1, self.calls / 20)


class Annealed(Simple):
    def __init__(self, setting):
        super().__init__(setting)
        self.criterion, self.of_steps, self.of_samples = WarmingUp(), 0.0, torch.zeros(())

    def training_step(self, batch, batch_idx):
        loss = self.criterion(self(batch[0]), batch[1])
        self.of_steps += loss.item()
        self.of_samples += loss.detach() * len(batch[1])
        return loss

    def on_train_epoch_end(self):
        self.criterion.inner.label_smoothing += 0.1
        self.trainer.train_dataloader.dataset.scale *= 1.5


def annealed(setting):
    trainer = make_trainer(setting, max_epochs=5)
    trainer.fit(module := Annealed(setting), DataLoader(Scaled(36), 4 * setting.scale))
    return outcome(setting, trainer, sums=[module.criterion.calls, module.of_steps, module.of_samples])


def averaged(setting):
    averaging = callbacks.StochasticWeightAveraging(0.002, swa_epoch_start=2, annealing_epochs=3)
    trainer = make_trainer(setting, [averaging], max_epochs=5)
    trainer.fit(Simple(setting), loaders(setting, 24)[0])
    return outcome(setting, trainer)


def accumulating_more(setting):
    trainer = make_trainer(setting, [callbacks.GradientAccumulationScheduler({0: 3, 2: 2})], max_epochs=4)
    trainer.fit(Simple(setting), loaders(setting)[0])
    return outcome(setting, trainer)


class Growing(Simple):
    def train_dataloader(self):
        return DataLoader(samples(12 + 12 * bool(self.current_epoch), self.current_epoch), self.batch_size)


def reloading(setting):
    trainer, module = (
        make_trainer(setting, max_epochs=6, reload_dataloaders_every_n_epochs=2),
        Growing(setting),
    )
    module.batch_size = 4 * setting.scale
    trainer.fit(module)
    return outcome(setting, trainer)


@pytest.mark.parametrize("function", [annealed, averaged, accumulating_more, reloading])
def test_a_replacement_has_what_training_has_changed(jobs, function):
    assert_no_step_lost(jobs.check(function, 3, kills=["after a batch"]))


class OfTwo(Simple):
    def training_step(self, batch, batch_idx):
        return self.loss_of(batch["long"]) + self.loss_of(batch["short"]) / 2


def of_two_loaders(setting, short):
    trainer = make_trainer(setting)
    trainer.fit(OfTwo(), {"long": loaders(setting)[0], "short": loaders(setting, short)[0]})
    return outcome(setting, trainer)


@pytest.mark.parametrize("short", [13, 20, 24])
def test_a_short_loader_begins_again_where_it_would_in_one_process(short):
    assert_alike(alone(of_two_loaders, short=short), plain(of_two_loaders, short=short))


def test_the_strategy_is_a_subclass_of_lightnings_as_its_cli_requires():
    class Mine(troupe.lightning.Strategy):
        pass

    assert issubclass(troupe.lightning.Strategy, L.pytorch.strategies.Strategy)
    for kind in troupe.lightning.Strategy, Mine:
        assert isinstance(L.Trainer(strategy=kind(), logger=False).strategy, kind)
