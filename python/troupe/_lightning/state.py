"""All of a Lightning Trainer that reaches newcomers and checkpoints, beside the module's weights."""

import os
from typing import Any

from .._framework.changed_state import ChangedState, relocated
from .._loop.state import check_version
from .internals import Internals
from .logs import Logs

VERSION = 1


def is_of_the_job(field: str) -> bool:
    """Of a stock callback. Clocks are a process's own, and so is having built what `state_dict` describes."""
    return "_time" not in field and "initialized" not in field


class TrainerState:
    """It is loaded when a worker joins, and again when that has come to the job's batch."""

    def __init__(self, internals: Internals, logs: Logs) -> None:
        self._internals, self._logs = internals, logs
        trainer, module, package = internals.trainer, internals.module, internals.package
        self.epoch = 0  # the one under way, or the next
        self.loaded: dict[str, Any] | None = None
        self.is_in_batch = False
        self.is_inherited = False  # what it is given next is an earlier job's

        callbacks = [
            each for each in trainer.callbacks if not isinstance(each, package.callbacks.ProgressBar)
        ]
        self._stateful = {each.state_key: each for each in callbacks} | {
            "precision": trainer.precision_plugin
        }
        own_fields = internals.module_fields
        self._changed = {"module": ChangedState(module, module, lambda name: name not in own_fields)}
        if trainer.datamodule is not None:
            self._stateful["data"] = trainer.datamodule
            self._changed["data"] = ChangedState(trainer.datamodule, module)

        self._of_stock_callbacks: dict[str, ChangedState] = {}
        for index, each in enumerate(callbacks):
            key = f"{each.state_key} {sum(other.state_key == each.state_key for other in callbacks[:index])}"
            if type(each).__module__.startswith(package.__name__):
                self._of_stock_callbacks[key] = ChangedState(each, module, is_of_the_job)
            else:
                self._changed[key] = ChangedState(each, module)

    def state_dict(self) -> dict[str, Any]:
        internals = self._internals
        return {
            "version": VERSION,
            "folder": os.getcwd(),
            "epoch": self.epoch,
            "epochs begun": internals.epoch,
            "counts": internals.counts(),
            "fields": internals.fields(),
            "results": internals.results(),
            "logs": self._logs.state(),
            "stateful": {key: each.state_dict() for key, each in self._stateful.items()},
            "changed": {
                key: each.state_dict() for key, each in (self._changed | self._of_stock_callbacks).items()
            },
        }

    def go_to_end(self) -> None:
        """Of the training whose state it has loaded, in a process that takes no step."""
        assert self.loaded
        self._internals.go_to_epoch(self.loaded["epochs begun"])
        self._internals.set_counts(self.loaded["counts"])

    def note_origin(self, origin: str) -> None:
        self.is_inherited = origin == "earlier job"

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_version("the Trainer's state", state, VERSION)
        self.loaded, internals, is_same_job = state, self._internals, not self.is_inherited
        self._logs.set_state(state["logs"], is_same_job)
        internals.set_fields(state["fields"], self.is_in_batch)
        internals.set_results(state["results"])
        internals.trainer.should_stop &= is_same_job or self.is_in_batch

        for key, saved in state["stateful"].items():
            if saved and key in self._stateful:
                self._stateful[key].load_state_dict(relocated(saved, state["folder"], os.getcwd()))
        changed = self._changed | (self._of_stock_callbacks if is_same_job else {})
        for key in changed.keys() & state["changed"].keys():
            changed[key].load_state_dict(state["changed"][key])
