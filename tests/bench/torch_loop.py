"""The models and data of torch_train.py, in a loop of their own under troupe.Loop."""

import argparse
import json

import torch
import troupe
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torch_models import GPT, mlp
from torch_train import load_rows, load_split

DATA = "/usr/share/datasets/fashion-mnist"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", choices=["mlp", "gpt"])
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--report", help="a prefix for the files in which workers say what they hold")
args = parser.parse_args()

torch.manual_seed(0)
torch.set_flush_denormal(True)
if args.model == "mlp":
    model, batch, data = mlp(), 128, TensorDataset(*load_split(DATA, "train"))
else:
    model, batch, data = GPT(), 16, TensorDataset(*load_rows(DATA))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
loader = DataLoader(data, batch // 2, shuffle=True, drop_last=True)

loop = troupe.Loop(model, optimizer, loader, max_steps=args.steps, every_steps=10**6)
for _ in loop.epochs():
    for step in loop.steps():
        for x, y in step:
            step.backward(F.cross_entropy(model(x), y.flatten()))
        optimizer.step()
        optimizer.zero_grad()

if args.report:
    held = sum(each.nbytes for state in optimizer.state.values() for each in state.values() if each.dim())
    sizes = [2 * each.nbytes for each in model.parameters()]
    with open(f"{args.report}{loop.rank}", "w") as file:
        json.dump({"held": held, "whole": sum(sizes), "largest": max(sizes)}, file)
