"""Unchanged LightningModules, beside Lightning's own Trainer."""

import copy
import os

import lightning as L
import lit
import pytest
import torch
import troupe
from lightning_cases import QUIET
from plain import Duck, assert_same_update, metric, samples
from torch.utils.data import DataLoader

pytestmark = [pytest.mark.filterwarnings("ignore:::lightning"), pytest.mark.usefixtures("forked_workers")]


@pytest.mark.matrix
@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize("kind", [lit.Classifier, lit.Tied, lit.Sometimes])
def test_it_ends_as_under_lightning(kind, workers):
    torch.manual_seed(0)
    ours = kind()
    theirs, before = copy.deepcopy(ours), copy.deepcopy(ours.state_dict())
    train, val = (
        DataLoader(samples(50), 16, drop_last=kind is lit.Classifier),
        DataLoader(samples(21, seed=1), 4),
    )

    reference = L.Trainer(
        max_epochs=4, gradient_clip_val=0.8, callbacks=[lit.Watcher()], num_sanity_val_steps=0, **QUIET
    )
    reference.fit(theirs, train, val)
    trainer = troupe.Trainer(
        workers=workers,
        max_epochs=4,
        clip_grad_norm=0.8,
        micro_batch_size=8 if workers == 1 else 5,
        zero_stage=workers - 1,
        callbacks=[lit.Watcher()],
    )
    trainer.fit(ours, train, val)

    assert_same_update(ours, theirs, before)
    expected = {name: float(value) for name, value in reference.callback_metrics.items()}
    assert {name: trainer.callback_metrics[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert ours._trainer is None and "log" not in vars(ours)


class Flowers(L.LightningDataModule):
    def setup(self, stage):
        self.held_out = samples(21, seed=1)

    def val_dataloader(self):
        return DataLoader(self.held_out, 8)


def test_validate_takes_a_datamodule_and_changes_nothing():
    module = lit.Classifier()
    before = copy.deepcopy(module.state_dict())
    found = troupe.Trainer().validate(module, Flowers())
    del found[0]["validated"]  # Lightning leaves out what validation logs only by step
    assert found[0] == pytest.approx(
        L.Trainer(**QUIET).validate(module, Flowers(), verbose=False)[0], rel=1e-5
    )
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_lightnings_own_callbacks_and_troupes_go_together():
    class Logger(troupe.Callback):
        def on_train_epoch_end(self, trainer, module):
            module.log("ranks", sum(trainer.all_gather(trainer.rank + 1)))

    stopping = L.pytorch.callbacks.EarlyStopping("val_loss", min_delta=9, patience=2)
    trainer = troupe.Trainer(
        workers=2, max_epochs=9, batch_size=16, callbacks=[stopping, Logger(), "csv_logger"]
    )
    trainer.fit(lit.Classifier(), samples(32), samples(9))
    assert (trainer.global_step, stopping.wait_count, metric(trainer, "ranks")) == (6, 2, [3] * 3)
    assert "val_acc" in (trainer.out / "metrics.csv").read_text()


class Stopping(troupe.Callback):
    def on_train_batch_end(self, trainer, module):
        trainer.should_stop = trainer.global_step == 3


class LightningsStopping(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == 3


class Noting(troupe.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.log("noted", trainer.callback_metrics["val_acc"])


@pytest.mark.parametrize("stopping", [None, Stopping, LightningsStopping])
def test_an_epoch_that_is_cut_short_is_validated_once(stopping):
    callbacks, module = [Noting(), stopping()] if stopping else [Noting()], lit.Classifier()
    trainer = troupe.Trainer(workers=2, max_steps=9 if stopping else 3, batch_size=16, callbacks=callbacks)
    trainer.fit(module, samples(32), samples(9))

    assert [each["step"] for each in trainer.events() if each["event"] == "validation"] == [2, 3]
    assert metric(trainer, "noted") == pytest.approx(metric(trainer, "val_acc"))
    (expected,) = L.Trainer(**QUIET).validate(module, DataLoader(samples(9), 9), verbose=False)
    assert trainer.callback_metrics["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-4)


def varied(**methods):
    return type("Varied", (Duck,), methods)()


def hooked():
    module = Duck()
    module.net[0].bias.register_hook(torch.neg)
    return module


@pytest.mark.parametrize(
    ("module", "callbacks", "named"),
    [
        (
            varied(automatic_optimization=False),
            [],
            "automatic_optimization = False needs a real LightningModule",
        ),
        (varied(optimizer_step=lambda self, *_: None), [], "optimizer_step needs a real LightningModule"),
        (varied(on_train_epoch_ends=lambda self: None), [], "did you mean 'on_train_epoch_end'"),
        (
            varied(training_step=lambda self, batch, index, optimizer_idx: 0),
            [],
            "expected .batch, batch_idx.",
        ),
        (
            torch.compile(varied(backward=lambda self, loss: None), backend="eager"),
            [],
            "backward needs a real",
        ),
        (hooked(), [], "net.0.bias has a hook"),
        (Duck(), [L.pytorch.callbacks.EarlyStopping("val_loss")], "EarlyStopping needs.*early_stopping"),
    ],
)
def test_what_a_module_that_only_looks_like_one_cannot_do_is_refused_by_name(module, callbacks, named):
    with pytest.raises(troupe.Refused, match=named):
        troupe.Trainer(max_epochs=1, batch_size=4, callbacks=callbacks, out="out").fit(module, samples(8))
    assert not os.path.exists("out")
