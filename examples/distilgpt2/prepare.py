"""Downloads distilgpt2, and tokenises a text for job.yaml. It needs transformers."""

import argparse
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

MODEL = "distilbert/distilgpt2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--into", type=Path, default=Path(__file__).parent, help="the job file's folder")
    args = parser.parse_args()

    tokens = np.array(AutoTokenizer.from_pretrained(MODEL).encode(args.text.read_text(), verbose=False), "u2")
    cut = len(tokens) * 4 // 5
    np.save(args.into / "train.npy", tokens[:cut])
    np.save(args.into / "val.npy", tokens[cut:])
    (args.into / "pretrained").mkdir(exist_ok=True)
    for name in "model.safetensors", "config.json":
        shutil.copyfile(hf_hub_download(MODEL, name), args.into / "pretrained" / name)


if __name__ == "__main__":
    main()
