"""Makes the parts of a Loop from its arguments, and joins the job with them."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .. import _engine
from ..callback import split_callbacks
from ..errors import Refused
from ..notices import say_once
from .blocks import check_blocks, find_blocks
from .gathering import BlockGathering, Gathering
from .gradients import Gradients
from .group import Group
from .holder_sums import HolderSums
from .initializing import Initialize, Initializer
from .keep import Keep
from .launch import Launch
from .metrics import Metrics
from .models import Modules, Parameters
from .optimizers import Optimizers, check_optimizer, find_inseparable, parameters_of
from .passes import Passes
from .placement import Placement
from .reader import Reader
from .replicas import Replicas
from .seeds import Seeds
from .sharded import ShardedPlacement
from .source import Source, digest_of_tensors
from .state import State
from .sums import Sums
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
        self.blocks: Any = None
        self.initialize: Initialize | None = None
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
    if wanted == 0 or most_workers == 1 or not (inseparable := find_inseparable(optimizers)):
        return wanted

    why = f"{type(inseparable).__name__} may update a tensor from the others' gradients or state"
    if wanted >= 2:
        raise Refused(f"{why}, which no worker has at trainer.zero_stage {wanted}; use stage 0")
    print(
        f"troupe: {why}, so every worker holds all of its state, as at trainer.zero_stage 0", file=sys.stderr
    )
    return 0


class Parts:
    def __init__(self, given: Arguments, launch: Launch, default_batches: int | None = None) -> None:
        self.given, self.launch = given, launch
        device = launch.device
        self.group = group = Group(device, *launch.workers())
        self.zero_stage = choose_stage(launch.setting("trainer.zero_stage"), given.optimizers, group.most)
        if not self.may_be_partitioned():  # every worker will always hold every parameter
            self.zero_stage = min(self.zero_stage, 2)

        seeds = Seeds(launch.setting("trainer.seed", 0))
        initializer = self._make_model(seeds)
        parameters = Parameters(given.models, parameters_of(*given.optimizers), device)
        placement, gathering, sums = self._place(parameters, initializer)
        optimizers = Optimizers(given.optimizers, parameters, placement, group)
        self.metrics = Metrics(group)
        self.state = State(
            device,
            parameters,
            placement,
            gathering,
            Modules(given.models),
            optimizers,
            TensorStates(parameters, placement, group),
            Gradients(parameters, group, sums, self.zero_stage),
            given.keep,
            self.metrics,
            seeds,
            Reader(given.source, seeds, group, given.batches_per_step or default_batches or group.most),
            given.batches_per_step,
            allows_other_data=launch.setting("checkpoint.resume_on_other_data", False),
            replays_schedules=given.replays_schedules,
        )
        self.replicas = Replicas(placement, optimizers, group)
        self.passes = Passes(self.state, group, self.metrics, self.replicas)

    def _make_model(self, seeds: Seeds) -> Initializer:
        given, device = self.given, self.launch.device
        initializer = Initializer(given.models, given.initialize, seeds, device)
        if initializer.has_made_any and any(each.state for each in given.optimizers):
            raise Refused(
                "the optimizer has made its state on the meta device; use one that waits for its step"
            )
        initializer.make_held(lambda _: self.zero_stage < 3)  # stage 3 waits to learn what it holds
        if device != CPU:
            given.move_to(device)
        return initializer

    def _place(self, parameters: Parameters, initializer: Initializer) -> tuple[Placement, Gathering, Sums]:
        models, group = self.given.models, self.group
        is_block = check_blocks(self.given.blocks, models)
        if self.zero_stage < 3:
            return Placement(parameters, group), Gathering(), Sums(parameters, group)

        placement = ShardedPlacement(parameters, group, initializer)
        sums = HolderSums(parameters, group, self.launch.setting("trainer.exact", False))
        blocks = find_blocks(models, is_block, parameters)
        if not blocks:
            say_once("the model has no blocks, so a pass gathers all of it at once; name some with blocks=")
        return placement, BlockGathering(blocks, placement, sums, group), sums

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
        self.group.begin(is_newcomer=bool(state.received and state.received.origin == "survivor"))
