"""What troupe.lightning.Strategy refuses, by name."""

import lightning as L
import pytest
import troupe.lightning
from frameworks import Setting
from lightning_cases import WITHOUT_WARNINGS, Simple, make_trainer
from looping import samples
from torch.utils.data import DataLoader

pytestmark = WITHOUT_WARNINGS


def varied(base, **methods):
    return type("Mine", (base,), methods)()


def adds_inputs(self, batch):
    self.total = getattr(self, "total", 0.0)
    self.total += batch[0].max().item()
    return self.loss_of(batch)


def replace_optimizers(self):
    self.trainer.strategy.setup_optimizers(self.trainer)


def train_dataloader(self):
    size = self.trainer.world_size
    return DataLoader(list(samples())[self.trainer.global_rank :: size], 4)


@pytest.mark.parametrize(
    ("module", "callback", "named"),
    [
        (
            Simple(),
            varied(L.Callback, on_train_epoch_end=lambda self, trainer, pl_module, outputs: 0),
            r"callback Mine: hook on_train_epoch_end: expected \(self, trainer, pl_module\), "
            r"found \(self, trainer, pl_module, outputs\)",
        ),
        (
            Simple(),
            varied(L.Callback, on_train_batch_end=lambda self, trainer, module, batch, batch_idx, outputs: 0),
            "on_train_batch_end",
        ),
        (
            varied(Simple, on_validation_epoch_end=lambda self, outputs: 0),
            L.Callback(),
            "module Mine: hook on_validation_epoch_end",
        ),
        (varied(Simple, training_step=lambda self, dataloader_iter: 0), L.Callback(), "dataloader_iter"),
        (varied(Simple, training_step=adds_inputs), L.Callback(), "Mine.total, and troupe cannot tell"),
        (varied(Simple, on_train_epoch_start=replace_optimizers), L.Callback(), "optimizers were replaced"),
        (varied(Simple, train_dataloader=train_dataloader), L.Callback(), "as if to split its data by rank"),
    ],
)
def test_what_would_go_wrong_is_refused_by_name(module, callback, named):
    trainer = make_trainer(Setting(is_plain=False), [callback], keys={"batches_per_step": 2})
    with pytest.raises(troupe.Refused, match=named):
        trainer.fit(module, None if "train_dataloader" in vars(type(module)) else DataLoader(samples(), 4))
    assert trainer.global_step == 0


def test_a_lightning_that_lacks_what_troupe_needs_is_refused(monkeypatch):
    monkeypatch.delattr(L.pytorch.loops._TrainingEpochLoop, "_broadcast_sigterm_tensor")
    with pytest.raises(troupe.Refused, match=f"Lightning {L.__version__} has no .*_broadcast_sigterm_tensor"):
        make_trainer(Setting(is_plain=False)).fit(Simple(), DataLoader(samples(), 4))
