"""How a module turns a batch into a loss: with a LightningModule's methods, or through a loss function."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._lightning.package import TRANSFER_HOOKS, package_of
from .._loop.batches import Upload
from .._loop.transfers import CPU
from ..callback import find_hooks, hook_table, overrides
from ..errors import Refused, suggest

NEEDS_LIGHTNING = (
    "backward",
    "configure_gradient_clipping",
    "configure_sharded_model",
    "on_before_zero_grad",
    "on_validation_model_eval",
    "on_validation_model_train",
    "on_validation_model_zero_grad",
    "optimizer_step",
    "optimizer_zero_grad",
    "training_epoch_end",
    "training_step_end",
    "validation_epoch_end",
    "validation_step_end",
)


@dataclass
class Task:
    module: Any
    loss: Callable[..., torch.Tensor] | None = None
    optimizer: Any = None  # or what makes one from the parameters
    datamodule: Any = None

    @property
    def uncompiled(self) -> Any:
        """Without torch.compile's wrapper."""
        return getattr(self.module, "_orig_mod", self.module)

    @property
    def is_lightning(self) -> bool:
        return package_of(self.uncompiled) is not None

    @property
    def has_steps(self) -> bool:
        """As a LightningModule has."""
        return hasattr(self.module, "training_step") or hasattr(self.module, "validation_step")

    @property
    def data_hosts(self) -> list[Any]:
        """Those that may have hooks for data."""
        return [self.datamodule, self.uncompiled if self.has_steps else None]

    def call_data_hosts(self, name: str, *arguments: object) -> None:
        for method in (getattr(each, name) for each in self.data_hosts if overrides(each, name)):
            method(*arguments) if accepts(inspect.signature(method), len(arguments)) else method()

    def _check_step(self, name: str) -> None:
        title = type(self.module).__name__
        if not overrides(self.module, name):
            raise Refused(f"module {title} has no {name}")
        found = inspect.signature(getattr(self.module, name))
        if "dataloader_iter" in found.parameters or not (accepts(found, 2) or accepts(found, 1)):
            raise Refused(f"module {title}: {name}: expected (batch, batch_idx) or (batch), found {found}")

    def check(self, trains: bool, validates: bool) -> None:
        """Lightning and its Strategy check a LightningModule's hooks."""
        title = type(self.uncompiled).__name__
        for name, parameter in self.module.named_parameters():
            if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
                raise Refused(
                    f"the parameter {name} has a hook, which cannot travel; register it in on_fit_start"
                )
        if self.has_steps and self.loss is not None:
            raise Refused(f"module {title} computes its own loss, so loss= is not for it")
        if self.is_lightning or not self.has_steps:
            return

        if trains and not getattr(self.module, "automatic_optimization", True):
            raise Refused(f"module {title}: automatic_optimization = False needs a real LightningModule")
        known = hook_table()
        for name in dir(type(self.uncompiled)):
            if name in NEEDS_LIGHTNING and overrides(self.module, name):
                raise Refused(f"module {title}: {name} needs a real LightningModule")
            advice = suggest(name, known, 0.9) if name.startswith("on_") and name not in known else ""
            if advice and overrides(self.module, name):
                raise Refused(f"module {title}: there is no hook {name}{advice}")

        find_hooks(self.module, is_module=True)
        if trains:
            self._check_step("training_step")
        if validates:
            self._check_step("validation_step")

    def _hook(self, name: str) -> Callable[..., Any] | None:
        owner = next((each for each in (self.datamodule, self.module) if overrides(each, name)), None)
        return None if owner is None else getattr(owner, name)

    def has_transfer_hooks(self) -> bool:
        return any(map(self._hook, TRANSFER_HOOKS))

    def mover(self, device: torch.device) -> Callable[[Any], Any]:
        """Returns what applies the hooks for a batch's transfer. Without those two, the Loop has moved it."""
        before, transfer, after = map(self._hook, (*TRANSFER_HOOKS, "on_after_batch_transfer"))

        def move(batch: Any) -> Any:
            batch = before(batch, 0) if before else batch
            if transfer:
                batch = transfer(batch, device, 0)
            elif before and device != CPU:
                batch = Upload(batch, device, copies_resident=False).finish()
            return after(batch, 0) if after else batch

        return move

    def stepper(self, name: str) -> Callable[[Any, int], Any]:
        """Returns what computes the outputs for a batch and its index. `name` is Lightning's for that."""
        if not self.has_steps:
            return self._apply_loss
        step: Callable[..., Any] = getattr(self.module, name)
        return step if accepts(inspect.signature(step), 2) else lambda batch, _: step(batch)

    def _apply_loss(self, batch: Any, _: int) -> Any:
        if self.loss is not None:
            if not isinstance(batch, (list, tuple)) or len(batch) < 2:
                raise TypeError(
                    f"with loss=, a sample must be (input, target), and not a {type(batch).__name__}"
                )
            return self.loss(self.module(*batch[:-1]), batch[-1])

        if not isinstance(batch, Mapping):
            raise TypeError(
                "a plain nn.Module needs loss=, unless its samples are dicts and it returns the loss"
            )
        return self.module(**batch)


def uncompiled_name(name: str) -> str:
    """Without what torch.compile's wrappers add to a name in the state_dict."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def modules_of(module: nn.Module) -> dict[str, nn.Module]:
    """By their names without those wrappers."""
    return {uncompiled_name(name): each for name, each in module.named_modules(remove_duplicate=False)}


def enter_train_mode(module: nn.Module) -> None:
    """Parts in eval mode stay so, unless all are and nothing is frozen, as from_pretrained leaves it."""
    staying = [each for each in module.modules() if not each.training]
    if len(staying) == len(list(module.modules())):
        if not all(each.requires_grad for each in module.parameters()):
            return
        staying = []

    module.train()  # which a module may override
    for each in staying:
        each.training = False


def accepts(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return False
    return True
