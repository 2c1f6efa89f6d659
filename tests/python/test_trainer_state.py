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
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, default_collate
from troupe._fit.task import enter_train_mode

pytestmark = pytest.mark.usefixtures("forked_workers")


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
        self.passes += torch.is_grad_enabled()
        return x * self.passes / 12

    def get_extra_state(self):
        return {"passes": self.passes}

    def set_extra_state(self, state):
        self.passes = state["passes"]


class Distilled(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.warm_up, self.norm = mlp(), WarmUp(), nn.BatchNorm1d(6, affine=False).eval()
        self.teacher = mlp(nn.BatchNorm1d(17), nn.Dropout()).requires_grad_(False).eval()

    def forward(self, x):
        return self.warm_up(self.student(self.norm(x)) - self.teacher(x))


class Kill:
    """After a step's passes, so the survivor has counted the step that it must compute again."""

    def on_after_backward(self, trainer, module):
        if trainer.global_step == 4 and trainer.rank == 0 and is_first_time("killed"):
            os.kill(os.getpid(), signal.SIGKILL)


def annealed(steps, decay):
    def configure(parameters):
        optimizer = torch.optim.SGD([p for p in parameters if p.requires_grad], 0.9, weight_decay=decay)
        scheduler = schedulers.CosineAnnealingLR(optimizer, steps, eta_min=0.05)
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


def test_modes_epochs_and_extra_state_outlast_a_kill_and_a_resume_on_a_new_schedule():
    start, sources = Distilled(), [ToldMap(0), ToldStream(1)]
    theirs, before = copy.deepcopy(start), copy.deepcopy(start.state_dict())
    keys = {"workers": 2, "mirrors": 1, "batch_size": 8}
    train = [ConcatDataset([Subset(sources[0], range(5)), Subset(sources[0], range(5, 12))]), sources[1]]
    val = Subset(sources[0], range(4))  # which has no samples until it is told an epoch

    ours = copy.deepcopy(start)
    ours.student, ours.teacher = (
        torch.compile(part, backend="eager") for part in (ours.student, ours.teacher)
    )
    first = troupe.Trainer(max_steps=7, callbacks=Kill(), **keys)
    first.fit(ours, train, val, loss=F.cross_entropy, optimizer=annealed(12, 0))
    assert os.path.exists("killed") and not column(first, "step", "rollback")
    assert ours.warm_up.passes == 7
    assert load_file(first.out / "model.safetensors").keys() == before.keys() - {"warm_up._extra_state"}

    train_plainly(theirs, copy.deepcopy(sources), annealed(12, 0), range(7))
    assert_same_update(ours.student._orig_mod, theirs.student, start.student.state_dict())

    ours = torch.compile(copy.deepcopy(start).eval(), backend="eager")  # partly frozen, so it stays so
    second = troupe.Trainer(max_epochs=4, resume=first.out, **keys)
    second.fit(ours, train, loss=F.cross_entropy, optimizer=annealed(20, 0.1))
    assert load_file(second.out / "model.safetensors").keys() == before.keys() - {"warm_up._extra_state"}

    train_plainly(theirs, sources, annealed(20, 0.1), range(7, 12))
    torch.testing.assert_close(ours._orig_mod.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)


def test_a_module_in_eval_mode_with_nothing_frozen_enters_train_mode():
    module = mlp(nn.Dropout()).eval()
    enter_train_mode(module)
    assert all(each.training for each in module.modules())


def scheduled(kind, *settings, lr=1.0):
    def configure(parameters):
        optimizer = torch.optim.SGD(parameters, lr)
        scheduler = getattr(schedulers, kind)(optimizer, *settings)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    return configure


@pytest.mark.parametrize(
    ("old", "new", "rates"),
    [
        (scheduled("StepLR", 1, 0.5), scheduled("StepLR", 1, 0.5, lr=4.0), [1, 0.5]),
        (scheduled("StepLR", 9, 0.5), scheduled("ExponentialLR", 0.9), [0.81, 0.729]),
        (scheduled("LambdaLR", lambda n: 1), scheduled("LambdaLR", lambda n: 0.5**n), [0.25, 0.125]),
    ],
    ids=["rate", "class", "function"],
)
def test_what_was_changed_counts_after_a_resume(old, new, rates):
    first, second = (troupe.Trainer(max_steps=steps, batch_size=4) for steps in (2, 4))
    first.fit(mlp(), samples(12), loss=F.cross_entropy, optimizer=old)
    second.fit(mlp(), samples(12), loss=F.cross_entropy, optimizer=new, resume=first.out)
    assert column(second, "lr") == pytest.approx(rates)
