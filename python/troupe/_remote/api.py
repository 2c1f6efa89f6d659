"""The names that `troupe` has in common with Ray Core."""

import functools
import inspect
from typing import Any

from ..errors import Refused
from .actors import ActorClass, get_actor, method
from .cluster import available_resources, cluster_resources, get_gpu_ids, get_runtime_context, nodes
from .functions import make_remote
from .generators import ObjectRefGenerator
from .handles import kill
from .objects import cancel, get, put, wait
from .references import ObjectRef
from .session import init, is_initialized, shutdown

__all__ = [
    "ObjectRef",
    "ObjectRefGenerator",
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


def remote(target: Any = None, /, **options: Any) -> Any:
    """Makes a function's calls tasks, or a class's instances actors. As a decorator, it may be given
    options."""
    if target is None:
        return functools.partial(remote, **options)
    if inspect.isclass(target):
        return ActorClass(target, options)
    if not callable(target):
        raise Refused(f"remote() takes a function or a class, and was given a {type(target).__name__}")
    return make_remote(target, options)
