"""What a program can ask about its cluster, and about where it is running."""

import json
import os
from typing import Any

from . import current
from .actors import describe_methods
from .handles import ActorHandle, Interface
from .placement import NODE_LABEL

TOTAL = {"CPU": "cpus", "GPU": "gpus", "memory": "memory"}
FREE = {"CPU": "free_cpu_share", "GPU": "free_gpu_share", "memory": "free_memory"}


def list_nodes() -> list[dict[str, Any]]:
    return list(json.loads(current.require().messenger.peer.nodes()))


def add_up(nodes: list[dict[str, Any]], fields: dict[str, str]) -> dict[str, float]:
    """Ray leaves out what there is none of."""
    alive = [node for node in nodes if node["state"] != "down"]
    sums = {name: round(float(sum(node[field] for node in alive)), 4) for name, field in fields.items()}
    return {name: amount for name, amount in sums.items() if amount > 0}


def cluster_resources() -> dict[str, float]:
    return add_up(list_nodes(), TOTAL)


def available_resources() -> dict[str, float]:
    return add_up(list_nodes(), FREE)


def nodes() -> list[dict[str, Any]]:
    """A node's id is its name."""
    return [
        {
            "NodeID": node["name"],
            "NodeName": node["name"],
            "NodeManagerHostname": node["name"],
            "NodeManagerAddress": node["address"],
            "Alive": node["state"] != "down",
            "alive": node["state"] != "down",
            "Resources": add_up([node], TOTAL),
            "Labels": dict(label.split("=", 1) for label in node["labels"]) | {NODE_LABEL: node["name"]},
        }
        for node in list_nodes()
    ]


def get_gpu_ids() -> list[int | str]:
    """Those that this worker was given."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "") if current.require().host else ""
    return [int(entry) if entry.isdecimal() else entry for entry in visible.split(",") if entry]


class RuntimeContext:
    def __init__(self) -> None:
        self._runtime = current.require()
        host = self._runtime.host
        self._actor = host if host and host.orders.creation is not None else None

    @property
    def namespace(self) -> str:
        return self._runtime.program.namespace or self._runtime.program.id

    @property
    def was_current_actor_reconstructed(self) -> bool:
        return bool(self._actor and self._actor.was_restarted)

    @property
    def current_actor(self) -> ActorHandle:
        if not self._actor or not self._actor.kind:
            raise RuntimeError("current_actor is only for an actor")
        kind = self._actor.kind
        return ActorHandle(
            self._actor.job,
            Interface(kind.__name__, describe_methods(kind), 0, self._actor.keeps_order),
            None,
        )

    def get_job_id(self) -> str:
        return self._runtime.program.id

    def get_node_id(self) -> str:
        return self._runtime.node

    def get_worker_id(self) -> str:
        return f"{self._runtime.lease:x}"

    def get_actor_id(self) -> str | None:
        return str(self._actor.job) if self._actor else None

    def get_accelerator_ids(self) -> dict[str, list[str]]:
        return {"GPU": [str(each) for each in get_gpu_ids()]}

    def get_assigned_resources(self) -> dict[str, float]:
        if not self._runtime.host:
            raise RuntimeError("get_assigned_resources() is only for a task or an actor")
        demand = self._runtime.host.orders.shape.demand
        return {name: amount for name, amount in (("CPU", demand.cpus), ("GPU", demand.gpus)) if amount}


def get_runtime_context() -> RuntimeContext:
    return RuntimeContext()
