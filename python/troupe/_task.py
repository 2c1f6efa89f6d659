"""How a module turns a batch into a loss: as Lightning defines it, or through a loss function."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map

from ._optimizer import Optimization, read_optimization
from .callback import HOOKS, find_hooks, overrides
from .errors import Refused, suggest

UNSUPPORTED = (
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
    def is_lightning(self) -> bool:
        """It is enough that it looks like one."""
        return hasattr(self.module, "training_step") or hasattr(self.module, "validation_step")

    @property
    def module_class(self) -> type:
        """Not that of torch.compile's wrapper."""
        return type(getattr(self.module, "_orig_mod", self.module))

    def configure(self) -> Optimization | None:
        """None leaves the optimizer to the job's keys."""
        if callable(self.optimizer):
            return read_optimization(self.optimizer(self.module.parameters()))
        if self.optimizer is not None:
            return read_optimization(self.optimizer)
        if overrides(self.module, "configure_optimizers"):
            return read_optimization(self.module.configure_optimizers())
        return None

    def learners(self, optimization: Optimization | None) -> dict[str, nn.Parameter]:
        """The parameters that troupe holds. One that is tied has its first name."""
        chosen = {
            id(each) for each in (optimization.parameters if optimization else self.module.parameters())
        }
        if chosen - {id(each) for each in self.module.parameters()}:
            raise Refused("the optimizer has a parameter that is not the module's")

        learners = {}
        for name, parameter in self.module.named_parameters():
            if nn.parameter.is_lazy(parameter) or parameter.is_meta:
                raise Refused(
                    f"the parameter {name} has no values yet; run one batch through the module first"
                )
            if id(parameter) in chosen and parameter.requires_grad and parameter.numel() > 0:
                if parameter.dtype != torch.float32:
                    raise Refused(
                        f"the parameter {name} is {parameter.dtype}; call module.float(), and set precision="
                    )
                if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
                    raise Refused(
                        f"the parameter {name} has a hook, which cannot travel; register it in on_fit_start"
                    )
                learners[name] = parameter
        return learners

    def _check_step(self, name: str) -> None:
        title = type(self.module).__name__
        if not overrides(self.module, name):
            raise Refused(f"module {title} has no {name}")
        found = inspect.signature(getattr(self.module, name))
        if "dataloader_iter" in found.parameters or not (accepts(found, 2) or accepts(found, 1)):
            raise Refused(f"module {title}: {name}: expected (batch, batch_idx) or (batch), found {found}")

    def check(self, trains: bool, validates: bool) -> None:
        title = type(self.module).__name__
        if not self.is_lightning:
            return
        if self.loss is not None:
            raise Refused(f"module {title} computes its own loss, so loss= is not for it")
        if trains and not getattr(self.module, "automatic_optimization", True):
            raise Refused(f"module {title}: automatic_optimization = False is not supported")
        for name in dir(self.module_class):
            if name in UNSUPPORTED and overrides(self.module, name):
                raise Refused(f"module {title}: {name} is not supported")
            advice = suggest(name, HOOKS, 0.9) if name.startswith("on_") and name not in HOOKS else ""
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

    def mover(self, device: torch.device) -> Callable[[Any], Any]:
        """Returns what takes a batch to the device."""
        before, transfer, after = map(
            self._hook, ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
        )

        def move(batch: Any) -> Any:
            batch = before(batch, 0) if before else batch
            if transfer:
                batch = transfer(batch, device, 0)
            elif device.type != "cpu":
                batch = tree_map(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, batch)
            return after(batch, 0) if after else batch

        return move

    def stepper(self, name: str) -> Callable[[Any, int], Any]:
        """Returns what computes the outputs for a batch and its index. `name` is Lightning's for that."""
        if not self.is_lightning:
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


def uncompiled(name: str) -> str:
    """Without what torch.compile's wrappers add to a name in the state_dict."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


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


class ExtraState:
    """What submodules add to the state_dict with get_extra_state. It goes in and out as copies."""

    def __init__(self, module: nn.Module) -> None:
        self.owners = {
            uncompiled(name): each
            for name, each in module.named_modules()
            if type(each).get_extra_state is not nn.Module.get_extra_state
            and type(each).set_extra_state is not nn.Module.set_extra_state
        }

    def get(self) -> dict[str, Any]:
        return {name: copy.deepcopy(owner.get_extra_state()) for name, owner in self.owners.items()}

    def set(self, states: dict[str, Any]) -> None:
        for name, owner in self.owners.items():
            if name in states:
                owner.set_extra_state(copy.deepcopy(states[name]))


def accepts(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return False
    return True


def loss_of(outputs: Any) -> torch.Tensor | None:
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    return loss if isinstance(loss, torch.Tensor) and loss.numel() == 1 else None
