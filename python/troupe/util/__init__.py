"""As `ray.util`."""

import importlib

from . import scheduling_strategies
from .actor_pool import ActorPool
from .placement_group import placement_group, remove_placement_group

__all__ = ["ActorPool", "placement_group", "remove_placement_group", "scheduling_strategies"]


def __getattr__(name: str) -> object:
    if name == "queue":  # which would make every worker import asyncio
        return importlib.import_module(".queue", __name__)
    raise AttributeError(f"troupe does not support ray.util.{name}")
