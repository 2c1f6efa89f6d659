"""Programs that would silently give another result than in one process, and so are refused."""

import copy
import os
import pickle

import pytest
import torch
import troupe
from looping import alone, ingredients, loss_of, samples, train_step
from torch import nn
from torch.utils.data import DataLoader


def mistaken(make_loop, mistake):
    model, optimizer, loader = ingredients()
    centre = nn.Parameter(torch.zeros(()))
    if mistake == "other data":
        loader = DataLoader(list(samples(seed=os.getpid())), 4)
    loop = make_loop(model, optimizer, loader)
    for step in loop.steps():
        for batch in step:
            step.backward(loss_of(model, batch) + centre)
            if mistake == "early clipping":
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        if (mistake, step.index, loop.rank) != ("one skips", 2, 1):
            optimizer.step()
        if mistake == "other parameter":
            torch.optim.SGD([centre]).step()
        if mistake == "other optimizer":
            torch.optim.Adam(model.parameters()).step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("early clipping", "clip or read it after the inner loop"),
        ("other parameter", "SGD updates a parameter that the Loop does not know"),
        ("other optimizer", "Adam has state that would not reach a new worker"),
    ],
)
def test_it_is_refused_even_in_one_process(mistake, message):
    with pytest.raises(troupe.Refused, match=message):
        alone(mistaken, mistake=mistake)


@pytest.mark.matrix
@pytest.mark.parametrize("backend", ["shm", "gloo"])
@pytest.mark.parametrize(
    ("mistake", "message"),
    [("one skips", "all must make the same calls"), ("other data", "gave the workers different samples")],
)
def test_workers_that_differ_fail_the_job(programs, mistake, message, backend):
    assert message in programs.failure(mistaken, 3, given={"mistake": mistake}, backend=backend)


def reading_state(make_loop, epochs):
    model, optimizer, loader = ingredients()
    loop = make_loop(model, optimizer, loader)
    for _ in loop.epochs(epochs) if epochs else ():
        for step in loop.steps():
            train_step(step, model, optimizer)
            if step.index == 1:
                optimizer.load_state_dict(copy.deepcopy(loop.optimizer_state_dict()))
        for read in optimizer.state.get, optimizer.state.__getitem__, lambda _: pickle.dumps(optimizer):
            with pytest.raises(troupe.Refused, match="loop.optimizer_state_dict"):
                list(map(read, model.parameters()))
    return [each["step"].item() for each in loop.optimizer_state_dict()["state"].values()]


def test_partitioned_state_is_whole_or_raises(programs):
    trained = programs.train(reading_state, 3, given={"epochs": 1}, recovery__mirrors=0)
    resumed = programs.train(reading_state, 3, "--resume", trained.out, given={"epochs": 0})
    assert trained.result == resumed.result == [5] * 6
