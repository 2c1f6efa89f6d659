"""Random numbers that depend on the program's seed and a position, and not on which worker draws them."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np
import torch

from . import cuda


class Use(IntEnum):
    """The values decide a job's draws, so they stay."""

    EPOCH = 1  # the program's code before an epoch's steps
    STEP = 2  # before a step's passes
    UPDATE = 3  # after them
    AFTER_STEPS = 4
    AFTER_TRAINING = 5
    LOADING = 6
    PASS = 7
    MAP = 8
    AFTER_MAP = 9
    READING = 10
    HOOKS = 11
    INITIALIZING = 12


def key_of(*numbers: int) -> int:
    """A hash of whole numbers, so the same in every process."""
    return hash(numbers) & (2**63 - 1)


def seed_generators(key: int) -> None:
    """torch.manual_seed would visit every kind of device, which is slow."""
    folded = (key ^ key >> 32) & (2**32 - 1)  # all that the CPU's generators take
    torch.default_generator.manual_seed(folded)
    cuda.seed(key)
    random.seed(folded)
    np.random.seed(folded)


@contextmanager
def generators_kept(device: torch.device) -> Iterator[None]:
    """What is drawn in the block leaves no trace."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield
    random.setstate(states[0])
    np.random.set_state(states[1])


class Seeds:
    def __init__(self, seed: int) -> None:
        """With 0, the program's own."""
        self.seed = seed or torch.initial_seed()

        # PyTorch's samplers draw from the global generator as an epoch begins. They get it as it was left by
        # the program and by earlier samplers, which gives one process's order if nothing else draws.
        self.sampler_state = (
            torch.Generator().manual_seed(seed).get_state() if seed else torch.get_rng_state()
        )

    def key(self, use: Use, *position: int) -> int:
        return key_of(self.seed, int(use), *position)

    def reseed(self, use: Use, *position: int) -> None:
        seed_generators(self.key(use, *position))

    @contextmanager
    def beginning_a_pass(self) -> Iterator[None]:
        torch.set_rng_state(self.sampler_state)
        yield
        self.sampler_state = torch.get_rng_state()
