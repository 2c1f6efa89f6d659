"""Trains PyTorch models on workers that can be lost without losing a step, and runs actors and tasks."""

import importlib
from typing import TYPE_CHECKING

from . import _uncaught
from .callback import Callback
from .client import Client, Job
from .errors import Error, GroupChanged, JobFailed, Refused

if TYPE_CHECKING:
    from ._fit.worker import Worker
    from ._remote.api import (
        ObjectRef,
        ObjectRefGenerator,
        available_resources,
        cancel,
        cluster_resources,
        get,
        get_actor,
        get_gpu_ids,
        get_runtime_context,
        init,
        is_initialized,
        kill,
        method,
        nodes,
        put,
        remote,
        shutdown,
        wait,
    )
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
    "ObjectRef",
    "ObjectRefGenerator",
    "Refused",
    "Step",
    "Trainer",
    "Worker",
    "available_resources",
    "cancel",
    "cluster_resources",
    "get",
    "get_actor",
    "get_gpu_ids",
    "get_runtime_context",
    "init",
    "is_initialized",
    "kill",
    "method",
    "nodes",
    "put",
    "remote",
    "shutdown",
    "wait",
]

_uncaught.report_until_attached()

_SUBMODULES = "actor", "exceptions", "lightning", "transformers", "tune", "util"
_MODULES_WITH_TORCH = {"Loop": ".loop", "Step": ".loop", "Trainer": ".trainer", "Worker": "._fit.worker"}


def __getattr__(name: str) -> object:
    """Importing PyTorch takes seconds, which neither the command nor a starting worker can spare."""
    if name in _SUBMODULES:
        return importlib.import_module(f".{name}", __name__)
    if name not in __all__:
        raise AttributeError(f"module 'troupe' has no attribute {name!r}")
    module = importlib.import_module(_MODULES_WITH_TORCH.get(name, "._remote.api"), __name__)
    globals()[name] = getattr(module, name)
    return globals()[name]
