"""What is particular to ZeRO stage 3 under a Loop. test_loop_recovery.py kills its workers at every point."""

import copy
import json

import pytest
import torch
import troupe
from looping import (
    Programs,
    alone,
    assert_close,
    assert_no_step_lost,
    assert_same_bits,
    ingredients,
    kill_at,
    loss_of,
    plain,
    samples,
    survives,
    train_step,
)
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

STAGE = {"trainer__zero_stage": 3}
EXACT = {"trainer__exact": True}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x):
        return {"hidden": x + self.linear(self.norm(x)).tanh(), "input": x}


class Irregular(nn.Module):
    """Its layers run out of order, twice, under checkpointing, or only for some batches."""

    def __init__(self):
        super().__init__()
        self.first, self.head = (
            nn.Linear(4, 8),
            nn.Sequential(nn.Linear(8, 8), nn.ReLU(True), nn.Linear(8, 3)),
        )
        self.layers = nn.ModuleList(Layer() for _ in range(6))
        self.layers[1].norm.weight = self.layers[0].norm.weight
        self.layers[2].requires_grad_(False)

    def _run(self, index, x):
        return self.layers[index](x)["hidden"]

    def forward(self, x):
        is_long, x = x[0, 0] > 0, self.first(x)
        for index in [1, 0, 2, 1, 3] if is_long else [0, 2]:
            x = self._run(index, x)
        x = checkpoint(self._run, 4, x, use_reentrant=False)
        return self.head(x[None])[0] + self.layers[5].linear.bias[:3]


def irregular(make_loop):
    torch.manual_seed(0)
    model = Irregular()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    loop = make_loop(model, optimizer, DataLoader(samples(54), batch_size=4), batches_per_step=4)
    for _ in loop.epochs(3):
        for step in loop.steps():
            for batch in step:
                loss = loss_of(model, batch)
                kill_at(loop, 2)
                assert loss.isfinite()
                step.backward(loss + 0.01 * model.layers[0].linear.weight.square().sum())
            loop.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    scores = loop.map(lambda batch: loss_of(model, batch), DataLoader(samples(20, 1), batch_size=3))
    return (model.state_dict(), scores) if loop.is_main else None


@pytest.mark.parametrize(("backend", "is_exact"), [("gloo", False), ("shm", True)])
def test_blocks_may_run_in_any_order_and_differ_by_worker(programs: Programs, backend, is_exact):
    run = survives(programs, irregular, backend=backend, trainer__exact=is_exact, **STAGE)
    if is_exact:
        assert_same_bits(run.result, alone(irregular, exact=True))


class Leaky(nn.Module):
    """Its parameters reach the loss by other ways than its output."""

    def __init__(self):
        super().__init__()
        self.linear, self.gate = nn.Linear(4, 4), nn.Parameter(torch.rand(8))

    def forward(self, x):
        hidden = self.linear(x).tanh() + x @ torch.linalg.inv(self.linear.weight).tanh()
        self.penalty, self.view = self.linear(hidden).square().mean(), self.gate[4:]
        return hidden, self.gate[:4]


def leaky(make_loop):
    torch.manual_seed(0)
    model = nn.ModuleList(Leaky() for _ in range(5))
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    loop = make_loop(model, optimizer, DataLoader(samples(192), batch_size=4), batches_per_step=4)
    for step in loop.steps():
        for x, _ in step:
            hidden = x.requires_grad_()
            for layer in model:
                hidden = torch.mul(*layer(hidden))
                kill_at(loop, 1)
            [slope] = torch.autograd.grad(hidden.sum(), x, create_graph=True)
            step.backward(sum(each.penalty + (each.view * slope).square().mean() for each in model))
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def test_backward_has_a_parameter_however_it_comes_to_it(programs):
    survives(programs, leaky, **STAGE)


def between_steps(make_loop):
    model, optimizer, loader = ingredients()
    alias, history = model[0].weight.detach(), {"sums": [], "best": None}
    loop = make_loop(model, optimizer, loader, keep={"history": history})
    for epoch in loop.epochs(3):
        assert all(each.min() < 0 for each in model.parameters() if each.dim() > 1)  # on a newcomer too
        for step in loop.steps():
            train_step(step, model, optimizer)
            if loop.is_main:
                print(model[2].bias.sum())
            kill_at(loop, 7, rank=2)
            with torch.no_grad():
                model[2].bias.mul_(0.9)
            history["sums"].append(alias.sum().item())
        if epoch == 1:
            history["best"] = copy.deepcopy(model).state_dict()
    last = copy.deepcopy(model.state_dict())
    model.load_state_dict(history["best"])
    return (last, history, model(samples(5).tensors[0]).detach()) if loop.is_main else None


def test_between_steps_any_worker_may_use_any_parameter(programs):
    run = programs.train(between_steps, "2:3", kills=["worker"], **STAGE)
    assert_close(run.result, plain(between_steps))
    assert_no_step_lost(run)


def transformer(make_loop, epochs):
    torch.manual_seed(0)
    with torch.device("meta"):
        layers = [nn.TransformerEncoderLayer(64, 2, 512, dropout=0.0) for _ in range(6)]
        model = nn.Sequential(nn.Linear(4, 64), *layers, nn.BatchNorm1d(64).eval(), nn.Linear(64, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    loop = make_loop(model, optimizer, DataLoader(samples(32), batch_size=4), batches_per_step=4)

    def note_share(*_):
        with torch._C.DisableTorchFunctionSubclass():
            here = sum(each.untyped_storage().nbytes() for each in model.parameters())
        shares.append(here / sum(each.numel() * 4 for each in model.parameters()))

    shares = []
    note_share()
    for layer in layers:
        layer.linear1.register_forward_hook(note_share)
    for _ in loop.epochs(epochs):
        for step in loop.steps():
            train_step(step, model, optimizer)
    loop.save_model("saved")
    note_share()
    return max(shares)


def saved_model(folder):
    index = folder / "saved/model.safetensors.index.json"
    files = (
        set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else ["model.safetensors"]
    )
    assert {each.name for each in (folder / "saved").glob("*.safetensors")} == set(files)
    return {name: each for file in files for name, each in load_file(folder / "saved" / file).items()}, len(
        files
    )


def test_a_model_from_the_meta_device_is_never_whole_and_resumes_at_any_stage(programs):
    folder, large = programs.project.folder, {"trainer__max_shard_size": "1M", "recovery__mirrors": 0}
    programs.train(transformer, 1, given={"epochs": 3}, **EXACT)
    expected, files = saved_model(folder)
    assert files == 1 and len(expected) == 2 + 6 * 12 + 5 + 2

    first = programs.train(transformer, 3, given={"epochs": 1}, **EXACT, **STAGE, **large)
    assert first.result < 0.65  # a third, and two thirds of two blocks
    second = programs.train(transformer, 2, "--resume", first.out, given={"epochs": 2}, **EXACT)
    run = programs.train(
        transformer, 3, "--resume", second.out, given={"epochs": 3}, **EXACT, **STAGE, **large
    )
    found, files = saved_model(folder)
    assert run.column("step") == [5, 6] and run.result < 0.65 and files == 2
    assert_same_bits(found, expected)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scale = nn.Linear(4, 4), nn.Parameter(torch.empty(4))

    def reset_parameters(self):
        self.scale.copy_(self.linear.weight.norm(dim=1))


def from_children(make_loop):
    with torch.device("meta"):
        model = nn.Sequential(*[Scaled() for _ in range(6)])
    make_loop(model, torch.optim.SGD(model.parameters(), 0.1), [])
    return [(each.scale - each.linear.weight.norm(dim=1)).abs().max().item() for each in model]


def test_a_module_may_start_from_its_childrens_values(programs):
    assert programs.train(from_children, 3, recovery__mirrors=0, **STAGE).result == [0] * 6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.int64])
def test_a_tensor_that_nothing_initializes_is_refused(dtype):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4, 3))
        model[0].register_buffer("mask", torch.ones(3, dtype=dtype), persistent=False)
    with pytest.raises(troupe.Refused, match="0.mask was on the meta device"):
        troupe.Loop(model, torch.optim.SGD(model.parameters(), 0.1), [])


def with_callbacks(make_loop):
    model, optimizer, loader = ingredients()
    callbacks = [{"plugin": "ema", "decay": 0.9}, "best_model", "grad_norms"]
    loop = make_loop(model, optimizer, loader, callbacks=callbacks)
    for _ in loop.epochs(3):
        for step in loop.steps():
            train_step(step, model, optimizer)
            kill_at(loop, 3)
        scores = loop.map(
            lambda batch: loss_of(model, batch).item(), DataLoader(samples(20, 1), batch_size=4)
        )
        loop.log("val_loss", sum(scores))
    loop.close()
    return model.state_dict()


def test_the_stock_callbacks_give_one_workers_bits(programs):
    run = programs.train(with_callbacks, kills=["worker"], **EXACT, **STAGE)
    assert_same_bits(run.result, alone(with_callbacks, exact=True, out="alone"))
    for name in "ema.safetensors", "best.safetensors":
        assert_same_bits(load_file(run.out / name), load_file(f"alone/{name}"))


def mistaken(make_loop, mistake):
    model, optimizer, loader = ingredients()
    kept = {"model": nn.Sequential(model)} if mistake == "keep" else None
    loop = make_loop(model, optimizer, loader, keep=kept)
    if mistake == "forward":
        model[2].register_forward_pre_hook(
            lambda module, _: module.weight.data.mul_(0.5).sum().item() and None
        )
    if mistake == "in place":
        model[1].register_forward_hook(lambda *given: given[-1].sigmoid().mul_(2))
    for _ in loop.epochs(2):
        for step in loop.steps():
            train_step(step, model, optimizer)
            if mistake == "unseen":
                torch.tensor(model[0].weight)
            if mistake == "main" and loop.is_main:
                model[0].bias.data.add_(1)


@pytest.mark.matrix(pairs=False)
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("forward", "must not change a weight"),
        ("in place", "modified by an inplace operation"),
        ("unseen", "give that call parameter.detach()"),
        ("main", "must do the same on every worker"),
        ("keep", "neither keep= nor a callback's state may read it"),
    ],
)
def test_what_would_give_another_result_is_refused(programs, mistake, message):
    assert message in programs.failure(mistaken, 2, given={"mistake": mistake}, recovery__mirrors=0, **STAGE)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"blocks": "layers"}, "blocks: expected modules or their classes, found a str"),
        ({"blocks": [nn.Linear, nn.Conv1d]}, "blocks: the model has no such Conv1d"),
        ({"initialize": print}, "initialize= is for a model that was built under"),
    ],
)
def test_bad_arguments_are_refused_at_any_stage(keywords, message):
    with pytest.raises(troupe.Refused, match=message):
        troupe.Loop(*ingredients(), **keywords)
