"""References as futures, which is also how they are awaited."""

import functools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from . import current
from .references import ObjectRef


@functools.cache
def loaders() -> ThreadPoolExecutor:
    """Loading a value may wait, and a future's callbacks are the user's code. Neither may have the lock."""
    return ThreadPoolExecutor(4, "troupe futures")


def future_of(ref: ObjectRef[Any]) -> Future[Any]:
    runtime = current.require()
    future: Future[Any] = Future()

    def load() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(runtime.serializer.unpack(ref.value or b""))
            except Exception as problem:
                future.set_exception(problem)

    def start_loading() -> None:
        try:
            loaders().submit(load)
        except RuntimeError:  # the interpreter is exiting
            future.cancel()

    def subscribe() -> None:
        runtime.references.fetch([ref])
        ref.add_callback(start_loading)

    def unsubscribe() -> None:
        if ref.callbacks and start_loading in ref.callbacks:
            ref.callbacks.remove(start_loading)

    runtime.messenger.run(subscribe)
    future.add_done_callback(lambda done: runtime.messenger.defer(unsubscribe) if done.cancelled() else None)
    return future
