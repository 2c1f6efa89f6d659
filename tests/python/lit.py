"""LightningModules that know nothing of troupe."""

import lightning as L
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler


class Classifier(L.LightningModule):
    """Parameter groups, a schedule that also cycles the betas, and every kind of logging."""

    def __init__(self, width=17):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(6, width), nn.LayerNorm(width), nn.GELU(), nn.Linear(width, 3))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.seen, self.seen_in_hook, self.validated = (torchmetrics.SumMetric() for _ in range(3))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        self.seen.update(len(batch[0]))
        self.seen(0)
        self.log("seen", self.seen, on_step=True, on_epoch=False)
        return {"loss": loss}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log(
            "mean_rate", self.optimizers().param_groups[0]["lr"], on_step=False, on_epoch=True, batch_size=1
        )
        self.seen_in_hook.update(1)
        self.seen_in_hook(0)
        self.log("seen_in_hook", self.seen_in_hook)

    def validation_step(self, batch, batch_idx):
        scores = self(batch[0])
        self.accuracy(scores, batch[1])
        self.log_dict({"val_loss": F.cross_entropy(scores, batch[1]), "val_acc": self.accuracy})
        self.log("highest", scores.max(), reduce_fx="max")
        self.validated.update(len(scores))
        self.validated(0)
        self.log("validated", self.validated, on_step=True, on_epoch=False)
        self.log_dict({"mean_highest": scores.max(), "mean_index": float(batch_idx)})

    def on_validation_epoch_end(self):
        self.log("computed", self.accuracy.compute())
        self.log("all_validated", self.validated.compute())
        self.log("shares", 12.0, reduce_fx="sum", sync_dist=True)

    def on_train_epoch_end(self):
        self.log("position", float(100 * self.current_epoch + self.global_step))
        self.log_dict({"all_seen": self.seen.compute(), "all_seen_in_hook": self.seen_in_hook.compute()})
        self.log("next_rate", self.optimizers().param_groups[0]["lr"])

    def configure_optimizers(self):
        matrices, vectors = (
            [p for p in self.parameters() if (p.dim() > 1) == wanted] for wanted in (True, False)
        )
        groups = [
            {"params": matrices, "weight_decay": 0.1},
            {"params": vectors, "weight_decay": 0, "eps": 1e-4},
        ]
        optimizer = torch.optim.AdamW(groups)
        scheduler = lr_scheduler.OneCycleLR(optimizer, [0.02, 0.005], self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Sometimes(Classifier):
    """One layer is used in every third step, one never, and one by the workers that have a rare sample."""

    def __init__(self):
        super().__init__()
        self.third, self.never, self.rare = nn.Linear(6, 6), nn.Linear(2, 2), nn.Linear(6, 6)

    def forward(self, x):
        if self.global_step % 3 == 1:
            x = x + self.third(x)
        is_rare = x[:, :1] > 1.5
        return self.net(x + is_rare * self.rare(x) if is_rare.any() else x)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01, weight_decay=0.05)
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
        by_step = lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.9, patience=0)
        return [optimizer], [
            {"scheduler": scheduler, "monitor": "val_loss"},
            {"scheduler": by_step, "monitor": "val_loss", "interval": "step", "strict": False},
        ]


class Tied(Classifier):
    """With a frozen layer, a convolution, and a layer that is thawed after an epoch."""

    def __init__(self):
        super().__init__()
        self.frozen, self.first, self.second = (nn.Linear(6, 6) for _ in range(3))
        self.frozen.requires_grad_(False)
        self.second.weight = self.first.weight
        self.convolution = nn.utils.parametrizations.weight_norm(nn.Conv1d(1, 1, 3, padding=1))

    def forward(self, x):
        return self.net(self.second(self.convolution(self.first(self.frozen(x))[:, None]).tanh()[:, 0]))

    def on_train_end(self):
        self.net[0].bias.data.mul_(2)

    def on_train_epoch_start(self):
        self.convolution.requires_grad_(self.current_epoch > 0)

    def configure_optimizers(self):
        groups = [
            {"params": self.net.parameters(), "momentum": 0.9, "nesterov": True},
            {"params": [p for name, p in self.named_parameters() if not name.startswith("net")], "lr": 0.2},
        ]
        optimizer = torch.optim.SGD(groups, 0.05, weight_decay=0.01)
        return [optimizer], [lr_scheduler.ExponentialLR(optimizer, 0.7)]


class Watcher(L.Callback):
    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        pl_module.log("last_bias_gradient", pl_module.net[-1].bias.grad.norm())
