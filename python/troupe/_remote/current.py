"""This process's runtime, for what cannot be handed one: references, handles and the package's functions."""

import contextlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .runtime import Runtime

runtime: "Runtime | None" = None


def require() -> "Runtime":
    """The first use starts it, as in Ray."""
    if runtime is None:
        from .session import init

        init(ignore_reinit_error=True)
    assert runtime
    return runtime


def blocked() -> contextlib.AbstractContextManager[None]:
    """Around a wait for other work on the cluster, which may need this worker's CPUs."""
    return runtime.host.blocked() if runtime and runtime.host else contextlib.nullcontext()
