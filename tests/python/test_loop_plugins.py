"""Compiled callbacks that work with tensors, under a Loop."""

import copy
import re

import pytest
import safetensors.torch
import torch
import troupe
from gpu_simulation import needs_toolkit
from harness import faulty, tensors
from looping import (
    PlainLoop,
    Programs,
    alone,
    assert_close,
    assert_no_step_lost,
    assert_same_bits,
    ingredients,
    kill_at,
    loss_of,
    results,
    samples,
    train_step,
)
from on_gpu import simulate
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader
from troupe._loop.weights import on_host, pieces_of_file

EMA = {"plugin": "ema", "decay": 0.9}
EXACT = {"trainer__exact": True}


def fit(make_loop, callbacks=(), epochs=3, dtype="float32", validates=True, thaws=False):
    """With a PlainLoop, torch keeps the average. Returns the weights, and each epoch's validation."""
    model, optimizer, loader = ingredients()
    model.to(getattr(torch, dtype)).register_forward_pre_hook(lambda _, x: x[0].to(getattr(torch, dtype)))
    model[0].bias.requires_grad_(False)
    losses = []
    loop = make_loop(model, optimizer, loader, keep={"losses": losses}, callbacks=callbacks)
    averaged = (
        AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9)) if isinstance(loop, PlainLoop) else None
    )
    for _ in loop.epochs(epochs):
        for step in loop.steps():
            kill_at(loop, 6)
            train_step(step, model, optimizer)
            if averaged:
                averaged.update_parameters(model)
        if validates:
            losses += loop.map(
                lambda batch: loss_of(averaged or model, batch).item(), DataLoader(samples(8, 1), 4)
            )
        model[0].bias.requires_grad_(thaws)
    weights = {name: each.cpu() for name, each in model.state_dict().items()}
    return {"weights": weights, "losses": losses} | (
        {"average": averaged.module.state_dict()} if averaged else {}
    )


def with_average(result, run):
    return result | {"average": safetensors.torch.load_file(run.out / "ema.safetensors")}


def by_torch():
    return fit(lambda *given, **_: PlainLoop(*given, batches_per_step=3))


@pytest.mark.matrix
@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.parametrize("workers", ["3", "1:3"])
def test_ema_is_torchs_averaged_model_through_a_kill(programs, stage, workers):
    given = {"callbacks": [EMA, "grad_norms"]}
    run = programs.train(fit, workers, given=given, kills=["worker"], trainer__zero_stage=stage, **EXACT)
    assert_no_step_lost(run)
    assert_close(with_average(run.result, run), by_torch())

    calm = alone(fit, **given, exact=True, out="out")
    assert_same_bits(with_average(run.result, run), with_average(calm, results()))
    assert run.column("value", "metric") == results().column("value", "metric")
    assert "grad_norm/0.weight" in run.column("name", "metric") and not run.metric("grad_norm/0.bias")


def test_ema_resumes_on_another_size(programs):
    first = programs.train(fit, "3", given={"callbacks": [EMA]}, trainer__max_steps=7, **EXACT)
    run = programs.train(fit, "2", "--resume", first.out, given={"callbacks": [EMA]}, **EXACT)
    calm = alone(fit, callbacks=[EMA], exact=True, out="out")
    assert_same_bits(with_average(run.result, run), with_average(calm, results()))


def test_validating_rounds_neither_a_16_bit_model_nor_its_average():
    given = {"dtype": "bfloat16", "thaws": True}
    alone(fit, callbacks=[EMA], validates=False, out="plain", **given)
    found = with_average(alone(fit, callbacks=[EMA], out="out", **given), results())
    assert_same_bits(found["weights"], alone(fit, out="bare", **given)["weights"])
    assert_same_bits(found["average"], with_average({}, results("plain"))["average"])


def test_two_averages_leave_each_other_alone_and_the_last_is_validated(programs):
    slow = {"plugin": "ema", "decay": 0.99, "file": "slow.safetensors"}
    run = programs.train(fit, "3", given={"callbacks": [slow, EMA]}, kills=["worker"], **EXACT)
    assert_close(with_average(run.result, run), by_torch())
    alone(fit, callbacks=[slow], exact=True, out="out")
    assert (run.out / slow["file"]).read_bytes() == (results().out / slow["file"]).read_bytes()


def test_the_same_weights_give_the_same_file():
    assert len({b"".join(pieces_of_file({"bias": torch.ones(2)}, on_host)) for _ in range(50)}) == 1


def meddle(make_loop, callbacks=()):
    """It changes the weights between two validations, and takes back the best after a `break`."""
    model, optimizer, loader = ingredients()
    loop, losses = make_loop(model, optimizer, loader, callbacks=callbacks), []
    for epoch in loop.epochs(9):
        for step in loop.steps():
            train_step(step, model, optimizer)
        for _ in range(2):
            losses += loop.map(lambda batch: loss_of(model, batch).item(), DataLoader(samples(4, 1), 4))
            model[0].weight.data.mul_(0.9)
        if epoch == 1:
            best = copy.deepcopy(model.state_dict())
        if epoch == 2:
            break
    model.load_state_dict(best)
    loop.close()
    return model.state_dict(), losses


@pytest.mark.parametrize("plugin", [EMA, tensors(action="average")], ids=["swaps", "writes"])
def test_the_programs_own_code_sees_and_changes_the_trained_weights(programs, plugin):
    run = programs.train(meddle, "3", given={"callbacks": [plugin]}, **EXACT)
    assert run.stderr.count("own checkpoints have the trained ones") == 1
    weights, losses = run.result
    plain_weights, plain_losses = alone(meddle, exact=True, out="out")
    assert_same_bits(weights, plain_weights)
    assert losses[::2] == losses[1::2] != plain_losses[::2]


def test_a_lasting_write_that_the_program_has_overtaken_is_refused():
    with pytest.raises(troupe.Refused, match="a callback changed 0.weight as a validation began, and the"):
        alone(meddle, callbacks=[tensors(action="shrink", hook="on_validation_start")], out="out")


def test_a_write_to_another_callbacks_average_is_refused():
    with pytest.raises(troupe.Error, match="another callback has swapped its tensor state in"):
        alone(fit, callbacks=[EMA, tensors(action="average")], out="out")


def test_ema_leaves_out_the_updates_that_a_fused_optimizer_skips():
    model, _, loader = ingredients(16)
    optimizer, scaler = torch.optim.Adam(model.parameters(), 0.1, fused=True), torch.amp.GradScaler("cpu")
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    with troupe.Loop(model, optimizer, loader, keep={"scaler": scaler}, callbacks=[EMA], out="out") as loop:
        for index, step in enumerate(loop.steps()):
            for batch in step:
                step.backward(scaler.scale(loss_of(model, batch)))
            model[0].bias.grad[0] = torch.inf if index == 2 else 0
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if index != 2:
                averaged.update_parameters(model)
    assert_close(with_average({}, results())["average"], averaged.module.state_dict())


def test_ema_is_updated_once_in_a_step_with_two_optimizers():
    model, _, loader = ingredients(8)
    optimizers = [torch.optim.SGD(part.parameters(), 0.1) for part in (model[:2], model[2:])]
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    with troupe.Loop(model, optimizers, loader, callbacks=[EMA], out="out") as loop:
        for step in loop.steps():
            for optimizer in optimizers:
                model.zero_grad()
                train_step(step, model, optimizer)
            averaged.update_parameters(model)
    assert_close(with_average({}, results())["average"], averaged.module.state_dict())


@needs_toolkit
def test_ema_and_grad_norms_on_a_gpu(project, forked_python, monkeypatch):
    programs = Programs(project, simulate(monkeypatch, forked_python))
    run = programs.train(fit, "3", given={"callbacks": [EMA, "grad_norms"]}, kills=["worker"], device="cuda")
    assert_close(with_average(run.result, run), by_torch())
    assert len(run.metric("total_grad_norm")) == 15


def test_a_large_average_that_is_read_written_and_saved_is_emas(programs):
    given = {"callbacks": [tensors(action="average", ballast_mib=20)]}
    first = programs.train(fit, "3", given=given, kills=["worker"], trainer__max_steps=8, **EXACT)
    assert_no_step_lost(first)
    assert list(first.out.glob("checkpoints/step-8/large-state-1.0"))
    run = programs.train(fit, "2", "--resume", first.out, given=given, **EXACT)
    assert_close(run.result | {"average": None}, by_torch() | {"average": None})


class Hoarder:
    def __init__(self):
        self.steps = torch.zeros(2 << 20)

    def on_train_batch_end(self, trainer, module):
        self.steps += 1
        trainer.log("steps", self.steps[-1])

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def with_hoarder(make_loop):
    return fit(make_loop, [Hoarder()])


def test_a_python_callbacks_large_state_goes_by_a_file(programs):
    run = programs.train(with_hoarder, "3", kills=["worker"])
    assert run.metric("steps") == [(step, step) for step in range(1, 16)]
    assert (run.out / "checkpoints/step-15/large-state-1.0").stat().st_size > 8 << 20


@pytest.mark.parametrize("hook", ["on_train_start", "on_train_batch_start", "on_before_optimizer_step"])
def test_each_write_is_made_once_through_a_kill(programs, hook):
    given = {"callbacks": [tensors(action="shrink", hook=hook)]}
    run = programs.train(fit, "3", given=given, kills=["worker"], **EXACT)
    assert_same_bits(run.result, alone(fit, **given, exact=True, out="out"))
    times = 1 if hook == "on_train_start" else 15
    assert_close(run.result["weights"]["0.bias"], ingredients()[0][0].bias.data * 0.9**times)


def test_slices_and_tensor_state(programs):
    given = {"callbacks": [tensors(action="slices", hook="on_after_backward"), tensors(action="sum")]}
    run = programs.train(fit, "3", given=given, trainer__zero_stage=2)
    weights = torch.tensor([value for _, value in run.metric("weight")])
    assert_close(torch.tensor([value for _, value in run.metric("sum")]), weights.cumsum(0))
    assert 1.5 < run.metric("copies")[0][1] < 2  # an owner and a mirror, of all but the frozen bias


@pytest.mark.parametrize("action", ["differ", "alone"])
def test_workers_that_write_different_values_are_named(programs, action):
    message = programs.failure(fit, "2", given={"callbacks": [tensors(action=action)]})
    assert "ranks 0 and 1 changed the weights in different ways" in message


def test_a_type_that_tensor_state_cannot_follow_is_refused():
    with pytest.raises(troupe.Refused, match="0.weight is torch.float64, and the tensor state callback/ema"):
        alone(fit, callbacks=[EMA], dtype="float64", out="out")


def test_a_crash_logs_its_backtrace(programs):
    message = programs.failure(
        fit, "1", given={"callbacks": [faulty(fault="crashes")]}, recovery__max_restarts=0
    )
    assert re.search(
        r"callback faulty: hook on_train_batch_end crashed with SIGSEGV\n.*store_nowhere", message, re.DOTALL
    )
