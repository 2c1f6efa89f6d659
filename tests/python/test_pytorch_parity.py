"""What a PyTorch program sets outside its parameters: seeds, modes, epochs, rates and extra state."""

import copy
import os
import random
import signal
from unittest import mock

import lightning as L
import pytest
import torch
import troupe
from plain import assert_same_update, column, is_first_time, mlp, samples
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate


class Recorder(nn.Linear):
    """Its extra state is the order of its samples, and a random number from each step."""

    def __init__(self):
        super().__init__(1, 1)
        self.order, self.draws = [], []

    def training_step(self, batch):
        self.order += batch.tolist()
        self.draws.append(torch.rand(()).item())
        return self.weight.sum()

    def get_extra_state(self):
        return self.order, self.draws

    def set_extra_state(self, state):
        self.order, self.draws = state


def test_the_callers_seeds_and_generators_count():
    data = list(range(32))

    def record(set_seed, seed, generator=None):
        module = Recorder()
        with mock.patch.dict(os.environ):
            set_seed(seed)
        troupe.Trainer(max_epochs=1).fit(module, DataLoader(data, 8, shuffle=True, generator=generator))
        assert sorted(module.order) == data
        return module

    one = record(torch.manual_seed, 1)
    two = record(L.seed_everything, 2)
    assert one.order != two.order and one.draws != two.draws

    generated = record(torch.manual_seed, 1, torch.Generator().manual_seed(5))
    assert generated.order != one.order and generated.draws == one.draws


class Told:
    def __init__(self, seed):
        self.items = list(samples(12, seed))

    def __len__(self):
        return len(self.items)

    def set_epoch(self, epoch):
        self.order = random.Random(epoch).sample(self.items, len(self))


class ToldMap(Told, Dataset):
    def __getitem__(self, index):
        return self.order[index]


class ToldStream(Told, IterableDataset):
    def __iter__(self):
        return iter(self.order)


class WarmUp(nn.Module):
    passes = 0

    def forward(self, x):
        self.passes += self.training
        return x * self.passes / 12

    def get_extra_state(self):
        return {"passes": self.passes}

    def set_extra_state(self, state):
        self.passes = state["passes"]


class Distilled(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.warm_up = mlp(), WarmUp()
        self.teacher = mlp(nn.BatchNorm1d(17), nn.Dropout()).requires_grad_(False).eval()

    def forward(self, x):
        return self.warm_up(self.student(x) - self.teacher(x))


class Kill:
    """After a step's passes, so the survivor has counted the step that it must compute again."""

    def on_after_backward(self, trainer, module):
        if trainer.global_step == 4 and trainer.rank == 0 and is_first_time("killed"):
            os.kill(os.getpid(), signal.SIGKILL)


def annealed(rate, decay):
    def configure(parameters):
        optimizer = torch.optim.SGD([p for p in parameters if p.requires_grad], rate, weight_decay=decay)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12, eta_min=0.05)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    return configure


def train_plainly(module, sources, configure, steps):
    """Each batch has four samples of each source. The schedule starts from step 0."""
    [optimizer], [schedule] = configure(module.parameters())
    for step in range(steps.stop):
        optimizer.zero_grad()
        if step in steps:
            epoch, index = divmod(step, 3)
            for source in sources:
                source.set_epoch(epoch)
            x, y = default_collate([each for s in sources for each in s.order[4 * index : 4 * index + 4]])
            F.cross_entropy(module(x), y).backward()
        optimizer.step()
        schedule["scheduler"].step()


def test_modes_epochs_and_extra_state_outlast_a_kill_and_a_resume_at_a_new_rate():
    start, sources = Distilled(), [ToldMap(0), ToldStream(1)]
    theirs, before = copy.deepcopy(start), copy.deepcopy(start.state_dict())
    keys = {"workers": 2, "mirrors": 1, "batch_size": 8}

    ours = copy.deepcopy(start)
    ours.student, ours.teacher = (
        torch.compile(part, backend="eager") for part in (ours.student, ours.teacher)
    )
    first = troupe.Trainer(max_steps=7, callbacks=Kill(), **keys)
    first.fit(ours, sources, samples(4), loss=F.cross_entropy, optimizer=annealed(0.9, 0))
    assert os.path.exists("killed") and not column(first, "step", "rollback")
    assert ours.warm_up.passes == 7
    assert load_file(first.out / "model.safetensors").keys() == before.keys() - {"warm_up._extra_state"}

    train_plainly(theirs, copy.deepcopy(sources), annealed(0.9, 0), range(7))
    assert_same_update(ours.student._orig_mod, theirs.student, start.student.state_dict())

    ours = copy.deepcopy(start).eval()  # as from_pretrained would leave it
    second = troupe.Trainer(max_epochs=4, resume=first.out, **keys)
    second.fit(ours, sources, loss=F.cross_entropy, optimizer=annealed(0.3, 0.1))

    train_plainly(theirs, sources, annealed(0.3, 0.1), range(7, 12))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)


def test_without_a_scheduler_a_new_rate_counts_after_a_resume():
    def fit(rate, **keys):
        trainer = troupe.Trainer(batch_size=8, **keys)
        module = torch.compile(mlp(), backend="eager")
        trainer.fit(
            module, samples(8), loss=F.cross_entropy, optimizer=torch.optim.SGD(module.parameters(), rate)
        )
        assert load_file(trainer.out / "model.safetensors").keys() == mlp().state_dict().keys()
        return trainer

    assert column(fit(0.01, max_epochs=2, resume=fit(0.1, max_epochs=1).out), "lr") == pytest.approx([0.01])
