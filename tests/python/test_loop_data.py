"""Each kind of loader gives a Loop's workers the batches that it gives one process."""

import itertools
import os
import random

import numpy as np
import pytest
import torch
import troupe
from looping import (
    alone,
    assert_close,
    assert_same_bits,
    ingredients,
    kill_at,
    loss_of,
    plain,
    samples,
    survives,
    train_step,
)
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)


class Rows(Dataset):
    def __init__(self, is_noisy=False):
        self.rows, self.is_noisy = samples(), is_noisy

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        with open(f"loaded {os.getpid()}", "a") as file:
            print(index, file=file)
        x, y = self.rows[index]
        return x + torch.rand(4) + random.random() + np.random.rand() if self.is_noisy else x, y


class Told(IterableDataset):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(samples(seed=self.epoch))


class Onward(IterableDataset):
    """Each pass goes on where the last one stopped."""

    position = 0

    def __iter__(self):
        for _ in range(50):
            self.position += 1
            yield samples(1, self.position)[0]


class Saved(Onward):
    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Resumable(IterableDataset):
    """As torchdata's streams: after load_state_dict, the next pass is the rest of the saved one."""

    epoch, position, is_restored = -1, 0, False

    def __iter__(self):
        if not self.is_restored:
            self.epoch, self.position = self.epoch + 1, 0
        self.is_restored = False
        for row in list(samples(seed=self.epoch))[self.position :]:
            self.position += 1
            yield row

    def state_dict(self):
        return {"epoch": self.epoch, "position": self.position}

    def load_state_dict(self, state):
        vars(self).update(state, is_restored=True)


class Uneven:
    def __iter__(self):
        order = iter(torch.randperm(50).tolist())
        for size in itertools.cycle((1, 7, 2, 3)):
            if not (indices := list(itertools.islice(order, size))):
                return
            yield indices


def reversing(rows):
    return torch.stack([x.flip(0) for x, _ in rows]), torch.stack([y for _, y in rows])


LOADERS = {
    "generator": lambda: DataLoader(
        Rows(), 4, True, generator=torch.Generator().manual_seed(5), drop_last=True
    ),
    "weighted": lambda: DataLoader(samples(), 4, sampler=WeightedRandomSampler(range(50), 55)),
    "sampler with set_epoch": lambda: DataLoader(samples(), 4, sampler=DistributedSampler(samples(), 1, 0)),
    "batch sampler": lambda: DataLoader(Rows(), batch_sampler=Uneven(), collate_fn=reversing),
    "loader's workers": lambda: DataLoader(Rows(), 4, shuffle=True, num_workers=1),
    "persistent workers": lambda: DataLoader(Rows(), 4, shuffle=True, num_workers=1, persistent_workers=True),
    "stream with set_epoch": lambda: DataLoader(Told(), 4),
    "stream in the loader's workers": lambda: DataLoader(Told(), 4, num_workers=1),
    "stream that goes on": lambda: DataLoader(Onward(), 4),
    "stream with a state_dict": lambda: DataLoader(Saved(), 4),
    "stream that resumes its pass": lambda: DataLoader(Resumable(), 4),
    "list": lambda: list(DataLoader(samples(), 4)),
}


def on_loader(make_loop, name):
    model, optimizer, _ = ingredients()
    loop = make_loop(model, optimizer, LOADERS[name]())
    for _ in loop.epochs(5):
        for step in loop.steps():
            for batch in step:
                kill_at(loop, 6)
                step.backward(loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


PLAINEST = "list", "weighted", "batch sampler", "loader's workers"


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=pytest.mark.slow if each in PLAINEST else ()) for each in LOADERS]
)
def test_a_loader_gives_its_one_process_batches_through_a_kill(programs, name):
    survives(programs, on_loader, given={"name": name})


def endless(make_loop):
    model, optimizer, _ = ingredients()
    loop = make_loop(model, optimizer, (samples(4, seed)[:] for seed in itertools.count()))
    for step in loop.steps():
        train_step(step, model, optimizer)
        kill_at(loop, 3)
        if loop.global_step == 15:
            break
    return model.state_dict(), loop.map(lambda batch: batch[0].sum(), (samples(4, n)[:] for n in range(60)))


def test_an_endless_generator_is_neither_replayed_nor_skipped(programs):
    survives(programs, endless)


def noisy(make_loop, loaders=0):
    model, optimizer, _ = ingredients()
    model.insert(2, nn.Dropout(0.3))
    draws = []
    loop = make_loop(model, optimizer, DataLoader(Rows(True), 4, True, num_workers=loaders), keep=[draws])
    for _ in loop.epochs(3):
        draws.append(torch.rand(()).item())
        for step in loop.steps():
            train_step(step, model, optimizer)
            draws.append(random.random())
            kill_at(loop, 3)
        draws += loop.map(lambda batch: model(batch[0]).sum().item(), DataLoader(Rows(True), 8))
    return model.state_dict(), draws


def test_random_numbers_depend_on_the_position_and_not_on_the_workers(programs):
    expected = programs.train(noisy, "1:3", trainer__exact=True).result
    assert len(set(expected[1])) == len(expected[1])
    found = programs.train(noisy, given={"loaders": 1}, kills=["worker"], trainer__exact=True).result
    assert_same_bits(found, expected)
    assert_same_bits(alone(noisy, exact=True), expected)


def one_pass(make_loop):
    model, optimizer, _ = ingredients()
    loop = make_loop(model, optimizer, DataLoader(Rows(), 4, True))
    for step in loop.steps():
        train_step(step, model, optimizer)


def test_a_worker_loads_only_its_own_batches(programs):
    programs.train(one_pass)
    loaded = [path.read_text().split() for path in programs.project.folder.glob("loaded *")]
    assert len(loaded) == 3 and sorted(map(int, sum(loaded, []))) == list(range(50))


def unrepeatable(make_loop, is_stream):
    model, optimizer, _ = ingredients()
    order = np.random.default_rng(os.getpid()).permutation(50).tolist()
    loader = DataLoader(samples(), 4, sampler=order)
    loop = make_loop(model, optimizer, list(loader) if is_stream else loader)
    for step in loop.steps():
        train_step(step, model, optimizer)


@pytest.mark.parametrize("is_stream", [False, True])
def test_data_that_differs_between_workers_is_refused(programs, is_stream):
    assert "seed any generator of its own" in programs.failure(unrepeatable, given={"is_stream": is_stream})


def test_a_distributed_sampler_is_refused():
    model, optimizer, _ = ingredients()
    with pytest.raises(troupe.Refused, match="would split the data a second time"):
        troupe.Loop(model, optimizer, DataLoader(samples(), sampler=DistributedSampler(samples(), 2, 0)))


def tagging(make_loop):
    """Some batches have no token to learn from, and nor has the whole of the second step."""
    torch.manual_seed(0)
    lengths = torch.tensor([6, 6, 1, 2, 0, 0] + [0] * 6 + [5, 1, 0, 0, 6, 3] * 3)
    tags = torch.randint(3, (30, 6)).masked_fill(torch.arange(6) >= lengths[:, None], -100)
    model, optimizer, _ = ingredients()
    losses = []
    loader = DataLoader(TensorDataset(torch.randn(30, 6, 4), tags), 2)
    loop = make_loop(model, optimizer, loader, keep=[losses])
    for _ in loop.epochs(3):
        for step in loop.steps():
            for x, y in step:
                step.backward(loss_of(model, (x.flatten(0, 1), y.flatten())), weight=(y >= 0).sum())
            optimizer.step()
            optimizer.zero_grad()
            losses.append(step.loss)
            kill_at(loop, 3)
    return model.state_dict(), losses


def test_every_unmasked_token_weighs_the_same(programs):
    run = survives(programs, tagging)
    assert np.isnan(run.result[1][1]) and run.result[0]["0.weight"].isfinite().all()
    assert_close(alone(tagging), plain(tagging))


def drop_zeros(rows):
    return default_collate([row for row in rows if row[1] != 0])


def filtered(make_loop):
    model, optimizer, _ = ingredients()
    loop = make_loop(model, optimizer, DataLoader(samples(48), 8, collate_fn=drop_zeros))
    for step in loop.steps():
        train_step(step, model, optimizer)
    return model.state_dict()


def test_a_batch_weighs_the_samples_that_its_collate_fn_leaves():
    assert_close(alone(filtered), plain(filtered))
