"""put, get, wait and cancel."""

import math
import time
from collections.abc import Sequence
from typing import Any, TypeVar, overload

from ..errors import Refused
from ..exceptions import GetTimeoutError
from . import current
from .generators import ObjectRefGenerator
from .references import BorrowedRef, Failure, ObjectRef, has_failed, overlook

MIN_FETCH_S = 1

T = TypeVar("T")


def put(value: T) -> ObjectRef[T]:
    """Stores a copy of the value, for as long as anything has the reference."""
    if isinstance(value, ObjectRef):
        raise Refused("put() takes a value, and was given an ObjectRef; pass that as it is, or inside a list")
    return ObjectRef(current.require().serializer.pack(value))


@overload
def get(object_refs: ObjectRef[T], *, timeout: float | None = None) -> T: ...
@overload
def get(object_refs: Sequence[ObjectRef[T]], *, timeout: float | None = None) -> list[T]: ...
def get(object_refs: Any, *, timeout: float | None = None) -> Any:
    """Waits for a value, or a list of them. An array is read-only, and a large one is not copied."""
    runtime = current.runtime or current.require()
    if type(object_refs) is ObjectRef and timeout is None:  # the commonest by far
        if object_refs.value is None:
            runtime.wait_until(lambda: object_refs.value is not None)
        return runtime.serializer.unpack(object_refs.value or b"")
    if isinstance(object_refs, ObjectRef):
        return get([object_refs], timeout=timeout)[0]

    refs = prepare("get", object_refs, (ObjectRef,), timeout)
    ready, known_failures = 0, -1
    failed: list[Any] = []

    def is_over() -> bool:
        """A failure ends the wait for the rest, which may be waiting for what has failed."""
        nonlocal ready, known_failures
        if known_failures != Failure.count:
            known_failures = Failure.count
            failed.extend(ref.value for ref in refs if has_failed(ref.value))
        while ready < len(refs) and refs[ready].value is not None:
            ready += 1
        return bool(failed) or ready == len(refs)

    began = time.monotonic()
    if not runtime.wait_until(is_over, timeout):
        raise GetTimeoutError(f"get() timed out after {timeout} s")
    unpack = runtime.serializer.unpack
    if failed:
        runtime.messenger.run(overlook_failures, refs, has_news=False)
        unpack(failed[0])
    if timeout is None:
        return [unpack(ref.value) for ref in refs]

    # A value that is ready is given at least a moment to arrive, or no poll with a short timeout would ever
    # get it.
    deadline = max(began + timeout, time.monotonic() + MIN_FETCH_S)
    return [unpack(ref.value, max(0, deadline - time.monotonic())) for ref in refs]


def overlook_failures(refs: list[ObjectRef[Any]]) -> None:
    """One error stands for all of a list's, even those that are still to come."""

    for ref in refs:
        ref.add_callback(lambda ref=ref: overlook([ref.value]))  # type: ignore[misc]


def wait(
    ray_waitables: Sequence[Any],
    *,
    num_returns: int = 1,
    timeout: float | None = None,
    fetch_local: bool = True,
) -> tuple[list[Any], list[Any]]:
    """Waits until `num_returns` are ready, or for the timeout. Returns those, and the rest, each in its
    order."""
    refs = prepare("wait", ray_waitables, (ObjectRef, ObjectRefGenerator), timeout)
    if not refs:
        return [], []
    if len(set(refs)) < len(refs):
        raise Refused("wait() takes each reference once")
    if not 0 < num_returns <= len(refs):
        raise Refused(
            f"num_returns: expected from 1 to the {len(refs)} references given, found {num_returns}"
        )

    ready: list[Any] = []

    def has_enough() -> bool:
        ready.clear()
        for ref in refs:
            if ref.value is not None if isinstance(ref, ObjectRef) else ref.next_ready():
                ready.append(ref)
                if len(ready) == num_returns:
                    return True
        return False

    current.require().wait_until(has_enough, timeout)
    chosen = set(ready)
    return ready, [ref for ref in refs if ref not in chosen]


def prepare(function: str, refs: Any, kinds: tuple[type, ...], timeout: float | None) -> list[Any]:
    """Checks the arguments, and asks the owners of borrowed references for their values."""
    if not isinstance(refs, list):
        raise Refused(f"{function}() takes a list of ObjectRefs, and was given a {type(refs).__name__}")
    if timeout is not None and not 0 <= timeout <= math.inf:
        raise Refused(f"timeout: expected None, or seconds from 0, found {timeout}")

    found = set(map(type, refs))
    for kind in found:
        if not issubclass(kind, kinds):
            raise Refused(f"{function}() takes a list of ObjectRefs, and this one has a {kind.__name__}")
    if BorrowedRef in found:
        runtime = current.require()
        runtime.messenger.run(runtime.references.fetch, refs)
    return refs


def cancel(ray_waitable: Any, *, force: bool = False, recursive: bool = True) -> None:
    """A task that has begun gets KeyboardInterrupt, or with `force` its worker is killed. Of an actor's
    methods that have begun, only a coroutine is interrupted."""
    ref = ray_waitable.completed() if isinstance(ray_waitable, ObjectRefGenerator) else ray_waitable
    if not isinstance(ref, ObjectRef):
        raise Refused(
            f"cancel() takes an ObjectRef, and was given a {type(ref).__name__}; kill() ends an actor"
        )
    if force and (call := ref.call) and isinstance(call.target, str):
        raise Refused("force=True is not for an actor's call; kill() ends the actor")
    runtime = current.require()
    runtime.messenger.run(runtime.cancel, ref, force, recursive)
