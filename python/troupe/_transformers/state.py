"""All of transformers' Trainer that reaches newcomers and checkpoints, beside the model's weights."""

import os
from collections import Counter
from collections.abc import Callable
from typing import Any

from transformers.trainer_callback import ExportableState

from .._framework.changed_state import ChangedState, relocated
from .._loop.state import check_version
from ..errors import Refused

VERSION = 1
PROGRESS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos", "log_history"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
SETTINGS = (
    "gradient_accumulation_steps",
    "train_batch_size",
    "max_steps",
    "num_train_epochs",
    "warmup_steps",
)
FIELDS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "current_flos")


def is_stock(callback: object) -> bool:
    return type(callback).__module__.startswith("transformers.")


class TrainerState:
    """The stock callbacks that transformers does not save are loggers, whose state is their process's."""

    def __init__(self, trainer: Any, is_own_field: Callable[[str], bool]) -> None:
        self._trainer, self._is_inherited = trainer, False
        self._changed = {"trainer": ChangedState(trainer, trainer.model, is_own_field)}
        self._changed["model"] = ChangedState(trainer.model, trainer.model)
        self._with_folders = [
            each
            for each in trainer.callback_handler.callbacks
            if is_stock(each) and hasattr(each, "logging_dir")
        ]
        seen: Counter[str] = Counter()
        for each in trainer.callback_handler.callbacks:
            if isinstance(each, ExportableState) or not is_stock(each):
                name = type(each).__name__
                self._changed[f"{name} {seen[name]}"] = ChangedState(each, trainer.model)
                seen[name] += 1

    def note_origin(self, origin: str) -> None:
        self._is_inherited = origin == "earlier job"

    def state_dict(self) -> dict[str, Any]:
        trainer, scaler = self._trainer, self._trainer.accelerator.scaler
        return {
            "version": VERSION,
            "folder": os.getcwd(),
            "settings": {name: getattr(trainer.args, name) for name in SETTINGS},
            "progress": {name: getattr(trainer.state, name) for name in PROGRESS},
            "fields": {name: vars(trainer)[name] for name in FIELDS if name in vars(trainer)},
            "control": vars(trainer.control),
            "scaler": scaler and scaler.state_dict(),
            "logging folders": [each.logging_dir for each in self._with_folders],
            "changed": {key: each.state_dict() for key, each in self._changed.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_version("the Trainer's state", state, VERSION)
        trainer, folders = self._trainer, (state["folder"], os.getcwd())
        for name, theirs in () if self._is_inherited else state["settings"].items():
            if (ours := getattr(trainer.args, name)) != theirs:
                raise Refused(
                    f"{name} is {ours} on this worker, but {theirs} in the job; to compute it from the "
                    "number of workers, use args.world_size after `import troupe.transformers`"
                )
        vars(trainer.state).update(relocated(state["progress"], *folders))
        vars(trainer).update(state["fields"])
        if state["scaler"] and trainer.accelerator.scaler:
            trainer.accelerator.scaler.load_state_dict(state["scaler"])
        for key in self._changed.keys() & state["changed"].keys():
            self._changed[key].load_state_dict(state["changed"][key])

        if not self._is_inherited:
            vars(trainer.control).update(state["control"])
            for callback, folder in zip(self._with_folders, state["logging folders"], strict=True):
                callback.logging_dir = relocated(folder, *folders)
