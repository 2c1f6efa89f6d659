"""Handles, through which actors are called and ended."""

from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import Refused, suggest
from . import current, options
from .actor_proxy import ActorProxy
from .calls import Call
from .messenger import Ending
from .placement import STOP_GRACE_MS
from .references import ObjectRef, Packed
from .signatures import Signature

if TYPE_CHECKING:
    from .runtime import Runtime

DROPPED = "its last handle was dropped"


class Method(NamedTuple):
    signature: Signature
    options: dict[str, Any]
    yields: bool


class Interface(NamedTuple):
    """What a caller must know of an actor's class, which it may be unable to import."""

    name: str
    methods: dict[str, Method]
    max_task_retries: int
    keeps_order: bool


class Lifetime(ObjectRef[None]):
    """Every handle has it, and every call its handle. The actor ends with it, and until then may need its
    `creation` to restart."""

    __slots__ = ("runtime", "job", "creation", "name")

    def __init__(self, runtime: "Runtime", job: int, creation: Packed, name: str) -> None:
        super().__init__()
        self.runtime, self.job, self.creation, self.name = runtime, job, creation, name

    def __del__(self) -> None:
        self.runtime.messenger.defer(let_finish, self.runtime, self.job, self.name)


def let_finish(runtime: "Runtime", job: int, name: str) -> None:
    """It first runs the calls that it has from handles which do not keep it alive."""

    def take_answer(answer: Ending | None) -> None:
        runtime.dropped_actors.pop(name, None)
        runtime.messenger.peer.cancel(job, DROPPED, STOP_GRACE_MS, False)

    if name:
        runtime.dropped_actors[name] = job
    runtime.messenger.link_to(job).ask(take_answer, "say when idle")


class Caller:
    """What a handle and its methods share, so that they are in no cycle and the actor ends with the last of
    them."""

    def __init__(self, job: int, interface: Interface, lifetime: ObjectRef[None] | None) -> None:
        self.job, self.interface, self.lifetime, self.runtime = job, interface, lifetime, current.require()
        self.proxy: ActorProxy = self.runtime.proxy_of(job, interface.keeps_order)

    def __reduce__(self) -> tuple[Any, ...]:
        return Caller, (self.job, self.interface, self.lifetime)


class ActorMethod:
    def __init__(self, caller: Caller, name: str, given: options.Options) -> None:
        self._caller, self._name, self._options, interface = caller, name, given, caller.interface
        self._signature, _, yields = interface.methods[name]
        retries = given.get("max_task_retries", interface.max_task_retries)
        self._settings = options.settings_of(f"{interface.name}.{name}", given, retries, yields)

    def options(self, **given: Any) -> "ActorMethod":
        merged = options.check("a method", {**self._options, **given}, options.OF_METHOD)
        return ActorMethod(self._caller, self._name, merged)

    def remote(self, /, *positional: Any, **keywords: Any) -> Any:
        """Calls the method, and returns a reference to its result at once."""
        caller = self._caller
        self._signature.check(self._settings.name, positional, keywords)
        return Call(
            caller.runtime, caller.proxy, self._name, self._settings, positional, keywords, caller
        ).submit()

    def __call__(self, /, *positional: Any, **keywords: Any) -> None:
        raise Refused(
            f"{self._name} is an actor's method, and cannot be called directly; use {self._name}.remote()"
        )


class ActorHandle:
    """It has an attribute for each of the actor's methods. With no `lifetime`, it does not keep the actor
    alive."""

    def __init__(self, job: int, interface: Interface, lifetime: ObjectRef[None] | None) -> None:
        self.__caller, self.__interface = Caller(job, interface, lifetime), interface

    @property
    def _actor_id(self) -> "ActorId":
        return ActorId(self.__caller.job)

    def __getattr__(self, name: str) -> ActorMethod:
        methods = self.__interface.methods
        if name not in methods:
            raise AttributeError(
                f"the actor {self.__interface.name} has no method {name!r}{suggest(name, methods)}"
            )
        method = vars(self)[name] = ActorMethod(self.__caller, name, methods[name].options)
        return method

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorHandle) and self._actor_id == other._actor_id

    def __hash__(self) -> int:
        return self.__caller.job

    def __repr__(self) -> str:
        return f"Actor({self.__interface.name}, {self.__caller.job})"

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorHandle, (self.__caller.job, self.__interface, self.__caller.lifetime)


class ActorId(int):
    """As `troupe status` takes it."""

    def hex(self) -> str:
        return str(self)


def kill(actor: ActorHandle, *, no_restart: bool = True) -> None:
    """Ends the actor at once. With `no_restart` False, that counts as a crash."""
    if not isinstance(actor, ActorHandle):
        raise Refused(
            f"kill() takes an actor's handle, and was given a {type(actor).__name__}; cancel() ends a task"
        )

    messenger, job, why = current.require().messenger, int(actor._actor_id), "it was killed by kill()"
    if no_restart:
        messenger.peer.cancel(job, why, 0, True)
        messenger.run(messenger.end_link_to, job, why)
    else:
        messenger.ask(job, "crash")
