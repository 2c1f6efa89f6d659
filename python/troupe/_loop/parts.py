"""Makes the parts of a Loop from its arguments, and joins the job with them."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .. import _engine
from ..callback import split_callbacks
from ..errors import Refused
from .gradients import Gradients
from .group import Group
from .keep import Keep
from .launch import Launch
from .metrics import Metrics
from .models import Modules, Parameters
from .optimizers import Optimizers, check_optimizer, find_inseparable, parameters_of
from .passes import Passes
from .reader import Reader
from .replicas import Replicas
from .seeds import Seeds
from .source import Source, digest_of_tensors
from .state import State
from .tensor_states import TensorStates
from .transfers import CPU, synchronize


class Arguments:
    """A Loop's, checked as far as they can be before there is a job."""

    def __init__(
        self, model: Any, optimizer: Any, loader: Any, batches_per_step: Any, keep: Any, callbacks: Any
    ) -> None:
        self.models: list[nn.Module] = as_list(model, "model")
        self.optimizers: list[torch.optim.Optimizer] = as_list(optimizer, "optimizer")
        for each in self.models:
            if not isinstance(each, nn.Module):
                raise Refused(
                    f"model: expected an nn.Module or a list of them, found a {type(each).__name__}"
                )
        for candidate in self.optimizers:
            check_optimizer(candidate)
        if batches_per_step is not None:
            check_count("batches_per_step", batches_per_step, least=1)

        self.source = Source(loader, "loader")
        self.batches_per_step: int | None = batches_per_step
        self.keep = Keep(keep, [*self.models, *self.optimizers])
        self.callbacks, self.plugins = split_callbacks(callbacks)
        self.replays_schedules = False  # see resuming.py
        self.stage = "fit"  # for their `setup` and `teardown`
        self.worker_class: Any = None  # troupe.Trainer gives them more than a Loop does

    def is_on_gpu(self) -> bool:
        return any(each.is_cuda for model in self.models for each in model.parameters())

    def move_to(self, device: torch.device) -> None:
        if all(each.device == device for model in self.models for each in model.parameters()):
            return
        for model in self.models:
            model.to(device)
        for optimizer in self.optimizers:
            optimizer.load_state_dict(optimizer.state_dict())  # which takes any state to its parameter


def as_list(value: Any, name: str) -> list[Any]:
    if isinstance(value, (list, tuple)) and not value:
        raise Refused(f"{name}: the list is empty")
    return list(value) if isinstance(value, (list, tuple)) else [value]


def check_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise Refused(f"{name}: expected a whole number of at least {least}, found {value!r}")


def choose_stage(wanted: int, optimizers: Sequence[torch.optim.Optimizer], most_workers: int) -> int:
    if wanted > 2:
        raise Refused(f"trainer.zero_stage: a Loop has the stages 0, 1 and 2, and not {wanted}")
    if wanted == 0 or most_workers == 1 or not (inseparable := find_inseparable(optimizers)):
        return wanted

    why = f"{type(inseparable).__name__} may update a tensor from the others' gradients or state"
    if wanted == 2:
        raise Refused(f"{why}, which no worker has at trainer.zero_stage 2; use stage 0")
    print(
        f"troupe: {why}, so every worker holds all of its state, as at trainer.zero_stage 0", file=sys.stderr
    )
    return 0


class Parts:
    def __init__(self, given: Arguments, launch: Launch, default_batches: int | None = None) -> None:
        self.given, self.launch = given, launch
        device = launch.device
        if device != CPU:
            given.move_to(device)

        self.group = group = Group(device, *launch.workers())
        self.zero_stage = choose_stage(launch.setting("trainer.zero_stage"), given.optimizers, group.most)
        parameters = Parameters(given.models, parameters_of(*given.optimizers), device)
        optimizers = Optimizers(given.optimizers, parameters, group)
        seeds = Seeds(launch.setting("trainer.seed", 0))
        self.metrics = Metrics(group)
        self.state = State(
            device,
            parameters,
            Modules(given.models),
            optimizers,
            TensorStates(parameters, group),
            Gradients(parameters, group, self.zero_stage),
            given.keep,
            self.metrics,
            seeds,
            Reader(given.source, seeds, group, given.batches_per_step or default_batches or group.most),
            given.batches_per_step,
            allows_other_data=launch.setting("checkpoint.resume_on_other_data", False),
            replays_schedules=given.replays_schedules,
        )
        self.replicas = Replicas(parameters, optimizers, group)
        self.passes = Passes(self.state, group, self.metrics, self.replicas)

    def may_be_partitioned(self) -> bool:
        """Whether any group that this job can have leaves a worker without some of the optimizer's state."""
        copies: int = 1 + self.launch.setting("recovery.mirrors")
        return self.zero_stage > 0 and self.group.most > copies

    def join(self) -> None:
        state = self.state
        names = ", ".join(type(each).__name__ for each in state.optimizers.all)
        stored = state.parameters.fingerprint() | {"the optimizer": names}
        transient = {
            "the loader": state.reader.source.describe(),
            "the digest of the loader's tensors": f"{digest_of_tensors(state.reader.source.loader):08x}",
            "batches_per_step": str(state.batches_per_step),
            "trainer.zero_stage": str(self.zero_stage),
            "the callbacks": ", ".join(type(each).__name__ for each in self.given.callbacks) or "none",
        }
        synchronize(state.device)
        table, gpu = state.parameters.table(), self.launch.gpu
        _engine.join(state, table, stored, transient, self.zero_stage, gpu, self.group.stream())
        state.end_engine_call()
        self.group.begin()
