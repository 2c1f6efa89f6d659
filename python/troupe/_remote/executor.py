"""Runs the calls that a worker or an actor gets, and answers them."""

import inspect
import math
import os
import pickle
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from ..exceptions import TaskCancelledError
from .calls import DONE, NOT_STARTED, RETRYABLE, STREAMING, Call
from .messenger import Link, Messenger
from .references import Packed, pack_error
from .serialization import is_ours

if TYPE_CHECKING:
    from .runtime import Runtime

MAX_QUEUED_S = 0.01  # behind one task
INTERRUPT_AGAIN_S = 0.02
IDLE_WAIT_S = 3600


class ActorExit(SystemExit):
    """What exit_actor raises."""


class Exported(NamedTuple):
    """What a caller packs for a function."""

    function: Callable[..., Any]
    max_calls: int | None  # by default 1 with a GPU, whose memory only an exit frees, and otherwise no limit


class ReceivedFunction:
    def __init__(self, name: str, wire: Packed) -> None:
        self.name, self.wire, self.calls_left = name, wire, math.inf
        self.loaded: Callable[..., Any] | None = None


class Request:
    """A call, as its worker sees it."""

    def __init__(
        self,
        link: Link,
        number: int,
        target: ReceivedFunction | str,
        wires: Sequence[Packed],  # the arguments, and then the values that go in those places among them
        places: Sequence[int | str],
        returns: int,
        retry_exceptions: bool | bytes,
    ) -> None:
        self.link, self.number, self.target, self.wires, self.places = link, number, target, wires, places
        self.returns, self.retry_exceptions, self.items, self.is_cancelled = (
            returns,
            retry_exceptions,
            0,
            False,
        )
        self.interrupt: Callable[[], object] | None = None  # of a coroutine, while it runs


class Executor:
    """The main thread calls `serve`. Handlers fill its queue meanwhile."""

    def __init__(self, runtime: "Runtime", is_actor: bool) -> None:
        self.runtime, self._messenger, self._is_actor = runtime, runtime.messenger, is_actor
        self.instance: Any = None
        self.queue: deque[Request] = deque()
        self.begun: dict[tuple[Link, int], Request] = {}
        self.task: Request | None = None  # that the main thread is running
        self.children: list[Call] = []  # of that task
        self.exit_reason: str | None = None
        self._task_began = 0.0
        self._is_watching_queue = self._is_spent = False
        self._functions: dict[tuple[Link, int], ReceivedFunction] = {}

        self._messenger.handlers |= {
            "function": self._take_function,
            "forget function": lambda link, id: self._functions.pop((link, id), None),
            "call": self._take_call,
            "interrupt": self._cancel,
        }
        self._messenger.on_link_end.append(self._forget_caller)
        signal.signal(signal.SIGINT, self._take_sigint)

    # Handlers

    def _take_function(self, link: Link, id: int, name: str, wire: Packed) -> None:
        self._functions[link, id] = ReceivedFunction(name, wire)

    def _take_call(self, link: Link, number: int, target: Any, depth: int, *rest: Any) -> None:
        if not self._is_actor:  # a worker has one caller at a time
            self.runtime.depth = depth + 1
        request = Request(link, number, target if self._is_actor else self._functions[link, target], *rest)
        if self._is_spent:
            self._return_unstarted(request)
            return

        self.queue.append(request)
        if not self._is_actor and not self._is_watching_queue and (len(self.queue) > 1 or self.task):
            self._is_watching_queue = True
            self._messenger.call_later(MAX_QUEUED_S, self._watch_queue)

    def _watch_queue(self) -> None:
        """Tasks that wait behind a long one go back to their caller, which may have another worker."""
        while self.queue and self.task and time.perf_counter() - self._task_began > MAX_QUEUED_S:
            self._return_unstarted(self.queue.pop())
        self._is_watching_queue = bool(self.queue)
        if self.queue:
            self._messenger.call_later(MAX_QUEUED_S, self._watch_queue)

    def _return_unstarted(self, request: Request) -> None:
        request.link.answer(request.number, (NOT_STARTED, 0, (0, ())))

    def _forget_caller(self, link: Link) -> None:
        self._functions = {key: function for key, function in self._functions.items() if key[0] is not link}

    # Cancelling

    def _cancel(self, link: Link, number: int, recursive: bool) -> None:
        for request in self.queue:
            if request.link is link and request.number == number:
                self.queue.remove(request)
                self._return_unstarted(request)
                return

        if begun := self.begun.get((link, number)):
            begun.is_cancelled = True
            if begun.interrupt:
                begun.interrupt()
            elif not self._is_actor:
                self._interrupt_task(begun, self.children if recursive else ())

    def _interrupt_task(self, request: Request, children: Iterable[Call] = ()) -> None:
        """The signal has no effect while the main thread is in our own code, so it is sent until it has
        one."""
        for child in children:
            child.cancel(force=False, recursive=True)
        if (request.link, request.number) in self.begun and request.interrupt is None:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            self._messenger.call_later(INTERRUPT_AGAIN_S, lambda: self._interrupt_task(request))

    def _take_sigint(self, number: int, frame: FrameType | None) -> None:
        task = self.task
        if task and task.is_cancelled and task.interrupt is None and self._may_interrupt(frame):
            task.interrupt = lambda: None
            raise KeyboardInterrupt

    def _may_interrupt(self, frame: FrameType | None) -> bool:
        """In the user's code, or where ours only waits."""
        if frame and frame.f_code is Messenger.wait_until.__code__:
            return not self._messenger.lock._is_owned()  # type: ignore[attr-defined]
        while frame and not is_ours(frame):
            frame = frame.f_back
        return bool(frame and frame.f_code in (Executor.run.__code__, Executor.pack_results.__code__))

    # Running

    def serve(self, run: Callable[[Request], None], has_room: Callable[[], bool] = lambda: True) -> None:
        """Until there is an `exit_reason`. `run` must see to it that the request is answered."""
        while self.exit_reason is None:
            with self._messenger.lock:
                request = self.queue.popleft() if self.queue and has_room() else None
                if request:
                    self.begun[request.link, request.number] = request
            if request:
                run(request)
                del request
            else:
                self._messenger.wait_until(
                    lambda: (self.queue and has_room()) or self.exit_reason, None, IDLE_WAIT_S
                )

    def run(self, request: Request) -> None:
        """On this thread."""
        began = time.perf_counter()
        try:
            try:
                if not self._is_actor:
                    self.task, self._task_began, self.children = request, began, []
                function, positional, keywords = self.prepare(request)
                values = self.pack_results(request, function(*positional, **keywords))
            finally:
                self.task = None
        except BaseException as problem:
            self.answer_exception(request, problem)
        else:
            self.answer(request, values, DONE, time.perf_counter() - began)

    def prepare(self, request: Request) -> tuple[Callable[..., Any], Any, dict[str, Any]]:
        unpack = self.runtime.serializer.unpack
        target = request.target
        if isinstance(target, str):
            function = (
                getattr(self.instance, target) if target not in BUILT_IN_METHODS else BUILT_IN_METHODS[target]
            )
        else:
            if target.loaded is None:
                self._load(target)
            assert target.loaded
            function = target.loaded
            target.calls_left -= 1

        values = self.runtime.references.adopt_now(request.wires)
        positional, keywords = unpack(values[0])
        if request.places:
            for place, value in zip(request.places, values[1:], strict=True):
                (positional if isinstance(place, int) else keywords)[place] = unpack(value)
        return function, positional, keywords

    def _load(self, target: ReceivedFunction) -> None:
        runtime = self.runtime
        exported: Exported = runtime.load(target.wire)
        has_gpus = bool(runtime.host and runtime.host.orders.shape.demand.gpus)
        max_calls = int(has_gpus) if exported.max_calls is None else exported.max_calls
        target.loaded, target.calls_left = exported.function, max_calls or math.inf

    def pack_results(self, request: Request, result: Any) -> list[Packed]:
        pack = self.runtime.serializer.pack
        if request.returns == 1:
            return [pack(result)]
        if request.returns == STREAMING:
            for item in result:
                self.send_item(request, item)
        if request.returns <= 0:
            return [pack(None)]

        values = [pack(each) for each in (result if inspect.isgenerator(result) else tuple(result))]
        if len(values) != request.returns:
            raise ValueError(f"it returned {len(values)} values, and its num_returns is {request.returns}")
        return values

    def send_item(self, request: Request, item: Any) -> None:
        value, link = self.runtime.serializer.pack(item), request.link
        self._messenger.run(
            lambda: link.send(
                "item", request.number, request.items, self.runtime.references.offer(link, [value])
            )
        )
        request.items += 1

    def answer(self, request: Request, values: Sequence[Packed], outcome: int, seconds: float = 0) -> None:
        link, target = request.link, request.target
        with self._messenger.lock:
            if type(target) is ReceivedFunction and target.calls_left == 0:
                self._is_spent = True
                link.send("spent")
                while self.queue:
                    self._return_unstarted(self.queue.pop())
            del self.begun[link, request.number]
            link.answer(request.number, (outcome, seconds, self.runtime.references.offer(link, values)))

    def answer_exception(self, request: Request, problem: BaseException) -> None:
        target = request.target
        name = f"{type(self.instance).__name__}.{target}" if isinstance(target, str) else target.name
        if request.is_cancelled and not isinstance(problem, Exception):
            self.answer(request, [pack_error(TaskCancelledError(f"{name} was cancelled"))], DONE)
        elif isinstance(problem, SystemExit) and self._is_actor and not problem.code:
            self._messenger.run(self._begin_exit, request)  # the call fails when the actor has ended
        elif isinstance(problem, SystemExit):  # as a crash
            os._exit(problem.code if isinstance(problem.code, int) else int(problem.code is not None))
        else:
            error = self.runtime.serializer.pack_exception(name, problem)
            self.answer(request, [error], RETRYABLE if is_retryable(request, problem) else DONE, math.inf)

    def _begin_exit(self, request: Request) -> None:
        del self.begun[request.link, request.number]
        self.exit_reason = self.exit_reason or "it has exited"


def is_retryable(request: Request, problem: BaseException) -> bool:
    wanted = request.retry_exceptions
    return isinstance(problem, pickle.loads(wanted)) if isinstance(wanted, bytes) else wanted


def exit_actor() -> None:
    raise ActorExit


BUILT_IN_METHODS: dict[str, Callable[[], Any]] = {
    "__ray_ready__": lambda: True,
    "__ray_terminate__": exit_actor,
}
