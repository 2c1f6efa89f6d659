"""What a Trainer's workers run, and what comes back to its caller."""

from dataclasses import dataclass
from typing import Any

import torch

from .._loop.shutdown import Shutdown
from .._loop.weights import send_weights
from ..callback import overrides
from .loaders import Loaders
from .plan import Plan
from .task import uncompiled_name
from .training import Training


@dataclass
class Result:
    other_state: dict[str, Any]  # of the module's state_dict, what model.safetensors cannot hold
    callback_states: dict[int, Any]
    metrics: dict[str, float]  # that made no event


def split_state(module: torch.nn.Module) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """Its tensors, a tied one under its first name, and the rest."""
    tensors, others, seen = {}, {}, set()
    for key, value in module.state_dict(keep_vars=True).items():
        name = uncompiled_name(key)
        if name.endswith("_extra_state") or not torch.is_tensor(value) or value.layout != torch.strided:
            others[name] = value
        elif id(value) not in seen:
            tensors[name] = value
        seen.add(id(value))
    return tensors, others


def run_on_worker(plan: Plan, shutdown: Shutdown) -> Result | None:
    torch.manual_seed(plan.torch_seed)
    loaders, metrics = Loaders(plan, shutdown.launch), {}
    if plan.task.is_lightning:
        from .with_lightning import WithLightning

        lightning = WithLightning(plan, loaders, shutdown)
        loop = lightning.run()
        metrics = {name: float(each) for name, each in lightning.trainer.callback_metrics.items()}
    else:
        training = Training(plan, loaders, shutdown)
        training.fit() if plan.stage == "fit" else training.validate()
        loop = training.loop
    if not loop.is_main:
        return None

    tensors, others = split_state(plan.task.module)
    send_weights(None, tensors, loop.state.placement.read)
    states = {
        index: each.state_dict()
        for index, each in enumerate(plan.callbacks)
        if overrides(each, "state_dict") or hasattr(each, "state_key")
    }
    return Result(others, states, metrics)
