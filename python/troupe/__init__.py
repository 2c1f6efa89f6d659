"""Trains PyTorch models with troupe's executors, and submits jobs to its clusters."""

from typing import TYPE_CHECKING

from .callback import Callback
from .client import Client, Job
from .errors import Error, JobFailed, Refused

if TYPE_CHECKING:
    from .trainer import Trainer
    from .worker import Worker

__all__ = ["Callback", "Client", "Error", "Job", "JobFailed", "Refused", "Trainer", "Worker"]


def __getattr__(name: str) -> object:
    """Importing PyTorch takes seconds, which neither the command nor a starting worker can spare."""
    if name not in ("Trainer", "Worker"):
        raise AttributeError(f"module 'troupe' has no attribute {name!r}")
    from . import trainer, worker

    return trainer.Trainer if name == "Trainer" else worker.Worker
