"""The models and data of torch_train.py, trained by troupe.Trainer."""

import argparse
from pathlib import Path

import torch
import troupe
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from torch_models import GPT, mlp
from torch_train import load_rows, load_split

DATA = "/usr/share/datasets/fashion-mnist"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", choices=["mlp", "gpt"])
parser.add_argument("out", type=Path)
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--elastic", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
if args.model == "mlp":
    module, batch, data = mlp(), 128, TensorDataset(*load_split(DATA, "train"))
else:
    module, batch, data = GPT(), 16, TensorDataset(*load_rows(DATA))

troupe.Trainer(
    workers=(1, 2) if args.elastic else 2,
    max_steps=args.steps,
    batch_size=batch,
    optimizer={"name": "adamw", "lr": 1e-3},
    every_steps=10**6,
    out=args.out,
).fit(module, data, loss=lambda scores, targets: F.cross_entropy(scores, targets.flatten()))
