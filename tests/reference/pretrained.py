"""distilgpt2 under troupe and under transformers, before and after the example fine-tunes it."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import GPT2LMHeadModel

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/distilgpt2"
TEXT, CONTEXT, TOLERANCE = "/usr/share/common-licenses/GPL-3", 256, 1e-4


@torch.no_grad()
def their_loss(model, tokens):
    model = GPT2LMHeadModel.from_pretrained(model, dtype=torch.float32).eval()
    samples = torch.from_numpy(tokens.astype("i8")).unfold(0, CONTEXT + 1, CONTEXT)
    losses = [
        torch.nn.functional.cross_entropy(model(row[None, :-1]).logits[0], row[1:], reduction="none")
        for row in samples
    ]
    return torch.cat(losses).double().mean().item()


def compare(troupe, folder, weights, model):
    printed = subprocess.check_output([troupe, "evaluate", folder / "job.yaml", "--weights", weights])
    ours, theirs = json.loads(printed)["val_loss"], their_loss(model, np.load(folder / "val.npy"))
    print(f"{weights.name}: troupe {ours:.7f}, transformers {theirs:.7f}, apart by {abs(ours - theirs):.1e}")
    assert abs(ours - theirs) < TOLERANCE
    return ours


def main(troupe):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shutil.copy(EXAMPLE / "job.yaml", folder)
        subprocess.run([sys.executable, EXAMPLE / "prepare.py", TEXT, "--into", folder], check=True)
        before = compare(troupe, folder, folder / "pretrained", "distilbert/distilgpt2")
        subprocess.run([troupe, "run", folder / "job.yaml", "--out", folder / "tuned"], check=True)
        assert compare(troupe, folder, folder / "tuned", folder / "tuned") < before


if __name__ == "__main__":
    main(sys.argv[1])
