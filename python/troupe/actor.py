"""As `ray.actor`."""

from typing import NoReturn

from ._remote import current
from ._remote.actors import ActorClass
from ._remote.executor import ActorExit
from ._remote.handles import ActorHandle, ActorMethod
from .errors import Refused

__all__ = ["ActorClass", "ActorHandle", "ActorMethod", "exit_actor"]


def exit_actor() -> NoReturn:
    """Ends the actor that calls it, for good. Calls that have not been answered fail."""
    if not (current.runtime and current.runtime.host and current.runtime.host.kind):
        raise Refused("exit_actor() is only for an actor")
    raise ActorExit
