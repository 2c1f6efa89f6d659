"""Where the bundle's programs train: on their GPU, or under emulated_gpu.py on what stands for one."""

import json
import sys
from pathlib import Path

import torch

IS_EMULATED = "emulated_gpu" in sys.modules and sys.modules["emulated_gpu"].is_installed
DEVICE = torch.device("cpu", 0) if IS_EMULATED else torch.device("cuda", 0)  # the only one that is visible


def is_first_here(name):
    """True for one worker, once, if the stage has made a file of that name."""
    try:
        Path(name).unlink()
    except FileNotFoundError:
        return False
    return True


def report(name, figures):
    """For the stage, which runs the program in a folder of its own."""
    Path(f"{name}.draft").write_text(json.dumps(figures))
    Path(f"{name}.draft").rename(f"{name}.json")
