"""A Loop's callbacks of both kinds, behind one interface. Keywords are as in callback.py's forms."""

import pickle
from array import array
from collections.abc import Collection, Sequence
from typing import Any, Protocol

import torch

from ... import _engine
from ...callback import find_hooks, overrides
from ...errors import Refused
from .. import serialization
from ..state_files import SavedBytes, StateFile, StateFiles
from .host import Host
from .worker import Worker

WITH_STATE = ("on_save_checkpoint", "on_load_checkpoint")


class Callback(Protocol):
    name: str
    hooks: Collection[str]
    tensor_states: Sequence[str]
    takes_first_batch: bool
    is_replicated: bool  # it has the same state on every worker, so torch.distributed shows it a group of one

    def fire(self, hook: str, **arguments: Any) -> Any:
        """on_save_checkpoint returns what on_load_checkpoint gets as `state`. Both get `files`."""


class Plugin:
    takes_first_batch = is_replicated = False

    def __init__(
        self, index: int, name: str, hooks: Collection[str], states: list[tuple[str, bool]], host: Host
    ) -> None:
        self.name, self.hooks, self._index, self._host = name, hooks, index, host
        self.tensor_states: Sequence[str] = [each for each, _ in states]
        host.parts.state.tensor_states.declared.update(states)

    def fire(self, hook: str, **arguments: Any) -> Any:
        text, numbers, call = b"", (), self._host.call
        assert call
        match hook:
            case "on_exception":
                text = str(arguments["exception"]).encode(errors="replace")
            case "on_save_checkpoint":
                call.saved = SavedBytes(arguments["files"])
            case "on_load_checkpoint":
                state = arguments["state"] or b""
                text = arguments["files"].map(state) if isinstance(state, StateFile) else state
            case "on_log":
                text, numbers = "\0".join(arguments["metrics"]).encode(), arguments["metrics"].values()
            case "on_train_epoch_end":
                numbers = arguments["losses"]

        _engine.fire(self._index, hook, self._host, text, array("d", numbers))
        return call.saved and call.saved.finish()


class PythonCallback:
    is_replicated = False
    tensor_states: Sequence[str] = ()

    def __init__(self, owner: Any, worker: Worker) -> None:
        self.name, self._owner, self._worker = type(owner).__name__, owner, worker
        self._methods, self._has_state = find_hooks(owner), overrides(owner, "state_dict")
        self.hooks: Collection[str] = {*self._methods, *(WITH_STATE if self._has_state else ())}
        first = self._methods.get("on_train_batch_start")
        self.takes_first_batch = bool(first and first.extras)

    def fire(self, hook: str, **arguments: Any) -> Any:
        match hook:
            case "on_save_checkpoint":
                return self._save(arguments["files"])
            case "on_load_checkpoint":
                return self._load(arguments["state"], arguments["files"])
            case "on_train_epoch_end" if self._methods[hook].extras:
                arguments["outputs"] = [{"loss": torch.tensor(each)} for each in arguments["losses"]]

        answer = self._call(hook, **arguments)
        if hook == "on_train_batch_start" and isinstance(answer, int) and answer == -1:
            raise Refused(f"callback {self.name}: returning -1 skips nothing; leave loop.steps with `break`")

    def _call(self, hook: str, **arguments: Any) -> Any:
        if method := self._methods.get(hook):
            extras = (arguments[name] for name in method.extras)
            return method.function(self._worker, self._worker.lightning_module, *extras)

    def _save(self, files: StateFiles) -> Any:
        checkpoint = {"epoch": self._worker.current_epoch, "global_step": self._worker.global_step}
        self._call("on_save_checkpoint", checkpoint=checkpoint)
        state = self._owner.state_dict() if self._has_state else None, checkpoint
        try:
            description, arrays = serialization.flatten(state)  # which copies no tensor
        except (pickle.PicklingError, AttributeError, TypeError) as problem:
            raise Refused(f"callback {self.name}: its state must pickle: {problem}") from problem
        if len(description) + sum(map(len, arrays)) <= _engine.MAX_INLINE_STATE_BYTES:
            return state
        files.append(file := files.add(), serialization.pieces_of(description, arrays))
        return file

    def _load(self, saved: Any, files: StateFiles) -> None:
        if saved is None:  # it had no state when the checkpoint was taken
            return
        if isinstance(saved, StateFile):
            saved = serialization.loads(files.map(saved), self._worker.device)
        state, checkpoint = saved
        if self._has_state and state is not None:
            self._owner.load_state_dict(state)
        self._call("on_load_checkpoint", checkpoint=checkpoint)


def open_callbacks(host: Host, worker: Worker) -> list[Callback]:
    """The program's objects, and then the job's plugins."""
    objects = [PythonCallback(each, worker) for each in host.parts.given.callbacks]
    return [
        *objects,
        *worker._own_callbacks(),
        *(Plugin(index, *each, host) for index, each in enumerate(_engine.open_plugins())),
    ]
