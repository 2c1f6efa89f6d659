"""Modules and losses that are common in PyTorch programs."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset
from trainer_cases import (
    Classifier,
    Kill,
    assert_same,
    layers,
    samples,
    sgd,
    train_plainly,
    trainer,
)

pytestmark = pytest.mark.usefixtures("forked_workers", "seeded")

LOSS = nn.CrossEntropyLoss()
IGNORED = LOSS.ignore_index


class Distilled(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = layers()
        self.teacher = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)).requires_grad_(False).eval()

    def forward(self, x):
        return self.student(x) - self.teacher(x)


def gap(difference, _):
    return difference.square().mean()


def test_a_frozen_teacher_stays_in_eval_mode():
    """A part that was left in eval mode keeps its statistics, and teaches what it does in PyTorch."""
    module, data = Distilled(), samples()
    plain = train_plainly(copy.deepcopy(module), data, loss=gap)
    trainer(max_epochs=1).fit(module, data, loss=gap, optimizer=sgd)
    assert_same(module, plain)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(10, 4), layers())

    def forward(self, tokens):
        return self.net(tokens).transpose(1, 2)


def padded(lengths):
    tokens = torch.randint(10, (len(lengths), 6))
    return TensorDataset(
        tokens, (tokens % 3).masked_fill(torch.arange(6) >= torch.tensor([lengths]).T, IGNORED)
    )


def test_a_mean_over_padded_tokens_does_not_depend_on_the_workers():
    """Each token that is not ignored weighs the same, however many of them a worker's share has."""
    module, data = Tagger(), padded([6, 6, 5, 6, 1, 2, 1, 1] * 4)
    plain = train_plainly(copy.deepcopy(module), data, loss=LOSS)
    trainer(workers=2, max_epochs=1).fit(module, data, loss=LOSS, optimizer=sgd)
    assert_same(module, plain)


def test_a_share_that_is_wholly_masked_adds_nothing():
    """A batch with some tokens to learn from trains as in one process, though one worker gets none."""
    module, data = Tagger(), padded([6] * 8 + [6, 6, 6, 6, 0, 0, 0, 0] + [6] * 8)
    plain = train_plainly(copy.deepcopy(module), data, loss=LOSS)
    trainer(workers=2, max_epochs=1).fit(module, data, loss=LOSS, optimizer=sgd)
    assert_same(module, plain)


def from_all_workers(tensor):
    return torch.cat(dist.nn.all_gather(tensor)) if dist.is_initialized() else tensor


class Contrastive(Classifier):
    def training_step(self, batch, batch_idx):
        left, right = (from_all_workers(self.net(view)) for view in (batch[0], batch[0].flip(1)))
        return LOSS(left @ right.T, torch.arange(len(left)))


def test_a_contrastive_loss_that_gathers_sees_the_whole_batch():
    """Code that gathers its negatives when it runs distributed gets them all."""
    module, data = Contrastive(), samples()
    plain = train_plainly(copy.deepcopy(module), data)
    trainer(workers=2, max_epochs=1).fit(module, data)
    assert_same(module, plain)


def test_a_compiled_module_is_saved_under_its_own_names():
    """model.safetensors loads into the module as it was before torch.compile."""
    module, data = layers(), samples()
    plain = train_plainly(copy.deepcopy(module), data, loss=LOSS)
    run = trainer(max_epochs=1)
    run.fit(torch.compile(module, backend="eager"), data, loss=LOSS, optimizer=sgd)
    assert_same(module, plain)
    assert sorted(load_file(run.out / "model.safetensors")) == sorted(plain.state_dict())


class Aliased(Classifier):
    def on_train_start(self):
        self.prototypes = self.net[2].weight.detach()  # no copy, so it follows the updates

    def training_step(self, batch, batch_idx):
        hidden = self.net[:2](batch[0])
        return LOSS(self.net[2](hidden), batch[1]) + (hidden - self.prototypes[batch[1]]).square().mean()


def test_an_alias_of_a_parameter_outlives_a_regroup():
    """A detached view that the module keeps still shows the weights after a peer is lost."""
    module, data, kill = Aliased(), samples(), Kill("step 3")
    plain = copy.deepcopy(module)
    plain.on_train_start()
    train_plainly(plain, data, epochs=3)
    run = trainer(workers=(1, 2), max_epochs=3, callbacks=kill)
    run.fit(module, data)
    groups = [{each["pid"] for each in event["workers"]} for event in run.events() if "workers" in event]
    assert kill.mark.exists() and groups[0] & groups[-1], "the survivor died too"
    assert_same(module, plain)


class Gatherer(Classifier):
    def on_validation_epoch_start(self):
        self.rows = []

    def validation_step(self, batch, batch_idx):
        self.rows += batch[0][:, 0].tolist()
        return self.training_step(batch, batch_idx)

    def on_validation_epoch_end(self):
        rows = sum(self.trainer.all_gather(self.rows), [])
        self.log("rows", float(len(rows)))
        self.log("different_rows", float(len(set(rows))))


@pytest.mark.parametrize("moment", ["validation batch 3", "validation end"])
def test_what_validation_gathers_is_whole_after_a_kill(moment):
    """Outputs kept in a list and gathered at the end hold each row once, though a worker died meanwhile."""
    kill = Kill(moment)
    run = trainer(workers=(1, 2), max_epochs=1, callbacks=kill)
    run.fit(Gatherer(), samples(), samples(40))
    assert kill.mark.exists()
    assert (run.callback_metrics["rows"], run.callback_metrics["different_rows"]) == (40, 40)
