"""A Loop leaves a module as it is, and shares all of its state."""

import copy
import os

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
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader


class Unusual(nn.Module):
    """Tied, unused, sometimes used, recomputed and frozen parts, in several types and orders of memory."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.tied, self.unused, self.rare = (nn.Linear(4, 4) for _ in range(4))
        self.tied.weight = self.first.weight
        self.teacher = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()).eval().requires_grad_(False)
        self.wide = nn.Linear(4, 4, dtype=torch.float64)
        self.phase = nn.Parameter(torch.randn(4, dtype=torch.complex64))
        self.convolution = nn.Conv2d(2, 3, (2, 1)).to(memory_format=torch.channels_last)
        self.alias = self.first.weight.detach()

    def forward(self, x):
        h = self.first(x + self.teacher(x)).tanh() + 0.1 * x @ self.alias
        for _ in range(2):
            h = checkpoint(self.tied, h, use_reentrant=True).tanh()
        h = h + self.rare(h) if x[0, 0] > 1 else h
        h = (self.wide(h.double()).float() * self.phase).real
        return self.convolution(h.view(-1, 2, 2, 1)).flatten(1)


def unusual(make_loop):
    model = Unusual()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)
    held = model.state_dict()
    loop = make_loop(model, optimizer, DataLoader(samples(), 4))
    for _ in loop.epochs(3):
        for step in loop.steps():
            train_step(step, model, optimizer)
            kill_at(loop, 3)
    return held, model.teacher.training, model.unused.weight.grad is None


@pytest.mark.parametrize("stage", [1, 2])
def test_unusual_modules_train_as_in_one_process(programs, stage):
    survives(programs, unusual, trainer__zero_stage=stage)


class Counting(nn.BatchNorm1d):
    passes = 0

    def forward(self, x):
        self.passes += self.training
        return super().forward(x)

    def get_extra_state(self):
        return {"passes": self.passes}

    def set_extra_state(self, state):
        self.passes = state["passes"]


def normalizing(make_loop, is_evaluated=True):
    model, optimizer, loader = ingredients()
    model.insert(0, Counting(4, momentum=None))
    loop = make_loop(model, optimizer, loader)
    for _ in loop.epochs(3):
        model.train()
        for step in loop.steps():
            for batch in step:
                step.backward(loss_of(model, batch))
                kill_at(loop, 3, rank=0)
            optimizer.step()
            optimizer.zero_grad()
        model.train(not is_evaluated)
        loop.map(lambda batch: loss_of(model, batch), loader)
    return model.state_dict()


def test_buffers_and_extra_state_follow_each_steps_first_batch(programs):
    found = programs.train(normalizing, kills=["worker"], trainer__exact=True).result
    firsts = [x.mean(0) for x, _ in ingredients()[2]][::3]
    assert_close(found["0.running_mean"], torch.stack(firsts).mean(0))
    assert (found["0.num_batches_tracked"], found["0._extra_state"]) == (15, {"passes": 15})
    assert_same_bits(found, alone(normalizing, exact=True))


def test_statistics_that_map_would_change_are_refused(programs):
    assert "call model.eval() first" in programs.failure(normalizing, given={"is_evaluated": False})


def compiled(make_loop):
    model, optimizer, loader = ingredients()
    fast = torch.compile(model, backend=os.environ.get("TEST_COMPILER", "aot_eager"), dynamic=True)
    loop = make_loop(fast, optimizer, loader)
    for _ in loop.epochs(3):
        for step in loop.steps():
            train_step(step, fast, optimizer)
            kill_at(loop, 3)
    return model.state_dict()


def test_a_compiled_module(programs):
    survives(programs, compiled)


def unseeded(make_loop):
    torch.manual_seed(os.getpid())
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 3).requires_grad_(False))
    average = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loop = make_loop(model, optimizer, DataLoader(samples(), 4, shuffle=True), keep={"average": average})
    for _ in loop.epochs(3):
        for step in loop.steps():
            train_step(step, model, optimizer)
            average[0].weight.data.lerp_(model[0].weight.data, 0.1)
            kill_at(loop, 3)
    torch.save((model.state_dict(), average.state_dict()), f"end {loop.rank}")


def test_a_program_with_no_seed_starts_as_its_first_rank_does(programs):
    programs.train(unseeded, kills=["worker"])
    first, *others = (torch.load(f"end {rank}") for rank in range(3))
    assert_same_bits(others, [first, first])


def large(make_loop):
    model, optimizer, loader = ingredients()
    kept = {"average": torch.zeros(20 << 20)}  # 80 MiB
    loop = make_loop(model, optimizer, loader, keep=kept)
    for step in loop.steps(12):
        train_step(step, model, optimizer)
        kept["average"][-loop.global_step] = step.loss
        kill_at(loop, 1)
    return kept["average"][-12:].clone()


def test_what_is_kept_may_be_large(programs):
    assert_close(programs.train(large, 3, kills=["worker"]).result, plain(large))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": nn.DataParallel(nn.Linear(4, 3))}, "give it the plain module"),
        ({"model": nn.LazyLinear(3)}, "weight has no values yet"),
        ({"model": "mlp"}, "model: expected an nn.Module"),
        ({"optimizer": []}, "optimizer: the list is empty"),
        ({"loader": 3}, "loader: expected a DataLoader"),
        ({"batches_per_step": 0}, "batches_per_step: expected a whole number of at least 1"),
        ({"keep": {"log": object()}}, r"keep\['log'\] is a object, which cannot be restored"),
        ({"keep": {"rule": [lambda: 0]}}, "must pickle"),
        ({"zero_stage": 4}, "zero_stage"),
        ({"zero_stag": 1}, "did you mean 'zero_stage'"),
        ({"accumulate_grad_batches": 4}, "use batches_per_step"),
        ({"batch_size": 4}, "batch_size"),
        ({"workers": 2}, "troupe run -n 2"),
    ],
)
def test_bad_arguments_are_refused_by_name(change, message):
    arguments = dict(zip(("model", "optimizer", "loader"), ingredients(), strict=True))
    with pytest.raises(troupe.Refused, match=message):
        troupe.Loop(**arguments | change)


def taught(make_loop):
    model, optimizer, loader = ingredients()
    teacher = nn.BatchNorm1d(4)
    loop = make_loop(model, optimizer, loader, keep={"teacher": teacher})
    for step in loop.steps():
        for x, y in step:
            step.backward(loss_of(model, (teacher(x).detach(), y)))
        optimizer.step()
        optimizer.zero_grad()
    return teacher.state_dict()


def test_a_kept_modules_buffers_follow_the_first_batch_too(programs):
    found = programs.train(taught, 3).result
    assert_close(found, alone(taught))
    assert found["num_batches_tracked"] == 5


def compiled_later(make_loop):
    """The second function is compiled after the pass's first backward."""
    model, optimizer, loader = ingredients()
    fast = torch.compile(model, backend="aot_eager")
    loop = make_loop(model, optimizer, loader)
    for step in loop.steps(2):
        for batch in step:
            step.backward(loss_of(model, batch))
            step.backward(loss_of(fast, batch))
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def test_a_module_may_be_compiled_in_the_middle_of_a_pass():
    assert_close(alone(compiled_later), plain(compiled_later))
