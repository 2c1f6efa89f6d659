"""Times PyTorch's step on GPT-2 under bf16 autocast, with fused attention and AdamW. Prints one JSON line."""

import argparse
import json
import time

import torch
import torch_models


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("layers", "heads", "width", "context", "vocab", "batch", "steps", "warmup"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()

    model = torch_models.GPT(args.layers, args.heads, args.width, args.context, args.vocab).to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    batches = torch.randint(256, (args.steps, args.batch, args.context + 1), device=args.device)

    def loss_of(batch):
        with torch.autocast(args.device, torch.bfloat16):
            return torch.nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, 1:].flatten())

    compute = torch.compile(loss_of) if args.compile else loss_of
    marks = []
    for step, batch in enumerate(batches.unbind(), 1):
        optimizer.zero_grad()
        loss = compute(batch)
        loss.backward()
        optimizer.step()
        if step in (args.warmup, args.steps):
            loss.item()
            marks.append(time.perf_counter())
    print(
        json.dumps({"step_s": (marks[1] - marks[0]) / (args.steps - args.warmup), "torch": torch.__version__})
    )


if __name__ == "__main__":
    main()
