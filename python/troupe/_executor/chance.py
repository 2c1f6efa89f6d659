"""Random numbers that depend on the seed and a position, and not on which worker draws them."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np
import torch


class Use(IntEnum):
    LOADING = 1
    FORWARD = 2
    STREAM = 3
    SETUP = 4
    EPOCH = 5


def seed(*position: int) -> None:
    """torch.manual_seed would visit every kind of device, which is slow."""
    key = hash(position) & (2**63 - 1)  # of whole numbers, so the same in every process
    torch.default_generator.manual_seed(key ^ key >> 32)  # it keeps only the low half
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.default_generators[0].manual_seed(key)
    random.seed(key)
    np.random.seed((key ^ key >> 32) & (2**32 - 1))


def state() -> tuple[Any, ...]:
    return torch.get_rng_state(), random.getstate(), np.random.get_state()


class Strand:
    """A sequence of draws that goes on from where it was, whatever has been drawn meanwhile."""

    def __init__(self, *position: int) -> None:
        seed(*position)
        self._state = state()

    @contextmanager
    def resumed(self) -> Iterator[None]:
        torch.set_rng_state(self._state[0])
        random.setstate(self._state[1])
        np.random.set_state(self._state[2])
        yield
        self._state = state()
