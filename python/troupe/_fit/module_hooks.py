"""The hooks of a module that is not a LightningModule, as one more of a Loop's callbacks."""

from typing import Any

from .._framework.inspection import any_reads
from .._loop.callbacks.kinds import PythonCallback
from ..callback import find_hooks
from .worker import Worker

IN_VALIDATION_STEP = ("on_validation_batch_start", "on_validation_batch_end")


class ModuleHooks(PythonCallback):
    """They see the step of all the workers. Those around a validation step are part of that."""

    is_replicated = True

    def __init__(self, module: Any, worker: Worker) -> None:
        self.name, self._owner, self._worker = "module", module, worker
        self._methods, self._has_state = find_hooks(module, is_module=True), False
        self.hooks = self._methods.keys() - set(IN_VALIDATION_STEP)
        self.takes_first_batch = False
        self.reads_batch, self.reads_outputs = self._reads("batch"), self._reads("outputs")
        self.of_step: dict[str, Any] = {}  # its batch and its outputs

    def _reads(self, argument: str) -> bool:
        """In a training step's hooks."""
        hooks = (self._methods.get(name) for name in ("on_train_batch_start", "on_train_batch_end"))
        return any(
            any_reads([each.function], each.extras.index(argument))
            for each in hooks
            if each and argument in each.extras
        )

    def call(self, hook: str, **arguments: Any) -> Any:
        if method := self._methods.get(hook):
            return method.function(*(arguments[name] for name in method.extras))

    def _call(self, hook: str, **arguments: Any) -> Any:
        return self.call(hook, **arguments | (self.of_step if "train_batch" in hook else {}))
