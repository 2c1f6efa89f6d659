"""A Loop on a GPU, as far as PyTorch's CPU and the CUDA simulation can stand for one."""

import dataclasses
import os
import sys
from collections import UserDict
from pathlib import Path
from types import SimpleNamespace

import count_waits
import emulated_gpu
import pytest
import torch
from gpu_simulation import needs_toolkit
from harness import wait_until
from looping import (
    Programs,
    assert_close,
    assert_no_step_lost,
    assert_same_bits,
    classifier,
    ingredients,
    kill_at,
    loss_of,
    plain,
    samples,
    train_step,
)
from on_gpu import simulate, waits_in
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, Dataset, Sampler, Subset, default_collate
from troupe._loop.state import State

pytestmark = needs_toolkit
ON_GPU = {"device": "cuda"}
EXACT = ON_GPU | {"trainer__exact": True}


@pytest.fixture
def programs(project, forked_python, monkeypatch):
    return Programs(project, simulate(monkeypatch, forked_python))


@pytest.mark.parametrize("kind", ["loop", pytest.param("resident", marks=pytest.mark.slow)])
def test_a_step_waits_once(project, programs, kind):
    command = *programs.python, count_waits.__file__, kind
    project.command("run", "-n2", "--set=device=cuda", "--", *command).finish()
    assert waits_in(project.folder) == [{"transfers.py:wait": 1}] * 2


# Data


@dataclasses.dataclass
class Nested:
    x: torch.Tensor
    rest: UserDict


def nest(rows):
    x, y = default_collate(rows)
    return Nested(x, UserDict(y=y, wide=x[:, :1].expand(-1, 5), packed=pack_sequence(list(x))))


def odd_things(make):
    """A complex weight lies after three floats in the engine's buffer."""
    model = nn.ModuleDict({"net": classifier(), "odd": nn.ParameterList([torch.ones(3), torch.ones(2) * 1j])})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loop = make(model, optimizer, DataLoader(samples(24), 4, collate_fn=nest))
    settings = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
    for step in loop.steps():
        for batch in step:
            rest = batch.rest
            assert {each.device for each in (batch.x, rest["y"], rest["wide"], rest["packed"].data)} == {
                loop.device
            }
            assert rest["packed"].batch_sizes.is_cpu
            penalty = sum((each * batch.x.sum()).abs().sum() for each in model["odd"]) / 50
            step.backward(loss_of(model["net"], (batch.x, rest["y"])) + penalty, weight=4)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict(), settings


def odd_things_with_timed_kernels(make):
    torch.backends.cudnn.benchmark = True
    return odd_things(make)


def test_any_batch_arrives_and_exact_mode_is_deterministic(programs):
    weights, settings = programs.train(odd_things_with_timed_kernels, 1, **EXACT).result
    assert_close(weights, plain(odd_things, batches_per_step=1)[0])
    assert settings == (True, False)


class Curriculum(Dataset):
    def __init__(self):
        self.data, self.factor = samples(24), 1.0

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.data[index][0] * self.factor, self.data[index][1]


def changing_data(make, kind):
    """Returns the weights, and how many tensors were on their way to the GPU at each wait."""
    model, optimizer, _ = ingredients()
    data = Curriculum() if kind == "own code" else Subset(samples(24), list(range(24)))
    loop = make(
        model, optimizer, DataLoader(data, 4, num_workers=int(kind == "workers"), prefetch_factor=None)
    )
    under_way = []
    emulated_gpu.on_wait.append(lambda: under_way.append(len(emulated_gpu.copies["upload"])))
    for step in loop.steps():
        train_step(step, model, optimizer)
        if kind == "own code":
            data.factor += 1
        elif kind == "tensors" and step.index == 2:
            data.dataset.tensors[0].numpy()[:] *= 2
            data.indices.reverse()
    emulated_gpu.on_wait.clear()
    return model.state_dict(), under_way[:6]


@pytest.mark.parametrize(("kind", "ahead"), [("tensors", 0), ("workers", 2), ("own code", 0)])
def test_the_next_batch_is_loaded_before_the_wait_unless_that_could_change_it(programs, kind, ahead):
    weights, under_way = programs.train(changing_data, 1, given={"kind": kind}, **ON_GPU).result
    assert_close(weights, plain(changing_data, batches_per_step=1, kind=kind)[0])
    assert under_way == [ahead] * 5 + [0]


class Rising(Sampler):
    level = 0

    def __len__(self):
        return 24

    def __iter__(self):
        return ((7 * self.level + index) % 24 for index in range(24))


def samples_seen(make, kind):
    model, optimizer, _ = ingredients()
    sampler, generator = Rising(), torch.Generator().manual_seed(1)
    ways = {
        "workers": {"sampler": sampler, "num_workers": 1},
        "generator": {"shuffle": True, "generator": generator},
    }
    loop = make(model, optimizer, DataLoader(samples(24), 4, **ways[kind]))
    for _ in loop.epochs(2):
        for step in loop.steps(6):
            train_step(step, model, optimizer)
            sampler.level += 1
    return model.state_dict()


@pytest.mark.parametrize("kind", ["workers", "generator"])
def test_a_sampler_is_read_no_earlier_than_in_one_process(programs, kind):
    weights = programs.train(samples_seen, 1, given={"kind": kind}, **ON_GPU).result
    assert_close(weights, plain(samples_seen, batches_per_step=1, kind=kind))


class Remembering(nn.Linear):
    """Its large buffer changes only from the third step on."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(4, 3)
        self.register_buffer("memory", torch.zeros(1 << 16))

    def forward(self, x, remembers):
        scores = super().forward(x) + self.memory[:3]
        self.memory += x.mean() * remembers
        return scores


def resident_batches(make):
    model = Remembering()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    device = emulated_gpu.GPU if emulated_gpu.is_installed else "cpu"
    batches = [[each.to(device) for each in batch] for batch in DataLoader(samples(40), 4)]
    loop = make(model, optimizer, batches, batches_per_step=2)
    for step in loop.steps():
        for x, y in step:
            step.backward(nn.functional.cross_entropy(model(x.mul_(2), step.index >= 2), y))
            kill_at(loop, 3)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def test_batches_on_the_gpu_and_a_large_buffer_survive_a_step_that_is_made_again(programs):
    on_cpu = Programs(programs.project, programs.python[:-1]).train(resident_batches, 1).result
    assert_close(programs.train(resident_batches, 2, kills=["worker"], **ON_GPU).result, on_cpu)


# Failures


def noisy(make, after_step=lambda loop: None):
    """Dropout and shuffling, with an optimizer that has state."""
    print("a worker starts")
    model = nn.Sequential(nn.Dropout(0.2), classifier())
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    loop = make(model, optimizer, DataLoader(samples(72), 4, shuffle=True), batches_per_step=3)
    for step in loop.steps():
        train_step(step, model, optimizer)
        after_step(loop)
    return model.state_dict()


UNDISTURBED = []


def assert_survivors_stayed(run, lost):
    assert_no_step_lost(run)
    groups = [{worker["pid"] for worker in event["workers"]} for event in run.events("membership")]
    assert len(groups[0] - groups[-1]) <= lost and run.stdout.count("a worker starts") in range(3, 4 + lost)


def assert_undisturbed(programs, run, lost=1):
    if not UNDISTURBED:
        UNDISTURBED.append(programs.train(noisy, 1, **EXACT).result)
    assert_same_bits(run.result, UNDISTURBED[0])
    assert_survivors_stayed(run, lost)


def arm(monkeypatch, project, **variables):
    """Programs.finish sees that the fault has struck."""
    for name, value in (variables | {"SIM_ONCE": project.folder / "kill simulated"}).items():
        monkeypatch.setenv(name, str(value))


# Of a communicator's launches, 1 to 6 carry the first weights. In exact mode, 7 to 10 then sum the first
# step's gradient, and 11 gathers its update.
LAUNCHES = [pytest.param(each, marks=() if each in (1, 9, 11) else pytest.mark.slow) for each in range(1, 22)]


@pytest.mark.parametrize("launch", LAUNCHES)
def test_a_kill_inside_nccl_changes_no_bit(project, programs, monkeypatch, launch):
    arm(monkeypatch, project, SIM_KILL=f"{launch % 3},{launch}")
    assert_undisturbed(programs, programs.train(noisy, 3, kills=["simulated"], **EXACT))


@pytest.mark.parametrize("launch", LAUNCHES[8:9] + LAUNCHES[11:])
def test_a_kill_inside_the_gather_of_a_block_changes_no_bit(project, programs, monkeypatch, launch):
    arm(monkeypatch, project, SIM_KILL=f"{launch % 3},{launch}")
    run = programs.train(noisy, 3, kills=["simulated"], trainer__zero_stage=3, **EXACT)
    assert_undisturbed(programs, run)


@pytest.mark.slow
@pytest.mark.parametrize("is_silent", [0, 1])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_kills_outside_exact_mode_change_no_bit_of_a_fixed_group(
    project, programs, monkeypatch, stage, is_silent
):
    """If the kill is silent, the survivors wait inside PyTorch's own work."""
    settings = ON_GPU | {"trainer__zero_stage": stage}
    expected = programs.train(noisy, 3, **settings).result
    for launch in range(8, 16):
        arm(monkeypatch, project, SIM_KILL=f"{launch % 3},{launch}", SIM_SILENT=is_silent)
        run = programs.train(noisy, 3, kills=["simulated"], **settings)
        assert_same_bits(run.result, expected)
        assert_survivors_stayed(run, lost=1)


def killed_twice(make):
    """Once the two survivors hold everything, a second kill is armed. Only then does the newcomer join."""
    if os.environ.get("TROUPE_NEWCOMER"):
        wait_until(Path("armed").exists, "the survivors have regrouped")

    def after_step(loop):
        kill_at(loop, 1)
        if (loop.global_step, loop.rank) == (3, 0) and not Path("armed").exists():
            Path(os.environ["SIM_ONCE"]).touch()
            Path("armed").touch()

    return noisy(make, after_step)


@pytest.mark.parametrize(
    "rank", [0, pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow)]
)
def test_a_kill_inside_a_regroup_changes_no_bit(project, programs, monkeypatch, rank):
    arm(monkeypatch, project, SIM_KILL=f"{rank},1")
    assert_undisturbed(programs, programs.train(killed_twice, "1:3", kills=["worker"], **EXACT), lost=2)


def faulting(make):
    def after_step(loop):
        if (loop.global_step, loop.rank) == (1, 1) and os.path.exists(token := os.environ["SIM_ONCE"]):
            os.unlink(token)
            emulated_gpu.strike_fault()

    return noisy(make, after_step)


def test_an_exception_on_a_gpu_that_has_faulted_costs_one_worker(project, programs, monkeypatch):
    arm(monkeypatch, project)
    run = programs.train(faulting, 3, kills=["simulated"], backend="gloo", **EXACT)
    assert_undisturbed(programs, run)
    assert "no one would know" in run.events("membership")[-1]["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("call", [20, 60, 150, 250, 400])
def test_a_fault_that_the_engine_meets_costs_one_worker(project, programs, monkeypatch, call):
    arm(monkeypatch, project, SIM_FAULT=call)
    assert_undisturbed(programs, programs.train(noisy, 3, kills=["simulated"], **EXACT))


def short_of_memory(make):
    """PyTorch has no room for the blocks that a regroup brings. It also follows Lightning's rank."""
    put_block = State.put_block
    guard = sys.modules["lightning_utilities.core.rank_zero"] = SimpleNamespace(
        rank_zero_only=SimpleNamespace()
    )

    def put_into_full_gpu(state, *block):
        emulated_gpu.is_full = True
        put_block(state, *block)
        emulated_gpu.is_full = False
        if state._parked:
            Path("parked").touch()

    def after_step(loop):
        assert guard.rank_zero_only.rank == loop.rank
        kill_at(loop, 2, rank=0)

    State.put_block = put_into_full_gpu
    return noisy(make, after_step)


def test_blocks_wait_on_the_host_until_a_regroup_has_made_room(project, programs):
    assert_undisturbed(programs, programs.train(short_of_memory, "1:3", kills=["worker"], **EXACT))
    assert (project.folder / "parked").exists()
