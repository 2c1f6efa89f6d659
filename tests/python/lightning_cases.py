"""What the tests of troupe.lightning.Strategy share."""

import lightning as L
import pytest
import torch
import troupe.lightning
from looping import classifier, samples
from torch.nn import functional as F
from torch.utils.data import DataLoader

QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}

WITHOUT_WARNINGS = pytest.mark.filterwarnings(
    "ignore:::lightning", "ignore:::pytorch_lightning", "ignore:::torchmetrics"
)


class Disturbance(L.Callback):
    """Kills rank 0 at the places that the test has named, once step 5 has come."""

    def __init__(self, setting):
        self._act = lambda place, trainer: setting.kill(
            place, trainer.global_rank == 0 and trainer.global_step >= 5
        )
        self._pace = setting.pace

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self._act("before the update", trainer)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self._act("after a batch", trainer)
        self._pace(getattr(trainer.strategy, "loop", None))

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx, dataloader_idx=0):
        self._act("in validation", trainer)

    def on_save_checkpoint(self, trainer, module, checkpoint):
        self._act("before a checkpoint", trainer)

    def on_fit_end(self, trainer, module):
        self._act("after training", trainer)


def make_trainer(setting, callbacks=(), keys=None, **options):
    strategy = "auto" if setting.is_plain else troupe.lightning.Strategy(**keys or setting.keys)
    options = QUIET | {"max_epochs": 3} | options
    return L.Trainer(
        strategy=strategy, accelerator="cpu", callbacks=[*callbacks, Disturbance(setting)], **options
    )


def outcome(setting, trainer, **more):
    setting.is_main = trainer.is_global_zero
    progress = trainer.global_step, trainer.current_epoch
    return {
        "weights": trainer.lightning_module.state_dict(),
        "metrics": dict(trainer.callback_metrics),
        "progress": progress,
        **more,
    }


class Simple(L.LightningModule):
    def __init__(self, setting=None):
        super().__init__()
        self.net = classifier()
        self._kill = setting.kill if setting else lambda *_: None

    def forward(self, x):
        return self.net(x)

    def loss_of(self, batch):
        self._kill("in a pass", self.training and self.global_rank == 0 and self.global_step >= 5)
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss_of(batch)
        self.log("train_loss", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss_of(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


def loaders(setting, count=74, **options):
    return DataLoader(samples(count), 4 * setting.scale, **options), DataLoader(samples(21, 1), 4)
