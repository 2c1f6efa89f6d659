"""What actors and tasks raise, under Ray's names."""

import contextlib
import functools
import inspect
from typing import Any

from .errors import Error


class RayError(Error):
    """The base of all the others."""


class GetTimeoutError(RayError, TimeoutError):
    """The value was not ready in time. Its task goes on."""


class TaskCancelledError(RayError):
    pass


class WorkerCrashedError(RayError):
    """The task's worker died, and the task has no retries left."""


class TaskUnschedulableError(RayError):
    """No worker could be started for the task."""


class RayActorError(RayError):
    """The actor did not answer. The call may or may not have run."""


class ActorDiedError(RayActorError):
    pass


class ActorUnavailableError(RayActorError):
    """The actor cannot be reached, and may still be alive."""


class ObjectLostError(RayError):
    """The store that held the value is gone, as it is with its node."""


class OwnerDiedError(ObjectLostError):
    """The process that made the reference is gone."""


class ObjectStoreFullError(RayError):
    """There is room for the value neither in memory nor on the disk."""


class RayTaskError(RayError):
    """A task or a method has raised `cause`. What `get` raises is of the cause's class too, where it can
    be."""

    def __init__(self, function_name: str, traceback_str: str, cause: BaseException) -> None:
        super().__init__(*cause.args)
        self.function_name, self.traceback_str, self.cause = function_name, traceback_str, cause

    def __str__(self) -> str:
        return f"in {self.function_name}:\n{self.traceback_str.rstrip()}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_class_of_cause, (self.function_name, self.traceback_str, self.cause)

    def as_instanceof_cause(self) -> "RayTaskError":
        return _with_class_of_cause(self.function_name, self.traceback_str, self.cause)


@functools.lru_cache
def _subclass_of_both(kind: Any) -> type[Any]:
    return type(f"RayTaskError({kind.__name__})", (RayTaskError, kind), {"__module__": __name__})


def _with_class_of_cause(function_name: str, traceback_str: str, cause: BaseException) -> RayTaskError:
    """No constructor of the cause's class is run, since it may take anything. One that is no Exception, such
    as SystemExit, stays only the cause."""
    error = RayTaskError(function_name, traceback_str, cause)
    if not isinstance(cause, Exception):
        return error

    try:
        kind = _subclass_of_both(type(cause))  # type: ignore[arg-type]
        builtin = next(each for each in type(cause).__mro__ if each.__module__ == "builtins")
        both: RayTaskError = builtin.__new__(kind, *cause.args)
    except TypeError:  # the class cannot be subclassed, or not together with ours
        return error

    both.args = cause.args
    vars(both).update(vars(cause) | vars(error))
    for name, _ in inspect.getmembers(type(cause), inspect.ismemberdescriptor):  # such as OSError.errno
        with contextlib.suppress(AttributeError):
            setattr(both, name, getattr(cause, name))
    return both
