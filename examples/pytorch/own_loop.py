"""A convolutional classifier for Fashion-MNIST, with a training loop of its own. See docs/loop.md.

python own_loop.py
troupe run -n 1:4 -- python own_loop.py
"""

import argparse
import gzip
from pathlib import Path

import torch
import troupe
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

DATA = Path("/usr/share/datasets/fashion-mnist")

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--images", type=int, default=60_000, help="how many to train on")
args = parser.parse_args()


def load(split: str, count: int) -> TensorDataset:
    def read(name: str, header: int, size: int) -> Tensor:
        with gzip.open(DATA / f"{split}-{name}-ubyte.gz") as file:
            return torch.frombuffer(bytearray(file.read(header + size)), dtype=torch.uint8, offset=header)

    images, labels = read("images-idx3", 16, count * 28 * 28), read("labels-idx1", 8, count)
    return TensorDataset(images.view(-1, 1, 28, 28) / 255, labels.long())


@torch.no_grad()
def count_correct(batch: list[Tensor]) -> int:
    return int((model(batch[0]).argmax(1) == batch[1]).sum())


torch.manual_seed(1)
train_data, test_data = load("train", args.images), load("t10k", 10_000)
train_loader = DataLoader(train_data, batch_size=64, shuffle=True)
test_loader = DataLoader(test_data, batch_size=1000)
model = nn.Sequential(
    *(nn.Conv2d(1, 16, 5, stride=2), nn.BatchNorm2d(16), nn.ReLU()),
    *(nn.Conv2d(16, 32, 3, stride=2), nn.BatchNorm2d(32), nn.ReLU()),
    *(nn.Flatten(), nn.Linear(32 * 5 * 5, 10)),
)
optimizer = torch.optim.Adadelta(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.7)

loop = troupe.Loop(model, optimizer, train_loader, keep={"scheduler": scheduler})
for epoch in loop.epochs(args.epochs):
    model.train()
    for step in loop.steps():
        for images, labels in step:
            loss = F.cross_entropy(model(images), labels)
            step.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    scheduler.step()

    model.eval()
    correct = sum(loop.map(count_correct, test_loader))
    loop.print(f"epoch {epoch}: {correct / len(test_data):.1%} right")

loop.save(model.state_dict(), "model.pt")
