"""Unchanged LightningModules, beside Lightning's own Trainer."""

import copy
import os

import lightning as L
import lit
import pytest
import torch
import troupe
from plain import assert_same_update, samples
from torch.utils.data import DataLoader

QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.mark.matrix
@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize("kind", [lit.Classifier, lit.Tied, lit.Sometimes])
def test_it_ends_as_under_lightning(kind, workers):
    torch.manual_seed(0)
    ours = kind()
    theirs, before = copy.deepcopy(ours), copy.deepcopy(ours.state_dict())
    train, val = (
        DataLoader(samples(50), 16, drop_last=kind is lit.Classifier),
        DataLoader(samples(21, seed=1), 4, drop_last=True)
        if workers == 1
        else DataLoader(samples(21, seed=1), 16),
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
    if workers > 1:  # each has only a share of a batch
        del expected["mean_highest"], expected["mean_index"]
    del trainer.callback_metrics["validated"]  # Lightning leaves out what validation logs only by step
    assert trainer.callback_metrics == pytest.approx(expected, rel=1e-3)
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


def varied(**methods):
    return type("Varied", (lit.Classifier,), methods)()


def hooked():
    module = lit.Classifier()
    module.net[0].bias.register_hook(torch.neg)
    return module


def optimizing(make):
    return varied(configure_optimizers=lambda self: make(list(self.parameters())))


@pytest.mark.parametrize(
    ("module", "named"),
    [
        (optimizing(torch.optim.RMSprop), "RMSprop is not supported"),
        (optimizing(lambda ps: torch.optim.Adam(ps, amsgrad=True)), "amsgrad=True"),
        (optimizing(lambda ps: torch.optim.SGD(ps, momentum=0.9, dampening=0.1)), "dampening=0.1"),
        (optimizing(lambda ps: [torch.optim.SGD(ps[:1]), torch.optim.SGD(ps[1:])]), "2 optimizers"),
        (optimizing(lambda ps: None), "NoneType is not supported"),
        (varied(automatic_optimization=False), "automatic_optimization"),
        (varied(optimizer_step=lambda self, *_: None), "optimizer_step is not supported"),
        (varied(training_epoch_end=lambda self, outputs: None), "training_epoch_end is not supported"),
        (varied(on_train_epoch_ends=lambda self: None), "did you mean 'on_train_epoch_end'"),
        (varied(training_step=lambda self, batch, index, optimizer_idx: 0), "expected .batch, batch_idx."),
        (
            torch.compile(varied(backward=lambda self, loss: None), backend="eager"),
            "backward is not supported",
        ),
        (hooked(), "net.0.bias has a hook"),
        (lit.Classifier().double(), "net.0.weight is torch.float64"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(module, named):
    with pytest.raises(troupe.Refused, match=named):
        troupe.Trainer(max_epochs=1, batch_size=4, out="out").fit(module, samples(8))
    assert not os.path.exists("out")


def test_lightnings_own_callbacks_are_refused_with_their_counterparts():
    with pytest.raises(troupe.Refused, match="EarlyStopping needs.*early_stopping"):
        troupe.Trainer(callbacks=[L.pytorch.callbacks.EarlyStopping("val_loss")])
