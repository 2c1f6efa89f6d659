"""Trains PyTorch models on workers that can be lost without losing a step, and submits jobs to clusters."""

import importlib
from typing import TYPE_CHECKING

from . import _uncaught
from .callback import Callback
from .client import Client, Job
from .errors import Error, GroupChanged, JobFailed, Refused

if TYPE_CHECKING:
    from ._fit.worker import Worker
    from .loop import Loop, Step
    from .trainer import Trainer

__all__ = [
    "Callback",
    "Client",
    "Error",
    "GroupChanged",
    "Job",
    "JobFailed",
    "Loop",
    "Refused",
    "Step",
    "Trainer",
    "Worker",
]

_uncaught.report_until_attached()

_MODULES_WITH_TORCH = {"Loop": ".loop", "Step": ".loop", "Trainer": ".trainer", "Worker": "._fit.worker"}


def __getattr__(name: str) -> object:
    """Importing PyTorch takes seconds, which neither the command nor a starting worker can spare."""
    if name in ("lightning", "transformers"):
        return importlib.import_module(f".{name}", __name__)
    if name not in _MODULES_WITH_TORCH:
        raise AttributeError(f"module 'troupe' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES_WITH_TORCH[name], __name__), name)
