"""Messages between a program's processes, and the one lock under which everything acts on them.

A message is a tuple of plain values, whose first names its handler. Handlers, timers and callbacks run with
the lock held, never wait, and run no user's code. They run on whichever thread is waiting for something, so
an answer reaches its caller with no thread between them. While none is, a background thread runs them.
"""

import heapq
import itertools
import math
import os
import pickle
import select
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ..errors import Error
from . import native
from .interrupts import InterruptGuard

Contact = tuple[str, str, str]
Result = TypeVar("Result")

# As enum arrival_kind in rpc/client/inbox.h, and then one of our own.
MESSAGE, LINK_BROKEN, ACTOR_DIED, ACTOR_NOT_FOUND, ACTOR_GONE = range(5)
STDOUT, STDERR, JOB_ENDED, STOP, LOCAL_CALL = range(5, 10)

SIGNAL_LATENCY_S = 0.05  # Python handles a signal only between two waits
SHUT_DOWN = "troupe.shutdown() has been called"


class Ending(NamedTuple):
    """Why a link has ended. It stands in for each answer that was still to come."""

    kind: int
    why: str


class Link:
    """An ordered connection with one process. Once it has ended, what is sent is dropped."""

    def __init__(self, messenger: "Messenger", id: int, target: Contact | int | None = None) -> None:
        self.messenger, self.id, self.target = messenger, id, target
        self.ending: Ending | None = None
        self.awaited: dict[int, Callable[[Any], None]] = {}

    def send(self, *message: Any) -> None:
        if self.ending is None:
            self.messenger.peer.send(self.id, pickle.dumps(message))

    def ask(self, then: Callable[[Any], None], name: str, *arguments: Any) -> int:
        """The handler gets the number that this returns, and answers with it. `then` is called once,
        later."""
        number = next(self.messenger.numbers)
        if self.ending is None:
            self.send(name, number, *arguments)
            self.awaited[number] = then
        else:
            self.messenger.call_soon(then, self.ending)
        return number

    def answer(self, number: int, result: Any = None) -> None:
        self.send("answer", number, result)


class Loopback(Link):
    """The link of a process with itself."""

    def send(self, *message: Any) -> None:
        if self.ending is None:
            self.messenger.call_soon(self.messenger.handlers[message[0]], self, *message[1:])


def take_answer(link: Link, number: int, result: Any) -> None:
    if then := link.awaited.pop(number, None):
        then(result)


class Messenger:
    """Other threads come in by `run`, `wait_until`, `ask` and `defer`. All else needs the lock."""

    def __init__(self) -> None:
        self.peer = native.Peer()
        self.lock = threading.RLock()
        self.wakeup = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        weakref.finalize(self, os.close, self.wakeup).atexit = False
        self.guard: InterruptGuard | None = None
        self.numbers = itertools.count(1)
        self.is_closed, self._why_closed = False, SHUT_DOWN

        self.handlers: dict[str, Callable[..., object]] = {"answer": take_answer, "ping": Link.answer}
        self.arrival_handlers: dict[int, Callable[[int, bytes], None]] = {}  # for those that are of no link
        self.on_link_end: list[Callable[[Link], None]] = []

        self.loopback = Loopback(self, 0)
        self.links: dict[int, Link] = {}
        self._by_target: dict[Contact | int | None, Link] = {}
        self._disconnected: set[int] = set()  # whose messages may still be among the arrivals

        self._arrivals: deque[tuple[int, Any, Any]] = deque()
        self._deferred: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._waiters = self._epoch = 0

    def start(self, contact: Contact) -> None:
        """Once the peer is open, and every handler is in place."""
        self._by_target[contact] = self.loopback
        started.add(self)
        threading.Thread(target=self._attend, name="troupe messages", daemon=True).start()

    def close(self) -> None:
        for link in [*self.links.values(), self.loopback]:
            self.end_link(link, Ending(ACTOR_GONE, SHUT_DOWN))
        self.call_soon(self._finish_closing)

    def _finish_closing(self) -> None:
        """Once all that follows from the ends of the links is done."""
        if self._arrivals:
            self.call_soon(self._finish_closing)
        else:
            self.is_closed = True
            os.eventfd_write(self.wakeup, 1)

    def forget_in_child(self) -> None:
        """A forked child has none of the threads, and must leave its parent's connections alone."""
        self.lock, self.is_closed = threading.RLock(), True
        self._why_closed = "a forked process cannot use its parent's actors and tasks; start it with spawn"

    # Links

    def link_to(self, target: Contact | int) -> Link:
        """To the process with that contact, or to the actor of that job. After one has ended, this makes
        another."""
        link = self._by_target.get(target)
        if link is None and self.loopback.ending:  # it is closing
            return self.loopback
        if link is None:
            id = self.peer.connect_actor(target) if isinstance(target, int) else self.peer.connect(target)
            link = self._by_target[target] = self.links[id] = Link(self, id, target)
        return link

    def end_link_to(self, job: int, why: str) -> None:
        if link := self._by_target.get(job):
            self.end_link(link, Ending(ACTOR_GONE, why))

    def end_link(self, link: Link, ending: Ending) -> None:
        if link.ending is not None:
            return
        link.ending = ending
        self.links.pop(link.id, None)
        self._by_target.pop(link.target, None)
        self._disconnected.add(link.id)
        self.peer.disconnect(link.id)

        for then in link.awaited.values():
            self.call_soon(then, ending)
        link.awaited.clear()
        for observer in self.on_link_end:
            self.call_soon(observer, link)

    # What is to be done later

    def call_soon(self, function: Callable[..., object], *arguments: Any) -> None:
        """Before the lock is let go."""
        self._arrivals.append((LOCAL_CALL, function, arguments))

    def call_later(self, seconds: float, function: Callable[[], object]) -> None:
        timer = time.monotonic() + seconds, next(self.numbers), function
        heapq.heappush(self._timers, timer)
        if self._timers[0] is timer:
            os.eventfd_write(self.wakeup, 1)

    def defer(self, function: Callable[..., object], *arguments: Any) -> None:
        """For a finalizer, which may run in the middle of anything."""
        if not self.is_closed:
            self._deferred.append((function, arguments))
            if len(self._deferred) == 1:
                os.eventfd_write(self.wakeup, 1)

    def run_deferred(self) -> None:
        while self._deferred and not self.is_closed:
            function, arguments = self._deferred.popleft()
            function(*arguments)

    # Dispatching

    def _dispatch(self) -> None:
        arrivals, links, handlers = self._arrivals, self.links, self.handlers
        while arrivals:
            kind, source, data = arrivals.popleft()
            if kind == LOCAL_CALL:
                source(*data)
            elif kind > ACTOR_GONE:
                if handler := self.arrival_handlers.get(kind):
                    handler(source, data)
            elif link := links.get(source) or self._accept(source):
                if kind == MESSAGE:
                    message = pickle.loads(data)
                    handlers[message[0]](link, *message[1:])
                else:
                    self.end_link(link, Ending(kind, data.decode(errors="replace")))

    def _accept(self, id: int) -> Link | None:
        if id not in self._disconnected:
            self.links[id] = Link(self, id)
        return self.links.get(id)

    def _receive(self) -> None:
        if not self.is_closed:
            silent = self._disconnected and set(self._disconnected)  # all that they sent is in this batch
            self.peer.take(self._arrivals.append)
            self._settle(has_news=False)
            if silent:
                self._disconnected -= silent

    def _settle(self, has_news: bool) -> None:
        has_news |= bool(self._arrivals)
        self._dispatch()
        if has_news and self._waiters and not self.is_closed:
            self._epoch += 1
            self.peer.set_epoch(self._epoch)

    def _attend(self) -> None:
        poller = select.poll()
        poller.register(self.wakeup, select.POLLIN)
        while not self.is_closed:
            seconds = self._timers[0][0] - time.monotonic() if self._timers else math.inf
            if poller.poll(max(0, min(seconds, 1)) * 1e3):
                os.eventfd_read(self.wakeup)
            try:
                with self.lock:
                    self._receive()
                    self._run_due()
            except Exception:  # a bug of ours, which should not leave everything else unanswered
                traceback.print_exc()

    def _run_due(self) -> None:
        has_news = bool(self._deferred)
        self.run_deferred()
        while self._timers and self._timers[0][0] <= time.monotonic() and not self.is_closed:
            heapq.heappop(self._timers)[2]()
            has_news = True
        self._settle(has_news)

    # From any thread

    def run(self, function: Callable[..., Result], *arguments: Any, has_news: bool = True) -> Result:
        """Calls it with the lock held. `has_news` is whether that may end another thread's wait."""
        if self.guard:
            self.guard.check()
        with self.lock:
            if self.is_closed:
                raise Error(self._why_closed)
            result = function(*arguments)
            if self._arrivals or has_news:
                self._settle(has_news)
            return result

    def wait_until(
        self, is_true: Callable[[], object], timeout: float | None = None, latency: float = SIGNAL_LATENCY_S
    ) -> bool:
        """`is_true` is called with the lock held. Returns False after the timeout."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        is_waiting = False
        if self.guard:
            self.guard.check()
        try:
            while True:
                with self.lock:
                    has_waited, is_waiting = is_waiting, False
                    if has_waited:
                        self._waiters -= 1
                        self._receive()
                    if is_true():
                        return True
                    if self.is_closed:
                        raise Error(self._why_closed)

                    left = deadline - time.monotonic()
                    if left <= 0 and has_waited:
                        return False
                    self._waiters += 1
                    epoch, is_waiting = self._epoch, True
                self.peer.wait(epoch, math.ceil(max(0, min(left, latency)) * 1e3))
        finally:
            if is_waiting:
                with self.lock:
                    self._waiters -= 1

    def ask(self, target: Contact | int, name: str, *arguments: Any) -> Any:
        """As Link.ask, but returns the answer."""
        answers: list[Any] = []
        self.run(lambda: self.link_to(target).ask(answers.append, name, *arguments))
        self.wait_until(lambda: answers)
        return answers[0]


def forget_all_in_child() -> None:
    for messenger in started:
        messenger.forget_in_child()


started: weakref.WeakSet[Messenger] = weakref.WeakSet()
os.register_at_fork(after_in_child=forget_all_in_child)
