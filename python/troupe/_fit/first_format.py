"""Resumes a Trainer's checkpoint of format 1, whose weights and moments are flat pieces of fp32.

The caller reads it, and it travels to the workers with the module. They start a job that has restored
nothing, and then go to its step.
"""

import json
import pickle
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch

from .. import _engine
from .._command import PathLike, ask
from .._framework.loop import FrameworkLoop
from .._loop.callbacks import rates
from .._loop.callbacks.kinds import PythonCallback
from .._loop.callbacks.progress import Progress
from ..callback import overrides
from ..errors import Refused
from .task import modules_of, uncompiled_name

if TYPE_CHECKING:
    from .loaders import Loaders
    from .plan import Plan
    from .worker import Worker

CALLBACK_STATE_FORMAT = 1
ARRAYS = ("weights", "first_moment", "second_moment")
KINDS = {torch.optim.SGD: "sgd", torch.optim.Adam: "adam", torch.optim.AdamW: "adamw"}


@dataclass
class FirstFormat:
    state: dict[str, Any]  # as `troupe _checkpoint` gives it
    arrays: dict[str, torch.Tensor]  # by names such as "first_moment/0.weight"
    saved_weights: dict[str, bytes]


def find_first_format(path: PathLike) -> FirstFormat | None:
    """None if the newest checkpoint there is of the present format."""
    found = json.loads(ask("_checkpoint", Path(path).absolute()))
    if found["has_blocks"]:
        return None
    if found["state"]["fingerprint"].get("model.plugin") != "pytorch":
        raise Refused(f"{found['folder']} was written by a job file's model, and resumes only there")
    sys.stderr.write(found["passed_over"])

    folder, pieces = Path(found["folder"]), defaultdict[str, dict[int, torch.Tensor]](dict)
    for shard in folder.glob("shard-*.safetensors"):
        for key, piece in safetensors.torch.load_file(shard).items():
            array, _, part = key.partition("/")
            name, _, first = part.rpartition("@")
            pieces[f"{array}/{uncompiled_name(name)}"][int(first)] = piece
    arrays = {name: torch.cat([each[first] for first in sorted(each)]) for name, each in pieces.items()}
    saved = {
        str(each.relative_to(folder / "saved-weights")): each.read_bytes()
        for each in folder.glob("saved-weights/**/*")
        if each.is_file()
    }
    return FirstFormat(found["state"], arrays, saved)


def shaped(flat: torch.Tensor | None, like: torch.Tensor) -> torch.Tensor | None:
    return None if flat is None else torch.empty_like(like).copy_(flat.view(like.shape))


class Migration:
    """On a worker. Hooks that begin training run again, so what they change is put back after them."""

    def __init__(
        self, plan: "Plan", loaders: "Loaders", optimizer: Any, schedulers: list[Any], scaler: Any
    ) -> None:
        assert plan.earlier
        self._plan, self._loaders, self._module = plan, loaders, plan.task.uncompiled
        self._optimizer, self._schedulers, self._scaler = optimizer, schedulers, scaler
        self._state, self._arrays = plan.earlier.state, plan.earlier.arrays
        self._fingerprint = self._state["fingerprint"]
        self._first_rate = rates.base_rate([optimizer])

        counts: Counter[str] = Counter()
        self._callback_states: dict[tuple[str, int], Any] = {}
        for name, digits in self._state["callbacks"]:
            self._callback_states[name, counts[name]] = bytes.fromhex(digits)
            counts[name] += 1

        self._check()
        _, shuffle_seed = self._saved("troupe.module").get("seeds", (0, 0))
        seed = int(self._fingerprint["trainer.seed"])
        loaders.seeds.load_state_dict({"seed": seed, "shuffle_seed": shuffle_seed})
        self._is_due = False

    def _unpickled(self, name: str, index: int = 0) -> tuple[Any, Any]:
        """A Python callback's state, and what its on_save_checkpoint added."""
        if not (packed := self._callback_states.get((name, index))):
            return None, None
        version, state, checkpoint = pickle.loads(packed)
        if version > CALLBACK_STATE_FORMAT:
            raise Refused(
                f"callback {name}: its state has the format {version}, from a later release of troupe"
            )
        return state, checkpoint

    def _saved(self, name: str) -> dict[str, Any]:
        return self._unpickled(name)[0] or {}

    def _check(self) -> None:
        kind, stored = KINDS.get(type(self._optimizer), type(self._optimizer).__name__), self._fingerprint
        for key, ours in ("optimizer.name", kind), ("trainer.batch_size", str(self._loaders.batch_size)):
            if stored[key].split()[0] != ours:
                raise Refused(f"{key} is {ours} here, but {stored[key]} in the checkpoint")

        parameters = self._parameters()
        for key, weights in self._arrays.items():
            name = key.partition("/")[2]
            if name not in parameters or parameters[name].numel() != len(weights):
                raise Refused(
                    f"the checkpoint is of another model: it has {name}, with {len(weights)} elements"
                )
        optimized = {
            id(each)
            for group in self._optimizer.param_groups
            for each in group["params"]
            if each.requires_grad
        }
        for name in (name for name, each in parameters.items() if id(each) in optimized and each.numel()):
            if f"weights/{name}" not in self._arrays:
                raise Refused(f"the checkpoint is of another model: it lacks {name}")

        sources, samples = self._plan.train.sources, int(stored["data.train"].split()[0])
        if (
            all(hasattr(each, "__len__") for each in sources)
            and not 0 <= sum(map(len, sources)) - samples < self._loaders.batch_size
        ):
            if not self._plan.given.get("checkpoint", {}).get("resume_on_other_data"):
                raise Refused(
                    f"the checkpoint's job had {samples} samples; set checkpoint.resume_on_other_data"
                )

    def _parameters(self) -> dict[str, Any]:
        return {uncompiled_name(name): each for name, each in self._module.named_parameters()}

    # Putting it in place

    def _restore_tensors(self) -> None:
        parameters, is_sgd = self._parameters(), isinstance(self._optimizer, torch.optim.SGD)
        for index, steps in enumerate(self._state["tensor_steps"]):
            name = uncompiled_name(self._fingerprint[f"the model's tensor {index}"].rpartition(" [")[0])
            parameter = parameters[name]
            weights, first, second = (
                shaped(self._arrays.get(f"{each}/{name}"), parameter) for each in ARRAYS
            )
            parameter.data.copy_(weights)
            if steps and first is not None:
                moments = {
                    "exp_avg": first,
                    "exp_avg_sq": second,
                    "step": torch.tensor(float(steps), device=parameter.device),
                }
                self._optimizer.state[parameter] = {"momentum_buffer": first} if is_sgd else moments

    def _restore_module(self) -> None:
        saved, modules = self._saved("troupe.module"), modules_of(self._module)
        for key, value in saved.get("buffers", {}).items():
            owner, _, name = uncompiled_name(key).rpartition(".")
            setattr(modules[owner], name, value.to(getattr(modules[owner], name).device, copy=True))
        for name, state in saved.get("extra", {}).items():
            modules[name].set_extra_state(state)
        for parameter, learns in zip(self._module.parameters(), saved.get("learning", ()), strict=False):
            parameter.requires_grad_(learns)

    def _restore_rates(self) -> None:
        """A new first rate counts, as it does in the present format."""
        saved, groups = self._saved("troupe.rates"), self._optimizer.param_groups
        if not saved.get("schedulers"):
            for scheduler in self._schedulers:  # the job's `schedule`
                scheduler.last_epoch = self._state["step"] - 1
                scheduler.step()
        elif (len(groups), len(self._schedulers)) != (len(saved["groups"]), len(saved["schedulers"])):
            raise Refused("the checkpoint has another number of parameter groups or of schedulers")

        hooks = (each for each in dir(self._module) if each.startswith("on_"))
        has_hooks = bool(self._plan.callbacks) or any(overrides(self._module, each) for each in hooks)
        takes_groups = saved.get("schedulers") or (saved and has_hooks)
        for group, theirs in zip(groups, saved["groups"] if takes_groups else (), strict=False):
            cycled = ("betas", "momentum") if "max_momentum" in theirs else ()
            group.update({key: theirs[key] for key in theirs.keys() & {*rates.GROUP_RATES, *cycled}})
        for scheduler, state in zip(self._schedulers, saved.get("schedulers", ()), strict=False):
            scheduler.load_state_dict(state)
        if rate := self._state.get("learning_rate", self._first_rate if "initial_lr" in groups[0] else None):
            rates.set_base_rate(rate, [self._optimizer], self._schedulers, [])

    def _restore(self) -> None:
        with torch.no_grad():
            self._restore_tensors()
            self._restore_module()
        self._restore_rates()
        counts: Counter[str] = Counter()
        for owner in [*self._plan.callbacks, self._plan.task.datamodule]:
            name = "datamodule" if owner is self._plan.task.datamodule else type(owner).__name__
            if (state := self._unpickled(name, counts[name])[0]) is not None:
                owner.load_state_dict(state)
            counts[name] += 1
        if (scale := self._state.get("loss_scale")) and self._scaler and self._scaler.is_enabled():
            changes = {"scale": scale[0], "_growth_tracker": scale[1]}
            self._scaler.load_state_dict(self._scaler.state_dict() | changes)

    def epoch_totals(self) -> dict[tuple[str, str], tuple[str, bool, float, float]]:
        """What the module has logged in the epoch under way, as EpochValues keeps it."""
        totals = self._saved("troupe.metrics").get("of_epoch", ())
        return {
            ("train", name): (reduction, on_step, total, weight)
            for (name, reduction, is_training, on_step, *_), (total, weight) in totals
            if is_training
        }

    def go_on(self, loop: FrameworkLoop, may_be_at_end: bool) -> tuple[int, int]:
        """In a job that has restored nothing. Returns the epoch and its step.

        With `may_be_at_end`, that is past the last one if the epoch's validation and hooks are still to come.
        """
        assert self._plan.earlier
        self._restore()
        _engine.set_step(step := self._state["step"])
        loop.group.step, per_epoch = step, self._loaders.steps_per_epoch
        epoch, in_epoch = divmod(step, per_epoch)
        self._is_at_end = self._state["is_epoch_open"] and step > 0 and in_epoch == 0
        if self._is_at_end and may_be_at_end:
            epoch, in_epoch = epoch - 1, per_epoch
        start = loop.iteration.start = epoch, in_epoch
        self._last_hook, self._is_due = "on_train_epoch_start" if start[1] else "on_train_start", True

        names = {"module", *(type(each).__name__ for each in self._plan.callbacks)}
        states = {
            key: self._unpickled(*key) if key[0] in names else each
            for key, each in self._callback_states.items()
            if each
        }
        progress = Progress(step, epoch, self._state["epoch_losses"])
        loop.iteration.hooks.load((progress, states), is_last_time=True)
        for name, contents in self._plan.earlier.saved_weights.items() if loop.is_main else ():
            _engine.send_weights(name, contents, 0, True)
        return start

    @property
    def owes_epoch_schedules(self) -> bool:
        """The first release stepped them after an epoch's validation."""
        return self._is_at_end and "first_groups" not in self._saved("troupe.rates")

    def as_callback(self, worker: "Worker", after: Callable[[], None]) -> PythonCallback:
        """`after` is called once all is in place."""

        def on_start(hook: str) -> None:
            if self._is_due:
                self._restore()
                self._is_due = hook != self._last_hook
                if not self._is_due:
                    after()

        hooks = SimpleNamespace(
            on_train_start=lambda trainer, module: on_start("on_train_start"),
            on_train_epoch_start=lambda trainer, module: on_start("on_train_epoch_start"),
        )
        return PythonCallback(hooks, worker)
