"""Runs tests' programs on emulated_gpu.py, over the CUDA simulation."""

import json

import emulated_gpu
from gpu_simulation import SIMULATION


def simulate(monkeypatch, python):
    """Returns a command like `python`. Jobs must say `device: cuda`."""
    monkeypatch.setenv("TROUPE_CUDA_MODULE", str(SIMULATION))
    monkeypatch.setenv("SIM_EAGER", "1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    return [*python, emulated_gpu.__file__]


def waits_in(folder):
    """What troupe makes each worker wait for in a step, from wait_meter.py."""
    return [json.loads(path.read_text())["troupe"] for path in folder.glob("waits-*.json")]
