"""Actors that run several calls at a time: on threads, or as coroutines on one. Calls begin in their
order."""

import asyncio
import inspect
import queue
import threading
from collections.abc import Callable
from typing import Any

from .calls import DONE, STREAMING
from .executor import Executor, Request


def serve_on_threads(executor: Executor, count: int) -> None:
    requests: queue.SimpleQueue[Request] = queue.SimpleQueue()
    threads = 0

    def work() -> None:
        while True:
            executor.run(requests.get())
            announce_room(executor)

    def begin(request: Request) -> None:
        nonlocal threads
        requests.put(request)
        if threads < len(executor.begun):
            threads += 1
            threading.Thread(target=work, daemon=True).start()

    executor.serve(begin, lambda: len(executor.begun) < count)


def announce_room(executor: Executor) -> None:
    if executor.queue:
        executor.runtime.messenger.run(lambda: None)


class EventLoop:
    """Runs on a thread of its own."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task[None]] = set()  # of which the loop keeps only weak references
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def call(self, function: Callable[[], Any]) -> Any:
        """A constructor may start tasks."""

        async def run() -> Any:
            return function()

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result()

    def serve(self, count: int) -> None:
        self._executor.serve(self._begin, lambda: len(self._executor.begun) < count)

    def _begin(self, request: Request) -> None:
        """Loading the arguments may wait, so it is not left to the loop."""
        try:
            prepared = self._executor.prepare(request)
        except Exception as problem:
            self._executor.answer_exception(request, problem)
        else:
            self._loop.call_soon_threadsafe(self._create_task, request, prepared)

    def _create_task(self, request: Request, prepared: tuple[Any, ...]) -> None:
        task = self._loop.create_task(self._run(request, *prepared))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _run(
        self, request: Request, method: Callable[..., Any], positional: Any, keywords: Any
    ) -> None:
        executor, task = self._executor, asyncio.current_task()
        assert task
        request.interrupt = lambda: self._loop.call_soon_threadsafe(task.cancel)
        try:
            if request.is_cancelled:
                raise asyncio.CancelledError
            result = method(*positional, **keywords)
            if inspect.iscoroutine(result):
                result = await result
            elif inspect.isasyncgen(result) and request.returns == STREAMING:
                async for item in result:
                    executor.send_item(request, item)
                result = ()
            values = executor.pack_results(request, result)
        except BaseException as problem:
            executor.answer_exception(request, problem)
        else:
            executor.answer(request, values, DONE)
        request.interrupt = None
        announce_room(executor)
