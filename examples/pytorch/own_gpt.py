"""A small GPT that learns a text's bytes, with accumulation and autocast. See docs/loop.md.

python own_gpt.py
troupe run -n 1:4 -- python own_gpt.py
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

import torch
import troupe
from torch import Tensor, nn
from torch.nn import functional as F

CONTEXT, WIDTH, BATCH, ACCUMULATION, WARMUP = 64, 64, 8, 4, 10

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("text", type=Path, nargs="?", default=Path("/usr/share/games/fortunes/science"))
parser.add_argument("--steps", type=int, default=300)
args = parser.parse_args()


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, "gelu", batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False)
        self.tokens.weight = self.head.weight
        nn.init.normal_(self.positions.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, tokens.device)
        x = self.tokens(tokens) + self.positions.weight
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        scores: Tensor = self.head(self.norm(x))
        return scores


def random_batches(text: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    generator = torch.Generator().manual_seed(1)
    windows = text.unfold(0, CONTEXT + 1, 1)
    while True:
        chosen = windows[torch.randint(len(windows), (BATCH,), generator=generator)].long()
        yield chosen[:, :-1], chosen[:, 1:]


def rate_at(iteration: int) -> float:
    return 3e-3 * min((iteration + 1) / WARMUP, 0.55 + 0.45 * math.cos(math.pi * iteration / args.steps))


torch.manual_seed(1)
batches = random_batches(torch.frombuffer(bytearray(args.text.read_bytes()), dtype=torch.uint8))
model = GPT()
optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1)

loop = troupe.Loop(model, optimizer, batches, batches_per_step=ACCUMULATION)
for step in loop.steps(args.steps):
    iteration = step.index
    for group in optimizer.param_groups:
        group["lr"] = rate_at(iteration)
    for x, y in step:
        with torch.autocast(x.device.type, torch.bfloat16):
            loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten())
        step.backward(loss)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if iteration % 50 == 0:
        loop.print(f"iteration {iteration}: loss {step.loss:.3f}")

loop.save(model.state_dict(), "model.pt")
