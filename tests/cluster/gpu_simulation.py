"""What the tests that run over tests/gpu/sim share. Its sim.h lists the settings."""

import pytest
from harness import BUILD

SIMULATION = BUILD / "tests/gpu/cuda_sim.so"
MODULE = BUILD / "lib/troupe/devices/cuda.so"
needs_toolkit = pytest.mark.skipif(not MODULE.exists(), reason="this build found no CUDA toolkit")


@pytest.fixture(autouse=True)
def simulated(monkeypatch, no_gpus):
    """Every test of a file that imports this runs over the simulation."""
    monkeypatch.setenv("TROUPE_CUDA_MODULE", str(SIMULATION))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")


def over_simulation(**settings):
    """The options of a run. `kill="1,2"` sets SIM_KILL."""
    env = {f"SIM_{name.upper()}": str(value) for name, value in settings.items()}
    return {"env": {"TROUPE_CUDA_MODULE": str(SIMULATION), "CUDA_VISIBLE_DEVICES": "0,1,2,3", **env}}


def counts_of(run, rank=0):
    """What SIM_COUNT has printed, by name."""
    words = run.log(rank).splitlines()[-1].split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))
