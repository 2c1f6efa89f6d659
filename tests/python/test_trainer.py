"""Plain modules, data, callbacks and failures."""

import copy
import os
import re
import signal
import sys

import pytest
import torch
import troupe
from harness import wait_until
from plain import Duck, Stream, assert_same_update, column, metric, mlp, samples
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, WeightedRandomSampler

pytestmark = pytest.mark.usefixtures("forked_workers")


def descend(module, batches, rate):
    optimizer = torch.optim.SGD(module.parameters(), rate)
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(module(x), y).backward()
        optimizer.step()


def test_a_plain_module_with_streams_of_uneven_lengths_twice_in_one_process():
    ours, short, long = mlp(), samples(5), samples(14, seed=1)
    theirs, before = copy.deepcopy(ours), copy.deepcopy(ours.state_dict())
    trainer = troupe.Trainer(workers=2, max_epochs=2, batch_size=8, lr=0.3, backend="gloo", out="out")
    trainer.fit(ours, [Stream(short), Stream(long)], Stream(long), loss=F.cross_entropy)

    batches = [
        [torch.cat(both) for both in zip(short[i : i + 4], long[i : i + 4], strict=True)]
        for i in (0, 4, 8, 12)
    ]
    descend(theirs, batches * 2, 0.3)
    assert_same_update(ours, theirs, before)
    assert column(trainer, "samples") == [8, 5, 4, 2] * 2

    expected = F.cross_entropy(theirs(long.tensors[0]), long.tensors[1]).item()
    assert trainer.callback_metrics == pytest.approx({"val_loss": expected})
    assert trainer.validate(ours, long, loss=F.cross_entropy) == [pytest.approx({"val_loss": expected})]
    assert str(trainer.out) == "out/validate-1"


class Everything(troupe.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.batch = batch

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        assert batch is self.batch and outputs["loss"] > 0 and batch_idx == (trainer.global_step - 1) % 2

    def on_train_epoch_end(self, trainer, module, outputs):
        trainer.log("outputs", sum(each["loss"] for each in outputs))
        trainer.log("ranks", sum(trainer.all_gather(trainer.rank + 1)))
        trainer.log("val_f1", 0.5 + trainer.current_epoch / 10)
        trainer.set_learning_rate(0.001)


class Stopper:
    def on_train_epoch_end(self, trainer, module):
        trainer.should_stop = trainer.current_epoch == 1 and trainer.rank == 1


def test_callbacks_of_python_and_stock_ones_work_together_in_fp16():
    module = Duck(nn.BatchNorm1d(17))
    callbacks = [Everything(), Stopper(), {"plugin": "best_model", "monitor": "val_f1"}]
    trainer = troupe.Trainer(workers=2, max_epochs=9, batch_size=16, precision="fp16", callbacks=callbacks)
    trainer.fit(module, samples(32), samples(9))

    losses = column(trainer, "loss")
    assert metric(trainer, "outputs") == pytest.approx([sum(losses[:2]), sum(losses[2:])])
    assert metric(trainer, "ranks") == [3, 3]
    assert column(trainer, "lr") == pytest.approx([0.01, 0.01, 0.001, 0.0008])
    assert column(trainer, "loss_scale")[0] == 2**16
    assert module.net[1].num_batches_tracked == 4
    highest_f1 = load_file(trainer.out / "best.safetensors")
    torch.testing.assert_close(highest_f1, module.state_dict(), rtol=0, atol=0)


class Faulty(Duck):
    def training_step(self, batch, batch_idx):
        if self.trainer.rank == 1 and batch_idx == 1:
            raise KeyError("no such label")
        return super().training_step(batch, batch_idx)


def test_an_exception_reaches_the_caller_with_its_rank_and_traceback():
    with pytest.raises(
        troupe.JobFailed, match=r'(?s)test_trainer.py", line \d+, in training_step.*no such label'
    ) as caught:
        troupe.Trainer(workers=2, max_epochs=1, batch_size=4).fit(Faulty(), samples(16))
    assert caught.value.rank == 1


SCRIPT = """
import torch, troupe
class Here(torch.nn.Linear): pass
data = [(torch.ones(2), torch.ones(1))] * 8
trainer = troupe.Trainer(max_epochs=10**8, batch_size=4, out="out")
try:
    trainer.fit(Here(2, 1), data, loss=lambda a, b: (a - b).abs().mean())
except KeyboardInterrupt:
    print("stopped")
"""


@pytest.mark.parametrize("caught", [signal.SIGINT, signal.SIGKILL])
def test_the_job_stops_with_its_caller(project, caught):
    run = project.command(
        "-c", SCRIPT, program=[sys.executable], out=project.folder / "out", env={"TMPDIR": os.getcwd()}
    )
    run.await_training()
    os.killpg(run.process.pid, caught)
    if caught == signal.SIGINT:
        assert run.finish().stdout == "stopped\n"
    wait_until(lambda: not run.processes(), "all its processes are gone")
    assert run.last("end")["state"] == "cancelled" and run.checkpoints()


def callback(**methods):
    return type("Mine", (), methods)()


@pytest.mark.parametrize(
    ("hook", "found"),
    [
        (lambda self, trainer: 0, "(self, trainer)"),
        (lambda self, trainer, outputs: 0, "(self, trainer, outputs)"),
        (lambda self, trainer, module, unused: 0, "(self, trainer, module, unused)"),
        (lambda self, trainer, module, outputs, more=0: 0, "(self, trainer, module, outputs, more=0)"),
        (lambda self, trainer, module, *, outputs: 0, "(self, trainer, module, *, outputs)"),
        (lambda self, *anything: 0, "(self, *anything)"),
    ],
)
def test_a_wrong_signature_is_refused_with_expected_and_found(hook, found):
    expected = "(self, trainer, module) or (self, trainer, module, outputs)"
    with pytest.raises(
        troupe.Refused,
        match=f"Mine: hook on_train_epoch_end: expected .*{re.escape(f'{expected}, found {found}')}",
    ):
        troupe.Trainer(callbacks=[callback(on_train_epoch_end=hook)])


@pytest.mark.parametrize(
    ("keywords", "data", "named"),
    [
        ({"max_epoch": 1}, samples(8), "did you mean 'max_epochs'"),
        ({"devices": 2}, samples(8), "use workers"),
        ({"zero_stage": 4}, samples(8), "trainer.zero_stage: .*0 to 3"),
        ({"trainer": {"batch_size": 2}}, samples(8), "trainer.batch_size is given twice"),
        ({"checkpoint": {"kep": 1}}, samples(8), "checkpoint.kep: unknown key"),
        ({"callbacks": [callback(on_epoch_end=print)]}, samples(8), "no hook on_epoch_end; did you mean"),
        ({"callbacks": [Stopper]}, samples(8), "found the class Stopper"),
        ({"lr": 0.1}, samples(8), "optimizer is given twice"),
        ({"device": "cuda"}, samples(8), "GPUs"),
        ({"resume": "nowhere"}, samples(8), "nowhere"),
        ({"shuffle": True}, Stream(samples(8)), "data.shuffle is True"),
        ({}, samples(0), "no samples"),
        ({}, iter(samples(8)), "can be read only once"),
        ({}, DataLoader(samples(8), 2), "batch_size is 4, but the DataLoader makes it 2"),
        ({}, samples(8).tensors, "use TensorDataset"),
        ({}, DataLoader(samples(8), None), "batch_size=None"),
        ({}, [(sys.stdin.read, iter(x for x in ()))], "pickle"),
    ],
)
def test_a_bad_job_is_refused_before_any_worker_starts(keywords, data, named):
    with pytest.raises(troupe.Refused, match=named):
        troupe.Trainer(max_epochs=1, batch_size=4, out="out", **keywords).fit(Duck(), data)
    assert not os.path.exists("out")


def test_a_misspelt_plugin_is_refused_before_training():
    with pytest.raises(troupe.Refused, match="did you mean 'early_stopping'"):
        troupe.Trainer(max_epochs=1, batch_size=4, callbacks=["early_stop"]).fit(Duck(), samples(8))


def test_any_optimizer_with_a_sampler_and_the_loaders_own_workers():
    def make_loader():
        sampler = WeightedRandomSampler(torch.arange(20.0), 30, generator=torch.Generator().manual_seed(3))
        return DataLoader(samples(20), 8, sampler=sampler, num_workers=1)

    ours = mlp()
    theirs, before = copy.deepcopy(ours), copy.deepcopy(ours.state_dict())
    troupe.Trainer(workers=2, max_epochs=2).fit(
        ours, make_loader(), loss=F.cross_entropy, optimizer=torch.optim.RMSprop
    )

    optimizer, loader = torch.optim.RMSprop(theirs.parameters()), make_loader()
    for x, y in [*loader, *loader]:
        optimizer.zero_grad()
        F.cross_entropy(theirs(x), y).backward()
        optimizer.step()
    assert_same_update(ours, theirs, before)


def test_the_jobs_keys_make_the_optimizer_and_its_schedule():
    ours, data = mlp(), samples(24)
    theirs, before = copy.deepcopy(ours), copy.deepcopy(ours.state_dict())
    keys = {
        "optimizer": {"name": "adamw", "lr": 0.1, "no_decay": ["*.bias"]},
        "schedule": {"name": "linear", "warmup_steps": 2},
    }
    trainer = troupe.Trainer(workers=2, max_epochs=2, batch_size=8, shuffle=False, clip_grad_norm=0.1, **keys)
    trainer.fit(ours, data, loss=F.cross_entropy)

    rates = [0, 0.05, 0.1, 0.075, 0.05, 0.025]
    groups = [
        {"params": [theirs[0].weight, theirs[2].weight]},
        {"params": [theirs[0].bias, theirs[2].bias], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups)
    for rate, (x, y) in zip(rates, [*DataLoader(data, 8)] * 2, strict=True):
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.zero_grad()
        F.cross_entropy(theirs(x), y).backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.1)
        optimizer.step()
    assert column(trainer, "lr") == pytest.approx(rates)
    assert_same_update(ours, theirs, before, tolerance=1e-4)
