"""A Loop's callbacks: Python objects and plugins, alone and through kills."""

import csv
import os
from collections import Counter
from pathlib import Path

import pytest
import safetensors.torch
import torch
import troupe
from harness import example, probe
from looping import (
    assert_close,
    assert_no_step_lost,
    assert_same_bits,
    classifier,
    die_once,
    ingredients,
    kill_at,
    loss_of,
    results,
    samples,
    train_step,
)
from torch.utils.data import DataLoader, Subset
from troupe import _engine
from troupe._loop.group import Group
from troupe._loop.shutdown import Shutdown
from troupe.callback import hook_table

EXACT = {"trainer__exact": True}
START = ["on_fit_start", "on_train_start"]
STEP = [
    "on_train_batch_start",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_after_optimizer_step",
    "on_train_batch_end",
]
VALIDATION = [
    *("on_validation_start", "on_validation_epoch_start", "on_validation_batch_start"),
    *("on_validation_batch_end", "on_validation_epoch_end", "on_validation_end"),
]
END = ["on_train_end", "on_fit_end"]


@pytest.fixture(autouse=True)
def no_loop_is_left():
    yield
    if Shutdown.current:
        Shutdown.current.run(RuntimeError("the test has ended"))


def callback(**hooks):
    return type("Made", (), {name: staticmethod(each) for name, each in hooks.items()})()


def recorder(seen, but=("on_save_checkpoint", "on_log")):
    hooks = {name for name, rule in hook_table().items() if not rule.is_joinables} - set(but)
    return callback(**{name: lambda trainer, module, *, name=name: seen.append(name) for name in hooks})


def fit(callbacks, epochs=2, count=8, val_losses=None, **keys):
    """In this process, with a step for every four samples."""
    model, optimizer, loader = ingredients(count)
    loop = troupe.Loop(model, optimizer, loader, callbacks=callbacks, **{"out": "out"} | keys)
    for epoch in loop.epochs(epochs):
        for step in loop.steps():
            train_step(step, model, optimizer)
        (loss,) = loop.map(lambda batch: loss_of(model, batch), DataLoader(samples(8, 1), batch_size=8))
        loop.log("val_loss", val_losses[epoch] if val_losses else loss)
    loop.close()
    return model


# One worker


def test_python_has_each_hook_of_the_c_table_with_its_arguments():
    rows = []
    fit([callback(on_log=lambda trainer, module, metrics: rows.append(metrics))], val_losses=[3, 4])
    assert [row["val_loss"] for row in rows if "val_loss" in row] == [3, 4]
    assert list(hook_table()) == [name for name, *_ in _engine.hooks()]
    with pytest.raises(
        troupe.Refused, match=r"hook on_log: expected .* or \(self, trainer, module, metrics\)"
    ):
        fit([callback(on_log=lambda trainer, module, names, values: None)])


def test_hooks_fire_in_the_headers_order():
    seen = []
    fit([recorder(seen)])
    epoch = ["on_train_epoch_start", *STEP * 2, *VALIDATION, "on_train_epoch_end"]
    assert seen == ["setup", "on_membership_change", *START, *epoch * 2, *END, "teardown"]


def test_hooks_get_lightnings_arguments():
    seen = []

    class Watcher(troupe.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            seen.append((trainer.global_step, batch_idx, trainer.samples, batch[0]))

        def on_before_optimizer_step(self, trainer, module, optimizer):
            assert [optimizer] == trainer.optimizers
            assert_same_bits(trainer.read_gradient("0.bias"), module[0].bias.grad)

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            seen.append((trainer.global_step, batch_idx, trainer.samples, batch[0]))

        def on_validation_end(self, trainer, module):
            assert trainer.callback_metrics["val_loss"] == 7

        def on_train_epoch_end(self, trainer, module, outputs):
            assert (trainer.max_epochs, trainer.estimated_stepping_batches) == (1, 2)
            seen.append([each["loss"].item() for each in outputs])

    fit([Watcher()], epochs=1, count=6, val_losses=[7])
    first, second = samples(6).tensors[0].split(4)
    batches = [(0, 0, 4, first), (1, 0, 4, first), (1, 1, 2, second), (2, 1, 2, second)]
    assert_close(seen, [*batches, results().column("loss")])


def test_a_loop_that_is_left_still_ends_its_step_and_its_epoch():
    seen = []
    model, optimizer, loader = ingredients()
    loop = troupe.Loop(model, optimizer, loader, callbacks=[recorder(seen)])
    for _ in range(2):
        for _ in loop.epochs():
            for step in loop.steps():
                train_step(step, model, optimizer)
                break
            break
    loop.close()
    section = [*START, "on_train_epoch_start", *STEP, "on_train_epoch_end", *END]
    assert seen == ["setup", "on_membership_change", *section * 2, "teardown"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (callback(on_train_end=lambda trainer: None), r"hook on_train_end: expected .* found \(trainer\)"),
        (callback(on_train_ends=lambda trainer, module: None), "did you mean 'on_train_end'"),
        ("csv_loger", "callbacks.0.plugin: .*csv_logger"),
        ({"plugin": "early_stopping", "patients": 1}, "callbacks.0.patients"),
    ],
)
def test_a_wrong_callback_is_refused_by_the_constructor(given, message):
    with pytest.raises(troupe.Refused, match=message):
        troupe.Loop(*ingredients(), callbacks=[given])


def test_epoch_hooks_are_refused_where_there_are_no_epochs():
    loop = troupe.Loop(*ingredients(), callbacks=["early_stopping"])
    with pytest.raises(troupe.Refused, match="early_stopping: hook on_train_epoch_end .* loop.epochs"):
        next(loop.steps())


def test_the_stock_callbacks_act_on_what_the_program_logs():
    weights = []
    watcher = callback(on_train_epoch_end=lambda trainer, module: weights.append(module[0].bias.clone()))
    stock = [
        {"plugin": "early_stopping", "patience": 2},
        "best_model",
        "epoch_stats",
        "csv_logger",
        "tensorboard",
    ]
    fit([watcher, *stock], epochs=9, val_losses=[3, 1, 2, 2, 0], log_every=2)

    assert results().column("step") == list(range(1, 9))
    best = safetensors.torch.load_file("out/best.safetensors")
    classifier().load_state_dict(best)
    assert_same_bits(best["0.bias"], weights[1])
    rows = list(csv.DictReader(Path("out/metrics.csv").read_text().splitlines()))
    assert [(each["epoch"], each["step"], each["val_loss"]) for each in rows if each["val_loss"]] == [
        ("0", "2", "3"), ("1", "4", "1"), ("2", "6", "2"), ("3", "8", "2")
    ]  # fmt: skip
    assert [each["step"] for each in rows if each["epoch_time_s"]] == ["2", "4", "6", "8"]
    assert_close([float(each["loss"]) for each in rows if each["loss"]], results().column("loss")[1::2])
    assert b"val_loss" in next(Path("out/tensorboard").iterdir()).read_bytes()


def test_a_resumed_job_has_its_callbacks_state_and_files():
    stock = [{"plugin": "early_stopping", "patience": 2}, "best_model", "csv_logger"]
    fit(stock, val_losses=[1, 2])
    seen = []
    fit([recorder(seen), *stock], epochs=9, val_losses=[1, 2, 3, 0], out="later", resume="out")
    assert seen[:5] == ["setup", "on_membership_change", *START, "on_train_epoch_start"]
    assert results("later").column("step") == [5, 6]
    assert Path("later/best.safetensors").read_bytes() == Path("out/best.safetensors").read_bytes()
    assert Path("later/metrics.csv").read_text().startswith(Path("out/metrics.csv").read_text())


@pytest.mark.parametrize("hook", [each for each in STEP if each != "on_after_optimizer_step"])
def test_a_stop_finishes_the_step_under_way_and_begins_no_other(hook):
    fit([probe(hook=hook, action="stop", step=3)], count=20)
    assert results().column("step") == [1, 2, 3] and results().checkpoints() == [3]


def test_a_checkpoint_is_of_the_step_that_asked():
    fit([probe(hook="on_after_backward", action="checkpoint", step=2)], epochs=1, count=20)
    assert results().checkpoints() == [2, 5]


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_before_optimizer_step"])
def test_a_new_rate_counts_from_the_next_update_and_keeps_the_schedule(hook):
    model, _, loader = ingredients(12)
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 2}]
    optimizer, rates = torch.optim.SGD(groups, 1), []
    optimizer.register_step_post_hook(lambda *_: rates.extend(each["lr"] for each in optimizer.param_groups))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    setter = callback(
        **{hook: lambda trainer, module: trainer.global_step == 1 and trainer.set_learning_rate(0.25)}
    )
    loop = troupe.Loop(model, optimizer, loader, keep={"scheduler": scheduler}, callbacks=[setter])
    for step in loop.steps():
        train_step(step, model, optimizer)
        scheduler.step()
    loop.close()
    assert rates == [1, 2, 0.125, 0.25, 0.0625, 0.125]


@pytest.mark.parametrize(
    ("hook", "action", "message"),
    [
        ("on_train_batch_end", "fail", "as asked, at step 1"),
        ("on_train_batch_end", "tensors", "this hook may not call read_gradient"),
        ("on_train_start", "escape", "escaped"),
        ("on_validation_batch_end", "barrier", "some workers only"),
        ("on_save_checkpoint", "stop", "some workers only"),
    ],
)
def test_a_plugins_failure_names_it_and_its_hook(hook, action, message):
    with pytest.raises(troupe.Error, match=f"callback probe: hook {hook}: .*{message}"):
        fit([probe(hook=hook, action=action)])


def test_torch_distributed_is_for_hooks_that_all_workers_fire():
    def barrier(trainer, module):
        torch.distributed.barrier()

    with pytest.raises(
        troupe.Error, match="hook on_save_checkpoint: .*some workers only.*distributed.barrier"
    ):
        fit([callback(setup=barrier, teardown=barrier, on_save_checkpoint=barrier)])


@pytest.mark.parametrize(("hooks", "extra"), [(["on_train_epoch_end"], 0), (STEP, 1)])
def test_a_step_costs_one_more_vote_at_most(monkeypatch, hooks, extra):
    votes, vote = [], Group.end_attempt
    monkeypatch.setattr(
        Group, "end_attempt", lambda *given, **more: votes.append(given[1]) or vote(*given, **more)
    )
    model, optimizer, loader = ingredients(20)
    idle = [callback(**dict.fromkeys(hooks, lambda trainer, module: None)) for _ in range(2)]
    loop = troupe.Loop(
        model, optimizer, loader, callbacks=[*idle, {"plugin": "best_model", "monitor": "loss"}]
    )
    for _ in loop.epochs(1):
        votes.clear()
        for step in loop.steps():
            train_step(step, model, optimizer)
        assert len(votes) == 5 * (1 + extra)
    loop.close()


@pytest.mark.parametrize("num_workers", [0, 1])
def test_the_batch_that_a_start_hook_sees_is_loaded_once(num_workers):
    class Noting(Subset):
        def __getitems__(self, indices):
            with open("loaded", "a") as file:
                print(*indices, file=file)
            return super().__getitems__(indices)

    seen, trained = [], []
    watcher = callback(on_train_batch_start=lambda trainer, module, batch, batch_idx: seen.append(batch))
    model, optimizer, _ = ingredients()
    loader = DataLoader(Noting(samples(), range(20)), batch_size=4, num_workers=num_workers)
    with troupe.Loop(model, optimizer, loader, batches_per_step=2, callbacks=[watcher]) as loop:
        for step in loop.steps():
            trained += step
    assert_same_bits(seen, trained[::2])
    assert Path("loaded").read_text().split() == list(map(str, range(20)))


def test_a_gradient_is_read_without_its_scale():
    def read(trainer, module):
        gradients.append(trainer.read_gradient("0.bias"))

    (model, optimizer, loader), gradients = ingredients(4), []
    scaler = torch.amp.GradScaler("cpu")
    watcher = callback(on_after_backward=read, on_before_optimizer_step=read)
    with troupe.Loop(model, optimizer, loader, keep=[scaler], callbacks=[watcher]) as loop:
        for step in loop.steps():
            for batch in step:
                step.backward(scaler.scale(loss_of(model, batch)))
            scaler.step(optimizer)
    assert_close(gradients, [model[0].bias.grad] * 2)


def test_a_callbacks_state_may_be_large():
    def keeper(tensor):
        return callback(state_dict=lambda: tensor, load_state_dict=tensor.copy_)

    saved, loaded = torch.ones(17 << 20), torch.zeros(17 << 20)
    fit([keeper(saved)], epochs=1)
    fit([keeper(loaded)], epochs=1, out="later", resume="out")
    assert torch.equal(saved, loaded)


# Several


class Meddler(troupe.Callback):
    """Changes the weights, the gradient and its own state, so that a hook which fires twice shows."""

    def __init__(self, victim):
        self.victim, self.counts, self.average, self.notes = victim, Counter(), None, []

    def visit(self, hook, trainer, module):
        self.counts[hook] += 1
        if trainer.rank == self.victim and trainer.global_step >= 7:
            die_once(hook)
        assert len(set(trainer.all_gather(self.counts[hook]))) == 1
        module[0].bias.data.mul_(0.9).add_(trainer.broadcast(torch.randn(9)) / 100)

    def on_train_start(self, trainer, module):
        self.average = torch.zeros(9)
        self.visit("on_train_start", trainer, module)

    def on_train_epoch_start(self, trainer, module):
        self.visit("on_train_epoch_start", trainer, module)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.visit("on_train_batch_start", trainer, module)
        if trainer.rank == trainer.world_size - 1:
            trainer.set_learning_rate(0.02 / (1 + trainer.global_step))

    def on_after_backward(self, trainer, module):
        self.visit("on_after_backward", trainer, module)
        self.average += trainer.read_gradient("0.bias") + torch.randn(9)

    def on_train_batch_end(self, trainer, module):
        self.visit("on_train_batch_end", trainer, module)

    def on_validation_end(self, trainer, module):
        self.visit("on_validation_end", trainer, module)

    def on_train_epoch_end(self, trainer, module, outputs):
        self.visit("on_train_epoch_end", trainer, module)
        self.notes.append([each["loss"] for each in outputs])
        trainer.log("epochs", len(self.notes))

    def on_train_end(self, trainer, module):
        module[0].bias.data += self.average

    def on_membership_change(self, trainer, module):
        if trainer.all_reduce([1]) == [trainer.world_size] and trainer.is_global_zero:
            with open("sizes", "a") as file:
                print(trainer.world_size, file=file)

    def state_dict(self):
        return {"counts": dict(self.counts), "average": self.average}

    def load_state_dict(self, state):
        self.counts, self.average = Counter(state["counts"]), state["average"]

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["notes"] = self.notes

    def on_load_checkpoint(self, trainer, module, checkpoint):
        self.notes = checkpoint["notes"]


def meddled(make_loop, victim=None):
    """It has five steps to an epoch."""
    model, optimizer, loader = ingredients(54)
    meddler = Meddler(victim)
    stock = ["csv_logger", "best_model"]
    loop = make_loop(model, optimizer, loader, batches_per_step=3, callbacks=[meddler, *stock], log_every=1)
    for _ in loop.epochs(4):
        for step in loop.steps():
            for batch in step:
                if loop.rank == victim and loop.global_step == 7:
                    die_once("in a pass")
                step.backward(loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
        losses = loop.map(
            lambda batch: loss_of(model, batch).item(), DataLoader(samples(20, 1), batch_size=5)
        )
        loop.log("val_loss", sum(losses))
    return model.state_dict(), meddler.state_dict(), meddler.notes


@pytest.fixture(scope="module")
def calm():
    """The job with no failure, which the first test that needs it runs."""
    return {}


def assert_as_if_calm(run, calm, programs):
    if not calm:
        reference = programs.train(meddled, 1, **EXACT)
        calm.update(result=reference.result, table=(reference.out / "metrics.csv").read_text())
        calm.update(best=safetensors.torch.load_file(reference.out / "best.safetensors"))
    assert_same_bits(run.result, calm["result"])
    assert (run.out / "metrics.csv").read_text() == calm["table"]
    assert_same_bits(safetensors.torch.load_file(run.out / "best.safetensors"), calm["best"])


POINTS = ["in a pass", "on_train_epoch_end", "on_train_batch_start"]
if os.environ.get("TROUPE_TEST_ALL"):
    POINTS += ["on_train_epoch_start", "on_after_backward", "on_train_batch_end", "on_validation_end"]


@pytest.mark.matrix(pairs=False)
@pytest.mark.parametrize("stage", [1, 0, 2])
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("point", POINTS)
def test_a_kill_repeats_no_hook_and_a_newcomer_gets_the_state(programs, calm, point, victim, stage):
    run = programs.train(meddled, given={"victim": victim}, kills=[point], trainer__zero_stage=stage, **EXACT)
    assert_no_step_lost(run)
    sizes = Path("sizes").read_text().split()
    assert sizes[0] == sizes[-1] == "3" and len(sizes) > 1
    assert_as_if_calm(run, calm, programs)


def test_a_rollback_repeats_no_start_hook(programs, calm):
    run = programs.train(meddled, 1, given={"victim": 0}, kills=["on_train_epoch_end"], **EXACT)
    assert len(run.events("rollback")) == 1
    assert_as_if_calm(run, calm, programs)


def stopped(make_loop):
    """Each pass is a section, and the worker dies in one that follows the stop."""

    def end_step(trainer, module):
        trainer.should_stop |= trainer.global_step == 8 and trainer.rank == 1

    def end_fit(trainer, module):
        counts["fits"] += trainer.all_reduce([1], "max")[0]

    (model, optimizer, loader), counts = ingredients(), {"fits": 0}
    stopper = callback(
        on_train_batch_end=end_step, on_fit_end=end_fit, state_dict=counts.copy, load_state_dict=counts.update
    )
    loop = make_loop(model, optimizer, loader, callbacks=[stopper])
    while not loop.should_stop:
        for step in loop.steps():
            train_step(step, model, optimizer)
    for _ in loop.epochs():
        raise AssertionError("it has stopped")
    kill_at(loop, 8, rank=0)
    return loop.global_step, counts


def test_a_worker_that_runs_the_programs_end_stops_where_the_others_did(programs):
    assert programs.train(stopped, kills=["worker"]).result == (8, {"fits": 3})


def simple(make_loop, fails=False):
    def note(*words):
        with open(f"notes {loop.rank}", "a") as file:
            print(*words, file=file)

    def joinable(hook):
        return lambda trainer, module: trainer.log(hook, trainer.all_reduce([trainer.samples])[0])

    watcher = callback(
        on_exception=lambda trainer, module, exception: note(type(exception).__name__),
        teardown=lambda trainer, module: note("teardown"),
        join_step=joinable("join_step"),
        join_main=joinable("join_main"),
        join_post=lambda trainer, module, is_last_joiner: trainer.log("last", is_last_joiner),
    )
    model, optimizer, loader = ingredients(12)
    loop = make_loop(model, optimizer, loader, callbacks=[watcher])
    for _ in loop.epochs(1):
        for step in loop.steps():
            if fails and loop.rank == 1:
                raise KeyError("as asked")
            train_step(step, model, optimizer)
    return model.state_dict()


def test_a_jobs_plugins_read_tensors_and_work_together(programs):
    plugins = [
        probe(hook="on_after_backward", action="tensors"),
        probe(hook="on_train_end", action="together"),
        example("good_enough", loss=0),
    ]
    run = programs.train(simple, 2, callbacks=plugins, trainer__zero_stage=2, recovery__mirrors=0)

    def values(name):
        return [value for _, value in run.metric(name)]

    model = classifier()
    loss_of(model, samples(12)[:8]).backward()
    assert_close(values("squares")[0], sum(each.grad.square().sum().item() for each in model.parameters()))
    assert_close(values("4.bias")[0], model[4].bias[0].item())
    assert [values(name)[0] for name in ("sum", "mean", "min", "max", "broadcast")] == [3, 1.5, 1, 2, 1]
    assert_close(values("epoch_loss"), [sum(run.column("loss")) / 2])
    assert [values(name) for name in ("join_step", "join_main", "last")] == [[8, 4], [4], [0.5]]


def test_a_failure_reaches_every_workers_callbacks(programs):
    assert "KeyError" in programs.failure(simple, 2, given={"fails": True})
    assert [Path(f"notes {rank}").read_text().split() for rank in range(2)] == [
        ["JobFailed", "teardown"],
        ["KeyError", "teardown"],
    ]
