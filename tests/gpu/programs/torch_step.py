"""Times PyTorch's step on an MLP with fused AdamW, in true fp32. Prints one JSON line.

It is given every advantage: the data is already on the device, and the host waits only at the end.
"""

import argparse
import json
import time
from itertools import pairwise

import torch
from torch import nn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", required=True)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--warmup", type=int, required=True)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()

    torch.set_float32_matmul_precision("highest")
    layers = [module for a, b in pairwise(args.sizes) for module in (nn.Linear(a, b), nn.ReLU())]
    model = nn.Sequential(*layers[:-1]).to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    x = torch.rand(60000, args.sizes[0], device=args.device)
    y = torch.randint(args.sizes[-1], (len(x),), device=args.device)
    batches = torch.randint(len(x), (args.steps, args.batch), device=args.device)

    began = 0.0
    for step, batch in enumerate(batches.unbind(), 1):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x[batch]), y[batch])
        loss.backward()
        optimizer.step()
        if step in (args.warmup, args.steps):
            loss.item()
        if step == args.warmup:
            began = time.perf_counter()
    print(
        json.dumps(
            {"step_s": (time.perf_counter() - began) / (args.steps - args.warmup), "torch": torch.__version__}
        )
    )


if __name__ == "__main__":
    main()
