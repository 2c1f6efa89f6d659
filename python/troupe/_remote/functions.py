"""Remote functions, whose calls are tasks."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ..errors import Refused
from . import current, options
from .calls import Call
from .executor import Exported
from .signatures import Signature
from .task_queue import Function, TaskQueue

DEFAULT_RETRIES = 3


class Definition:
    """What a function's variants share. It is packed at its first call, with its globals as they are then."""

    def __init__(self, function: Callable[..., Any], max_calls: int | None) -> None:
        self.exported, self.signature = Exported(function, max_calls), Signature(function)
        self.name: str = getattr(function, "__qualname__", None) or type(function).__name__
        self.yields = inspect.isgeneratorfunction(function)
        self.packed: Function | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"packed": None}


class RemoteFunction:
    def __init__(self, definition: Definition, given: options.Options) -> None:
        self._definition, self._options = definition, options.check("a task", given, options.OF_TASK)
        self._shape = options.shape_of(self._options, default_cpus=1)
        retries = self._options.get("max_retries", DEFAULT_RETRIES)
        self._settings = options.settings_of(definition.name, self._options, retries, definition.yields)
        self._queue: TaskQueue | None = None

    def options(self, **given: Any) -> "RemoteFunction":
        if "max_calls" in given:
            raise Refused("max_calls belongs to the function, so give it to @remote, and not to options()")
        return RemoteFunction(self._definition, {**self._options, **given})

    def remote(self, /, *positional: Any, **keywords: Any) -> Any:
        """Starts a task, and returns a reference to its result at once."""
        runtime, definition = current.runtime or current.require(), self._definition
        definition.signature.check(definition.name, positional, keywords)

        function, queue = definition.packed, self._queue
        if function is None or function.messenger is not runtime.messenger:
            value = runtime.serializer.pack(definition.exported)
            function = definition.packed = Function(runtime.messenger, value, definition.name)
        if queue is None or queue.runtime is not runtime:
            queue = self._queue = runtime.queue_of(self._shape)
        return Call(runtime, queue, function.id, self._settings, positional, keywords, function).submit()

    def __call__(self, /, *positional: Any, **keywords: Any) -> None:
        name = self._definition.name
        raise Refused(f"{name} is a remote function, and cannot be called directly; use {name}.remote()")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_queue": None}


def make_remote(function: Callable[..., Any], given: options.Options) -> RemoteFunction:
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise Refused(
            "a task cannot be `async def`; call asyncio.run() in it, or make it a method of an actor"
        )
    remote = RemoteFunction(Definition(function, given.get("max_calls")), given)
    functools.update_wrapper(remote, function, ("__name__", "__qualname__", "__doc__"), ())
    return remote
