"""Actors' classes, their creation, and their names."""

import inspect
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import cloudpickle

from ..errors import Error, Refused
from . import current, options
from .executor import BUILT_IN_METHODS
from .handles import DROPPED, ActorHandle, Interface, Lifetime, Method
from .host import Creation
from .placement import MAX_CREATION_BYTES, STOP_GRACE_MS, Orders
from .references import ObjectRef, Packed, when_all
from .signatures import Signature

if TYPE_CHECKING:
    from .runtime import Runtime

DEFAULT_COROUTINES = 1000
OPTIONS_ATTRIBUTE = "__troupe_method_options__"

Decorated = TypeVar("Decorated")


def method(**given: Any) -> Callable[[Decorated], Decorated]:
    """Gives a method of an actor its own options, such as num_returns."""
    checked = options.check("a method", given, options.OF_METHOD)

    def decorate(function: Decorated) -> Decorated:
        setattr(function, OPTIONS_ATTRIBUTE, checked)
        return function

    return decorate


def methods_of(kind: type) -> dict[str, Callable[..., Any]]:
    members = inspect.getmembers(kind, lambda each: inspect.isfunction(each) or inspect.ismethod(each))
    return {name: function for name, function in members if name != "__init__"}


def describe_methods(kind: type) -> dict[str, Method]:
    described = {name: Method(Signature(function), {}, False) for name, function in BUILT_IN_METHODS.items()}
    for name, function in methods_of(kind).items():
        is_bound = not inspect.ismethod(function) and not isinstance(
            inspect.getattr_static(kind, name), staticmethod
        )
        yields = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        described[name] = Method(
            Signature(function, is_bound), getattr(function, OPTIONS_ATTRIBUTE, {}), yields
        )
    return described


class ActorClass:
    def __init__(self, kind: type, given: options.Options) -> None:
        self._kind, self._options = kind, options.check("an actor", given, options.OF_ACTOR)
        self._shape = options.shape_of(self._options, default_cpus=0)
        self.__name__, self.__doc__ = kind.__name__, kind.__doc__

    def __mro_entries__(self, bases: object) -> None:
        raise Refused(
            f"{self.__name__} is an actor's class, and cannot be subclassed; give both a plain base class"
        )

    def __call__(self, /, *positional: Any, **keywords: Any) -> None:
        raise Refused(f"{self.__name__} is an actor's class, so create one with {self.__name__}.remote()")

    def __getattr__(self, name: str) -> Any:
        """Within its methods, the class's name stands for this."""
        if name.startswith("__") or name == "_kind":
            raise AttributeError(name)
        return getattr(self._kind, name)

    def options(self, **given: Any) -> "ActorClass":
        return ActorClass(self._kind, {**self._options, **given})

    def remote(self, /, *positional: Any, **keywords: Any) -> ActorHandle:
        """Starts an actor, and returns its handle at once."""
        runtime, given = current.require(), self._options
        Signature(self._kind).check(self.__name__, positional, keywords)
        name, namespace = given.get("name"), given.get("namespace")
        if name is None and given.get("get_if_exists"):
            raise Refused("get_if_exists needs a name")
        if name is None:
            return self._create(runtime, "", positional, keywords)

        full_name = full_names(runtime, name, namespace)[-1 if self._is_detached else 0]
        runtime.messenger.run(runtime.messenger.run_deferred)
        if dropped := runtime.dropped_actors.pop(full_name, None):  # which may not have ended yet
            runtime.messenger.peer.cancel(dropped, DROPPED, STOP_GRACE_MS, True)

        existing = find(runtime, name, namespace)
        if existing is None:
            try:
                return self._create(runtime, full_name, positional, keywords)
            except Refused:
                if (existing := find(runtime, name, namespace)) is None:  # unless another process was quicker
                    raise
        if not given.get("get_if_exists"):
            raise Refused(
                f"the name {name!r} is already taken, by {existing}; get_actor() returns that actor"
            )
        return existing

    @property
    def _is_detached(self) -> bool:
        return self._options.get("lifetime") == "detached"

    def _create(self, runtime: "Runtime", name: str, positional: Any, keywords: Any) -> ActorHandle:
        kind, given = self._kind, self._options
        is_async = any(
            inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each)
            for each in methods_of(kind).values()
        )
        concurrency = given.get("max_concurrency", DEFAULT_COROUTINES if is_async else 1)
        keeps_order = concurrency == 1 and not is_async
        interface = Interface(
            kind.__name__, describe_methods(kind), given.get("max_task_retries", 0), keeps_order
        )
        creation = runtime.serializer.pack(
            Creation(kind, positional, keywords, is_async, concurrency), max_inline=MAX_CREATION_BYTES
        )

        handle = ActorHandle(
            *self._spawn(runtime, name, interface, creation, [*positional, *keywords.values()])
        )
        handle.__ray_ready__.remote()  # so its constructor runs even if the handle is dropped
        return handle

    def _spawn(
        self, runtime: "Runtime", name: str, interface: Interface, creation: Packed, arguments: list[Any]
    ) -> tuple[int, Interface, Lifetime | None]:
        """It is held until its arguments are ready, since their tasks may need the resources that it would
        take."""
        awaited = [] if self._is_detached else arguments  # nobody would start it if this process died
        pending = [each for each in awaited if isinstance(each, ObjectRef) and each.value is None]
        wire = runtime.references.to_wire(creation)
        orders = Orders(runtime.program, runtime.inherit(self._shape), wire, is_detached=self._is_detached)
        process = orders.as_process()._replace(
            name=name,
            handle=cloudpickle.dumps(interface) if name else b"",
            max_restarts=options.restarts_of(self._options),
            is_held=bool(pending),
        )
        job = runtime.spawn(self._shape.demand, process, 0 if self._is_detached else runtime.lease)
        if pending:
            runtime.messenger.run(runtime.references.fetch, pending)
            runtime.messenger.run(when_all, pending, lambda: runtime.messenger.peer.start(job))

        if self._is_detached:
            runtime.references.pinned.add(ObjectRef(creation))
        return job, interface, None if self._is_detached else Lifetime(runtime, job, creation, name)


def full_names(runtime: "Runtime", name: str, namespace: str | None) -> list[str]:
    """With no namespace, a name is the program's own, or a detached actor's."""
    if not name:
        raise Refused("an actor's name cannot be empty")
    namespace = namespace or runtime.program.namespace
    is_named = namespace not in (None, runtime.program.id)
    return [f"{namespace}/{name}"] if is_named else [f"{runtime.program.id}/{name}", name]


def find(runtime: "Runtime", name: str, namespace: str | None) -> ActorHandle | None:
    for full_name in full_names(runtime, name, namespace):
        try:
            job, interface = runtime.messenger.peer.find(full_name)
        except Error as problem:
            if not str(problem).startswith("no live actor"):
                raise
        else:
            if not interface:
                raise Refused(f"{name!r} is an actor in C, which Python cannot call")
            return ActorHandle(job, pickle.loads(interface), None)
    return None


def get_actor(name: str, namespace: str | None = None) -> ActorHandle:
    """Raises ValueError if there is none. This handle does not keep the actor alive."""
    handle = find(current.require(), name, namespace)
    if handle is None:
        raise Refused(
            f"no live actor is named {name!r}" + (f" in the namespace {namespace!r}" if namespace else "")
        )
    return handle
