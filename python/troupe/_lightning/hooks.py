"""The hooks that a program overrides: their signatures, and which of their arguments they read."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from .._framework.inspection import any_reads, check_signature
from ..errors import Refused
from .internals import Internals

OTHER_HOOKS = ("setup", "teardown", "optimizer_step", "optimizer_zero_grad")  # than those named on_*


def overridden(owner: object, base: type, name: str) -> Callable[..., Any] | None:
    method = getattr(owner, name, None)
    is_inherited = getattr(method, "__func__", method) is getattr(base, name)
    return method if callable(method) and not is_inherited else None


def check_hooks(title: str, owner: object, base: type) -> None:
    for name, original in inspect.getmembers(base, inspect.isfunction):
        is_hook = name.startswith("on_") or name in OTHER_HOOKS
        if not is_hook or not (method := overridden(owner, base, name)):
            continue
        expected = inspect.signature(original).parameters
        given = [each for each in list(expected)[1:] if each != "dataloader_idx" or "transfer" in name]
        keywords = {"stage": given.pop()} if given[-1:] == ["stage"] else {}
        hook = f"{title} {type(owner).__name__}: hook {name}"
        check_signature(hook, method, f"({', '.join(expected)})", *given, **keywords)


def check_program(internals: Internals) -> None:
    package, module = internals.package, internals.module
    for callback in internals.trainer.callbacks:
        check_hooks("callback", callback, package.Callback)
    check_hooks("module", module, package.LightningModule)
    if internals.takes(module.training_step, "dataloader_iter", explicit=True):
        raise Refused(
            "training_step takes dataloader_iter, but troupe deals the batches; take (batch, batch_idx)"
        )


class BatchHooks:
    """Of one stage, such as "train" or "validation"."""

    def __init__(self, internals: Internals, stage: str) -> None:
        self._internals = internals
        starts = list(self._overrides(f"on_{stage}_batch_start"))
        ends = list(self._overrides(f"on_{stage}_batch_end"))
        self.may_change_batch = any(any_reads([each], first) for each, first in starts)
        self.reads_batch = self.may_change_batch or any(any_reads([each], first + 1) for each, first in ends)
        self.reads_outputs = stage == "predict" or any(any_reads([each], first) for each, first in ends)
        package = internals.package.__name__
        own = (each for each, _ in starts if not str(getattr(each, "__module__", "")).startswith(package))
        self.own_start = next(own, None)

    def _overrides(self, name: str) -> Iterator[tuple[Callable[..., Any], int]]:
        """Each with the position of its first argument after the trainer and the module."""
        package = self._internals.package
        for callback in self._internals.trainer.callbacks:
            if method := overridden(callback, package.Callback, name):
                yield method, 2
        if method := overridden(self._internals.module, package.LightningModule, name):
            yield method, 0
