"""Opens the bundle, and answers what the executor asks of its guest."""

import copy
import ctypes
import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from .. import _bundle
from .._task import enter_train_mode
from ..callback import is_lightnings, overrides
from ..worker import Worker
from . import abi, chance
from .adapter import Adapter
from .keepers import Closing, Epochs, ModuleState, Plateaus, Rates
from .metrics import Metrics
from .passes import Passes
from .views import Views

DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class Guest:
    def __init__(self, folder: Path, is_on_gpu: bool, threads: int) -> None:
        torch.set_num_threads(threads)
        if is_on_gpu and not torch.cuda.is_available():
            raise RuntimeError("this worker has a GPU that its PyTorch cannot use; set device='cpu'")

        bundle = self.bundle = _bundle.load(folder)
        self.plan, self.module = bundle.plan, bundle.task.module
        chance.seed(self.plan.worker_seed, chance.Use.SETUP)
        self.worker = Worker(self.plan, bundle.task)
        self.worker.device = torch.device("cuda:0" if is_on_gpu else "cpu")
        self.lifetime = ExitStack()
        self.lifetime.enter_context(self.worker._attached())
        if not bundle.task.is_lightning:
            enter_train_mode(self.module)

        self.optimization = self.worker._optimization = (
            bundle.task.configure() if self.plan.stage == "fit" else None
        )
        self.base_rate = self.optimization.keys["lr"] if self.optimization else 1
        self.views = self._hand_over_parameters()
        self.passes = Passes(bundle, self.worker, self.views)
        self.adapters = self._adapt_callbacks()
        self.stream: int | None = None
        gc.freeze()  # a full collection of what has been imported would stall every worker

    def _hand_over_parameters(self) -> Views:
        learners = self.bundle.task.learners(self.optimization) or {"nothing": nn.Parameter(torch.zeros(1))}
        self.first_weights = [each.detach().contiguous() for each in learners.values()]
        held = {id(each) for each in learners.values()}
        offered = {
            id(each)
            for each in (self.optimization.parameters if self.optimization else self.module.parameters())
        }

        frozen: dict[str, nn.Parameter] = {}
        for name, parameter in self.module.named_parameters():
            if id(parameter) not in held:
                parameter.requires_grad_(False)
                frozen |= {name: parameter} if id(parameter) in offered else {}

        for parameter in learners.values():  # their memory is troupe's, so the device is spared a copy
            parameter.data = torch.empty(0)
        self.module.to(self.worker.device)
        for parameter, weight in zip(learners.values(), self.first_weights, strict=True):
            parameter.data = torch.zeros((), device=self.worker.device).expand(weight.shape)
        named = {self.plan.stored_name(name): each for name, each in learners.items()}
        return Views(named, frozen, self.worker.device)

    def _new_metrics(self) -> Metrics:
        self.worker.validating = self.worker._wants_stop = False
        self.worker._metrics = Metrics(self.worker)
        return self.worker._metrics

    def _copy_of(self, callback: Any) -> Any:
        """It shares the module and the data with the original."""
        shared = [
            *self.module.modules(),
            *self.module.parameters(),
            *self.bundle.train.sources,
            *self.bundle.train.with_set_epoch(),
            *self.bundle.val.sources,
        ]
        fresh = copy.deepcopy(callback, {id(each): each for each in shared})
        if any(map(is_lightnings, type(fresh).__mro__)):
            fresh.log, fresh.log_dict = self.worker.log, getattr(self.module, "log_dict", None)
        return fresh

    def _adapt_callbacks(self) -> list[Adapter]:
        """In Lightning's order: schedulers, callbacks, the module, and then plateau schedulers."""
        state = ModuleState(self.worker, self.plan)
        self.passes.before_training = state.before_training
        ours = functools.partial(Adapter, self, is_ours=True)

        adapters = [ours("troupe.metrics", self._new_metrics), ours("troupe.module", state.reset)]
        if not self.bundle.task.is_lightning and not self.bundle.callbacks:
            adapters[0].hooks.clear()  # nothing can log, so steps are spared two meetings
        theirs = [
            Adapter(self, type(each).__name__, functools.partial(self._copy_of, each))
            for each in self.bundle.callbacks
        ]
        own = [Adapter(self, "module", lambda: self.module)] if self.bundle.task.is_lightning else []
        has_hooks = any(each.hooks for each in theirs + own)
        steps_itself = overrides(self.module, "lr_scheduler_step")
        rates = Rates(self.optimization, has_hooks, steps_itself) if self.optimization else None

        if (epochs := Epochs(self.bundle.train, self.plan.worker_seed)).datasets:
            adapters.append(ours("troupe.epochs", lambda: epochs))
        if rates:
            adapters.append(ours("troupe.rates", rates.reset))
        adapters += theirs + own
        if overrides(data := self.bundle.task.datamodule, "state_dict"):
            keeper = SimpleNamespace(state_dict=data.state_dict, load_state_dict=data.load_state_dict)
            adapters.append(ours("datamodule", lambda: keeper))
        if rates and any(each.reduce_on_plateau for each in rates.optimization.schedules):
            adapters.append(ours("troupe.plateaus", functools.partial(Plateaus, rates)))

        closing = Closing(state, theirs)
        return [*adapters, ours("troupe.closing", lambda: closing)]

    def _enter(self) -> None:
        scene = self.worker._scene
        abi.library().troupe_guest_look(scene)
        if scene.stream != self.stream:  # on troupe's own stream, PyTorch's work needs no further ordering
            torch.cuda.synchronize()
            torch.cuda.set_stream(torch.cuda.ExternalStream(scene.stream))  # type: ignore[no-untyped-call]
            self.stream = scene.stream
        self.views.follow(scene)

    @contextmanager
    def in_hook(self, name: str, address: int) -> Iterator[abi.Handle]:
        self._enter()
        self.worker._place, self.worker._handle = name, abi.Handle(address)
        try:
            with torch.set_grad_enabled(not self.worker.validating):
                yield self.worker._handle
        finally:
            self.worker._place, self.worker._handle = "", None

    def _pass_hook(self, name: str, run: Callable[[abi.Handle], None]) -> abi.Hook:
        def call(address: int) -> None:
            self._enter()
            run(abi.Handle(address))

        return abi.make_hook(name, "PASS", call)

    def describe(self, cargo: abi.Cargo) -> None:
        groups = self.optimization.optimizer.param_groups if self.optimization else []
        group_of = {id(each): index for index, group in enumerate(groups) for each in group["params"]}
        hooks = [
            abi.make_hook("declare", "BLUEPRINT", lambda address: self.passes.declare(abi.Handle(address))),
            self._pass_hook("forward", self.passes.forward),
            self._pass_hook("backward", self.passes.backward),
        ]
        self.cargo = abi.Cargo(
            ctypes.pointer(abi.make_plugin("model", "pytorch", hooks)),
            abi.array(abi.Plugin, [adapter.plugin() for adapter in self.adapters]),
            len(self.adapters),
            abi.array(ctypes.c_size_t, [lane.count for lane in self.bundle.train.lanes]),
            len(self.bundle.train.lanes),
            self.bundle.val.samples,
            abi.array(ctypes.c_void_p, [weight.data_ptr() for weight in self.first_weights]),
            abi.array(ctypes.c_size_t, [group_of.get(id(each), 0) for each in self.views.parameters]),
            len(groups),
        )
        ctypes.pointer(cargo)[0] = self.cargo

    def tune(self, out: Any) -> None:
        assert self.optimization
        groups = self.optimization.optimizer.param_groups
        if len(groups) != self.cargo.group_count:
            raise NotImplementedError("adding a parameter group during training is not supported")

        is_adamw = isinstance(self.optimization.optimizer, torch.optim.AdamW)
        for index, group in enumerate(groups):
            out[index] = abi.Tuning(
                float(group["lr"]) / self.base_rate,
                *map(float, group.get("betas", (0, 0))),
                group.get("eps", 0),
                float(group["weight_decay"]),
                group.get("decoupled_weight_decay", is_adamw),
                float(group.get("momentum", 0)),
                group.get("nesterov", False),
            )

    def list_extras(self, out: Any, count: Any) -> None:
        """The rest of the module's state_dict: buffers, and parameters that are not trained."""
        self._enter()
        known = {id(each) for each in self.views.parameters}
        self.extras = {
            self.plan.stored_name(name): value.detach().cpu().contiguous()
            for name, value in self.module.state_dict(keep_vars=True).items()
            if torch.is_tensor(value)
            and value.dtype in DTYPES
            and id(value) not in known
            and self.plan.stored_name(name) not in self.views.names
        }
        self.listing = abi.array(
            abi.Extra,
            [
                abi.Extra(
                    name.encode(),
                    DTYPES[value.dtype].encode(),
                    abi.array(ctypes.c_size_t, value.shape),
                    value.dim(),
                    value.data_ptr(),
                    value.nbytes,
                )
                for name, value in sorted(self.extras.items(), key=lambda item: -item[1].element_size())
            ],
        )
        out[0], count[0] = self.listing, len(self.listing)
