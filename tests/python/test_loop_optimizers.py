"""Whatever a program does with gradients and optimizers gives its one-process result."""

import inspect

import pytest
import torch
import troupe
from looping import (
    alone,
    assert_close,
    assert_no_step_lost,
    classifier,
    ingredients,
    kill_at,
    loss_of,
    plain,
    samples,
    survives,
    train_step,
)
from torch import nn
from torch.utils.data import DataLoader

REFUSED = {"LBFGS": "needs a closure", "SparseAdam": "needs sparse gradients"}
DENSE = [
    name
    for name, kind in vars(torch.optim).items()
    if inspect.isclass(kind) and torch.optim.Optimizer in kind.__mro__[1:] and name not in REFUSED
]


def all_of_pytorchs(make_loop):
    """Each has a model of its own, of matrices alone, as Muon needs."""
    torch.manual_seed(0)
    models, optimizers = [], []
    for name in DENSE:
        models.append(nn.Sequential(*(nn.Linear(*sizes, bias=False) for sizes in ((4, 9), (9, 6), (6, 3)))))
        options = {"momentum": 0.9} if name in ("SGD", "RMSprop") else {}
        optimizers.append(getattr(torch.optim, name)(models[-1].parameters(), lr=0.01, **options))

    loop = make_loop(models, optimizers, DataLoader(samples(), batch_size=4))
    holdings = []
    for _ in loop.epochs(3):
        for step in loop.steps():
            for batch in step:
                step.backward(sum(loss_of(model, batch) for model in models))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
                kill_at(loop, 3)
            holdings.append(sum(len(optimizer.state) for optimizer in optimizers))
    if loop.world_size == 3:
        assert holdings[-1] < 3 * len(DENSE), "the state is not partitioned"
    return {name: model.state_dict() for name, model in zip(DENSE, models, strict=True)}


def test_every_dense_optimizer_matches_one_process_through_a_kill(programs):
    assert {"Adafactor", "Adam", "Muon", "SGD"} < set(DENSE)
    run = programs.train(all_of_pytorchs, kills=["worker"], trainer__zero_stage=1)
    assert_no_step_lost(run)
    expected = plain(all_of_pytorchs)

    # Muon rounds each update to bfloat16, so another order of sums can change its eighth bit.
    torch.testing.assert_close(run.result.pop("Muon"), expected.pop("Muon"), rtol=0, atol=1e-3)
    assert_close(run.result, expected)


@pytest.mark.parametrize("name", REFUSED)
def test_the_other_optimizers_are_refused_by_name(name):
    model, _, loader = ingredients()
    with pytest.raises(troupe.Refused, match=f"{name} {REFUSED[name]}"):
        troupe.Loop(model, getattr(torch.optim, name)(model.parameters()), loader)


class Windowed(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    def norm(self):
        return 1

    @torch.no_grad()
    def step(self):
        norm = self.norm()
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                state = self.state[parameter]
                state["recent"] = [*state.get("recent", [])[-2:], parameter.grad / norm]
                parameter -= self.param_groups[0]["lr"] * sum(state["recent"])


class Normalized(Windowed):
    def norm(self):
        return sum(each.grad.norm() for each in self.param_groups[0]["params"] if each.grad is not None)


def own_optimizer(make_loop, name):
    model, _, loader = ingredients()
    optimizer = globals()[name](model.parameters())
    loop = make_loop(model, optimizer, loader)
    for _ in loop.epochs(3):
        for step in loop.steps():
            train_step(step, model, optimizer)
            kill_at(loop, 3)
    return model.state_dict()


@pytest.mark.parametrize(("name", "is_replicated"), [("Windowed", False), ("Normalized", True)])
def test_an_optimizer_of_ones_own_is_partitioned_only_if_that_changes_nothing(programs, name, is_replicated):
    run = survives(programs, own_optimizer, given={"name": name})
    assert ("every worker holds all of its state" in run.stderr) == is_replicated


def adversarial(make_loop):
    """Two inner loops to a step, each of which leaves gradients on both models."""
    torch.manual_seed(0)
    maker, judge = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizers = [torch.optim.Adam(each.parameters(), 0.01) for each in (maker, judge)]
    losses = []
    loop = make_loop([maker, judge], optimizers, DataLoader(samples(), batch_size=4), keep=[losses])
    for _ in loop.epochs(3):
        for step in loop.steps():
            judge.zero_grad()
            for x, _ in step:
                step.backward(nn.functional.softplus(-judge(x)).mean())
                step.backward(nn.functional.softplus(judge(maker(x.flip(1)))).mean())
            optimizers[1].step()
            kill_at(loop, 3)
            maker.zero_grad()
            for x, _ in step:
                step.backward(nn.functional.softplus(-judge(maker(x.flip(1)))).mean())
            optimizers[0].step()
            losses.append(step.loss)
    return maker.state_dict(), judge.state_dict(), losses


def test_a_step_may_have_several_inner_loops(programs):
    assert len(survives(programs, adversarial).column("step")) == 15


def accumulating(make_loop):
    """It updates in every third step, clears inside the inner loop now and then, and thaws a layer."""
    model, optimizer, loader = ingredients()
    model[0].requires_grad_(False)
    loop = make_loop(model, optimizer, loader)
    for epoch in loop.epochs(4):
        model[0].requires_grad_(epoch >= 2)
        for step in loop.steps():
            for batch in step:
                if step.index == 4:
                    optimizer.zero_grad()
                step.backward(loss_of(model, batch))
            if loop.global_step % 3 == 0:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
            kill_at(loop, 1)
    return model.state_dict()


def test_gradients_add_up_until_they_are_cleared(programs):
    survives(programs, accumulating)


def scaled(make_loop):
    """The scale starts so high that the first steps overflow, and grows again."""
    model, optimizer, loader = ingredients()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**50, backoff_factor=2.0**-20, growth_interval=4)
    scales = []
    loop = make_loop(model, optimizer, loader, keep={"scaler": scaler, "scales": scales})
    for _ in loop.epochs(3):
        for step in loop.steps():
            for batch in step:
                with torch.autocast("cpu", torch.float16):
                    loss = loss_of(model, batch)
                step.backward(scaler.scale(loss))
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scales.append(scaler.get_scale())
            kill_at(loop, 3)
    return model.state_dict(), scales


def test_autocast_and_a_grad_scaler(programs):
    run = survives(programs, scaled, tolerance=2e-3)
    scales = run.result[1]
    assert scales[1] == 2**10 and scales[-1] > min(scales)
    assert all(0.5 < loss < 1.5 for loss in run.column("loss"))


def misusing(make_loop, how):
    model, optimizer, loader = ingredients()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1) if how == "no scheduler" else None
    scaler = torch.amp.GradScaler("cpu") if how == "no scaler" else None
    loop = make_loop(model, optimizer, loader)
    for step in loop.steps():
        for batch in step:
            if how == "loss.backward":
                loss_of(model, batch).backward()
            step.backward(loss_of(model, batch) * (torch.ones(2) if how == "vector" else 1))
            if how == "update inside":
                optimizer.step()
            if how == "break":
                break
        if how == "read grad":
            nn.utils.clip_grad_norm_(model.parameters(), 1)
        if how == "new parameter":
            optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2))]})
        optimizer.step(*([lambda: 0] if how == "closure" else []))
        if how != "no zero_grad":
            optimizer.zero_grad()
        if how == "state_dict" and loop.is_main:
            optimizer.state_dict()
        if how == "drift" and loop.is_main:
            model[0].bias.data += 1
    return scheduler, scaler


@pytest.mark.parametrize(
    ("how", "stage", "message"),
    [
        ("loss.backward", 1, r"call step.backward\(loss\) in place of loss.backward\(\)"),
        ("vector", 1, "the loss must be a tensor of one element"),
        ("update inside", 1, r"optimizer.step\(\) is for all workers together"),
        ("break", 1, "left `for batch in step` before its end"),
        ("closure", 1, "was given a closure"),
        ("new parameter", 1, "a parameter that the Loop does not know"),
        ("no scheduler", 1, "StepLR .* keep={'scheduler': scheduler}"),
        ("no scaler", 1, "GradScaler .* keep={'scaler': scaler}"),
        ("read grad", 2, "clip with loop.clip_grad_norm_"),
        ("no zero_grad", 2, "call zero_grad in every step"),
    ],
)
def test_what_would_train_differently_is_refused(how, stage, message):
    with pytest.raises(troupe.Refused, match=message):
        alone(misusing, how=how, zero_stage=stage)


@pytest.mark.parametrize(
    ("how", "stage", "message"),
    [("state_dict", 1, "call loop.optimizer_state_dict()"), ("drift", 0, "have come to differ")],
)
def test_what_one_worker_cannot_do_alone_is_refused(programs, how, stage, message):
    assert message in programs.failure(misusing, given={"how": how}, trainer__zero_stage=stage)


def test_a_step_of_one_batch_has_the_bits_of_plain_pytorch():
    model, optimizer, loader = ingredients()
    for batch in loader:
        loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    ours = classifier()
    optimizer = torch.optim.Adam(ours.parameters(), 0.01)
    with troupe.Loop(ours, optimizer, loader) as loop:
        for step in loop.steps():
            train_step(step, ours, optimizer)
    assert all(map(torch.equal, ours.parameters(), model.parameters()))
