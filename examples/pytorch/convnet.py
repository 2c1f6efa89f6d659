"""Trains a convolutional LightningModule on Fashion-MNIST. Only `main` knows of troupe."""

import argparse
import gzip
from pathlib import Path

import lightning
import torch
import troupe
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

DATA = Path("/usr/share/datasets/fashion-mnist")


class ConvNet(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 16, 5, stride=2), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, stride=2), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(32 * 5 * 5, 10)),
        )

    def forward(self, images: Tensor) -> Tensor:
        scores: Tensor = self.layers(images[:, None] / 255)
        return scores

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        scores = self(batch[0])
        self.log("val_loss", F.cross_entropy(scores, batch[1]))
        self.log("val_accuracy", (scores.argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


class Report(troupe.Callback):
    def on_train_epoch_end(self, trainer: troupe.Worker, module: ConvNet) -> None:
        if trainer.is_global_zero:
            print(f"epoch {trainer.current_epoch}: {trainer.callback_metrics['val_accuracy']:.1%} right")


def load(split: str) -> TensorDataset:
    def read(name: str, header: int) -> Tensor:
        contents = bytearray(gzip.decompress((DATA / f"{split}-{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(contents, dtype=torch.uint8, offset=header)

    return TensorDataset(read("images-idx3", 16).view(-1, 28, 28), read("labels-idx1", 8).long())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, help="to stop after, in place of 2 epochs")
    parser.add_argument("--cluster", help="a cluster.yaml")
    args = parser.parse_args()

    trainer = troupe.Trainer(
        workers=2,
        max_epochs=2,
        max_steps=args.steps,
        batch_size=128,
        callbacks=[Report()],
        cluster=args.cluster,
    )
    trainer.fit(ConvNet(), load("train"), load("t10k"))
    print(f"accuracy {trainer.callback_metrics['val_accuracy']:.3f}, results in {trainer.out}")


if __name__ == "__main__":
    main()
