"""Turns an object with hooks into a callback plugin, which troupe checks and calls as it does any other."""

import ctypes
import functools
import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import cloudpickle
import torch

from .._task import ExtraState
from ..callback import Hook, find_hooks, overrides
from ..errors import JobFailed
from . import abi

if TYPE_CHECKING:
    from .guest import Guest

STATE_FORMAT = 1
FORMS = {"on_train_epoch_end": "OUTPUTS", "on_exception": "MESSAGE", "join_post": "JOINER"}
AFTER_BACKWARD = ("on_after_backward", "on_before_optimizer_step")
OPENING = ("setup", "on_fit_start", "on_train_start")
WITH_STATE = ("on_save_checkpoint", "on_load_checkpoint")
IN_VALIDATE = ("setup", "teardown", "on_exception", "on_membership_change", "on_validation_", *WITH_STATE)


@contextmanager
def unchanged(tensors: list[torch.Tensor], extra: ExtraState) -> Iterator[None]:
    copies, states = [tensor.detach().to("cpu", copy=True) for tensor in tensors], extra.get()
    yield
    extra.set(states)
    for tensor, copy in zip(tensors, copies, strict=True):
        tensor.data.copy_(copy)


class Adapter:
    """`make` gives the object as it is at the start of the job, and does so again after a rollback."""

    def __init__(self, guest: "Guest", name: str, make: Callable[[], Any], is_ours: bool = False) -> None:
        self.guest, self.name, self.make, self.is_ours = guest, name, make, is_ours
        self.create()

    def create(self, _: int = 0) -> None:
        self.owner = self.make()
        self.is_module = self.owner is self.guest.module
        self.hooks = find_hooks(self.owner, self.is_module)
        self.has_state = not self.is_module and overrides(self.owner, "state_dict")
        if self.is_module:  # the caller runs these, so that what they make is the caller's too
            self.hooks = {
                name: hook for name, hook in self.hooks.items() if name not in ("setup", "teardown")
            }
        if self.guest.plan.stage == "validate":
            self.hooks = {name: hook for name, hook in self.hooks.items() if name.startswith(IN_VALIDATE)}

    def plugin(self) -> abi.Plugin:
        hooks = [abi.make_hook("create", "CREATE", self.create)]
        for name in self.hooks:
            if name not in WITH_STATE:
                hooks.append(
                    abi.make_hook(name, FORMS.get(name, "TRAINER"), functools.partial(self._fire, name))
                )
        if self.has_state or any(name in self.hooks for name in WITH_STATE):
            hooks.append(abi.make_hook("on_save_checkpoint", "TRAINER", self._save))
            hooks.append(abi.make_hook("on_load_checkpoint", "STATE", self._load))
        return abi.make_plugin("callback", self.name, hooks)

    def _extra(self, hook: str, name: str, given: Any) -> Any:
        worker, passes = self.guest.worker, self.guest.passes
        match name:
            case "outputs" if hook == "on_train_epoch_end":
                return [
                    {"loss": torch.tensor(loss)} for loss in given.contents.losses[: given.contents.count]
                ]
            case "outputs":
                return passes.last_pass()[1]
            case "batch":
                return passes.first_batch() if hook.endswith("start") else passes.last_pass()[0]
            case "batch_idx" if hook == "on_train_batch_end":
                return (worker.global_step - 1) % worker.num_training_batches
            case "batch_idx":
                return worker._scene.batch
            case "dataloader_idx":
                return 0
            case "stage":
                return self.guest.plan.stage
            case "optimizer":
                return next(iter(worker.optimizers), None)
            case "exception":
                return JobFailed(given.decode(errors="replace"))
            case "is_last_joiner":
                return bool(given)
        return given

    def _call(self, name: str, hook: Hook, given: Any) -> None:
        leading = [] if self.is_module else [self.guest.worker, self.guest.module]
        answer = hook.function(*leading, *(self._extra(name, extra, given) for extra in hook.extras))
        if name == "on_train_batch_start" and isinstance(answer, int) and answer == -1:
            raise NotImplementedError("returning -1 to skip the rest of the epoch is not supported")

    def _is_replayed(self, name: str) -> bool:
        """Whether what the hook does to the weights is already in those that this worker was given."""
        worker = self.guest.worker
        if name == "on_train_epoch_start" and worker.global_step % worker.num_training_batches > 0:
            return True
        return bool(worker._scene.is_catching_up) or (name in OPENING and worker.global_step > 0)

    def _fire(self, name: str, address: int, given: Any = None) -> None:
        with self.guest.in_hook(name, address) as handle, ExitStack() as stack:
            if not self.is_ours and name in AFTER_BACKWARD:
                stack.enter_context(self.guest.views.summed_gradients(handle))
            if not self.is_ours and self._is_replayed(name):
                tensors = [*self.guest.views.parameters, *self.guest.module.buffers()]
                stack.enter_context(unchanged(tensors, ExtraState(self.guest.module)))
            self._call(name, self.hooks[name], given)
            if not self.is_ours and not name.endswith(("batch_start", "batch_end")):
                self.guest.views.reclaim()
            if self.guest.worker._wants_stop:
                self.guest.worker._wants_stop = False
                handle.call("request_stop")

    def _save(self, address: int) -> None:
        with self.guest.in_hook("on_save_checkpoint", address) as handle:
            checkpoint: dict[str, Any] = {
                "epoch": self.guest.worker.current_epoch,
                "global_step": self.guest.worker.global_step,
            }
            if hook := self.hooks.get("on_save_checkpoint"):
                self._call("on_save_checkpoint", hook, checkpoint)
            packed = cloudpickle.dumps(
                (STATE_FORMAT, self.owner.state_dict() if self.has_state else None, checkpoint)
            )
            handle.call("save_state", packed, len(packed))

    def _load(self, address: int, packed: int, size: int) -> None:
        if size == 0:  # it had no state when the checkpoint was taken
            return
        with self.guest.in_hook("on_load_checkpoint", address):
            version, state, checkpoint = pickle.loads(ctypes.string_at(packed, size))
            if version > STATE_FORMAT:
                raise ValueError(f"its state has the format {version}, from a later release of troupe")
            if self.has_state and state is not None:
                self.owner.load_state_dict(state)
            if hook := self.hooks.get("on_load_checkpoint"):
                self._call("on_load_checkpoint", hook, checkpoint)
