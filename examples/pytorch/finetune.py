"""Fine-tunes a language model of transformers on a text file. It needs no Lightning."""

import argparse
from pathlib import Path

import torch
import troupe
from transformers import AutoModelForCausalLM, AutoTokenizer

CONTEXT = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--out", type=Path, default=Path("runs/finetuned"))
    args = parser.parse_args()

    tokenizer, model = (
        AutoTokenizer.from_pretrained(args.model),
        AutoModelForCausalLM.from_pretrained(args.model),
    )
    tokens = torch.tensor(tokenizer(args.text.read_text(), verbose=False).input_ids)
    samples = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, CONTEXT, CONTEXT)]
    train, val = samples[:-8], samples[-8:]

    trainer = troupe.Trainer(
        workers=2,
        batch_size=4,
        max_steps=args.steps,
        zero_stage=2,
        clip_grad_norm=1,
        optimizer={"name": "adamw", "lr": 5e-5, "no_decay": ["*.bias", "*.ln_*"]},
        schedule={"name": "linear"},
        out=args.out,
    )
    trainer.fit(model, train, val)
    model.save_pretrained(args.out / "pretrained")
    print(
        f"validation loss {trainer.callback_metrics['val_loss']:.3f}; the model is in {args.out}/pretrained"
    )


if __name__ == "__main__":
    main()
