"""A process that a node has started for a program: a worker of tasks, an actor, or the node's store."""

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..errors import Error
from . import current
from .calls import Call
from .driver import Driver
from .executor import ActorExit, Executor
from .messenger import STOP, Link, Messenger
from .objects import get
from .placement import RELEASE, STOP_GRACE_MS, TAKE, Orders, take_orders
from .references import ObjectRef
from .runtime import Runtime
from .store import Store

RELEASE_AGAIN_S = 5  # since a scheduler that restarts forgets it
LAST_ANSWERS_S = 10
IDLE_POLL_S = 0.02


class Creation(NamedTuple):
    """What a caller packs for a new actor."""

    kind: type
    positional: tuple[Any, ...]
    keywords: dict[str, Any]
    is_async: bool
    max_concurrency: int


class Host:
    def __init__(self, runtime: Runtime, orders: Orders, job: int, start: int) -> None:
        self.runtime, self.orders, self.job, self.was_restarted = runtime, orders, job, start > 0
        self.executor = Executor(runtime, is_actor=orders.creation is not None)
        self.kind: type | None = None  # an actor's class
        self.keeps_order, self.is_trial, self._is_stopped = True, False, False
        self._messenger = runtime.messenger
        self._blocked, self._cpus_lock = 0, threading.Lock()

        self._messenger.arrival_handlers[STOP] = self._take_stop
        self._messenger.handlers |= {
            "is needed": self._say_if_needed,
            "say when idle": self._say_when_idle,
            "crash": lambda link, number: os.kill(os.getpid(), signal.SIGKILL),
        }

    # With the messenger's lock

    def _take_stop(self, source: int, data: bytes) -> None:
        """An idle process exits in good order, so that an actor's files are flushed."""
        if self.executor.task:
            os._exit(0)
        self._is_stopped = True
        self.executor.exit_reason = self.executor.exit_reason or "it was stopped"

    def _say_when_idle(self, link: Link, number: int) -> None:
        has_own_calls = any(
            each.target == self.job and each.awaited for each in self._messenger.links.values()
        )
        if self.executor.queue or self.executor.begun or has_own_calls:
            self._messenger.call_later(IDLE_POLL_S, lambda: self._say_when_idle(link, number))
        else:
            link.answer(number)

    def _say_if_needed(self, link: Link, number: int) -> None:
        self._messenger.run_deferred()
        has_calls = self.runtime.has_queued_tasks() or any(
            each.awaited for each in self._messenger.links.values()
        )
        link.answer(number, has_calls or self.runtime.references.are_needed())

    def note_child(self, call: Call) -> None:
        children = self.executor.children
        if self.executor.task:
            if len(children) % 1024 == 1023:
                children[:] = [each for each in children if not each.is_done]
            children.append(call)

    # Any thread

    def releases_cpus(self) -> bool:
        """While it waits for a value."""
        return self.executor.task is not None or self.is_trial

    @contextlib.contextmanager
    def blocked(self) -> Iterator[None]:
        """The CPUs are taken back at once, even if that oversubscribes the node for a while, as in Ray."""
        try:
            self._count_blocked(1)
            yield
        finally:
            self._count_blocked(-1)

    def _count_blocked(self, change: int) -> None:
        with self._cpus_lock:
            self._blocked += change
            if self._blocked != (change > 0):  # another thread is blocked too
                return
            if self.orders.shape.demand.cpus > 0:
                with contextlib.suppress(Error):
                    self._messenger.peer.hold_cpus(self.job, RELEASE if self._blocked else TAKE)
            self._messenger.run(self._report_blocked, has_news=False)

    def _report_blocked(self) -> None:
        self._messenger.link_to(self.runtime.program.driver).send("blocked", self.job, self._blocked > 0)

    def _keep_cpus_released(self) -> None:
        while True:
            time.sleep(RELEASE_AGAIN_S)
            with self._cpus_lock, contextlib.suppress(Error):
                if self._blocked:
                    self._messenger.peer.hold_cpus(self.job, RELEASE)

    # The main thread

    def serve(self) -> None:
        if self.orders.shape.demand.cpus > 0:
            threading.Thread(target=self._keep_cpus_released, daemon=True).start()
        if self.orders.creation is None:
            self.executor.serve(self.executor.run)
            return

        try:
            serve = self._create_actor()
        except ActorExit:
            self.executor.exit_reason = "it has exited"
        except Exception:
            self.executor.exit_reason = f"its constructor failed:\n{traceback.format_exc().rstrip()}"
            print(f"troupe: actor {self.job} ends, since {self.executor.exit_reason}", file=sys.stderr)
        else:
            serve()
            self._shut_down_instance()
        if not self._is_stopped:  # otherwise the scheduler knows whether it should start again
            self._end_actor()

    def _shut_down_instance(self) -> None:
        try:
            getattr(self.executor.instance, "__ray_shutdown__", lambda: None)()
        except Exception:
            traceback.print_exc()
        self.executor.instance = None

    def _create_actor(self) -> Callable[[], None]:
        """Returns what serves its calls."""
        executor, runtime = self.executor, self.runtime
        creation: Creation = runtime.load(self.orders.creation or b"")
        positional = [get(each) if isinstance(each, ObjectRef) else each for each in creation.positional]
        keywords = {
            key: get(each) if isinstance(each, ObjectRef) else each for key, each in creation.keywords.items()
        }
        self.kind, count = creation.kind, creation.max_concurrency
        self.keeps_order = count == 1 and not creation.is_async
        if self.keeps_order:
            executor.instance = creation.kind(*positional, **keywords)
            return lambda: executor.serve(executor.run)

        from .concurrency import EventLoop, serve_on_threads  # asyncio would slow every worker's start

        if not creation.is_async:
            executor.instance = creation.kind(*positional, **keywords)
            return lambda: serve_on_threads(executor, count)
        loop = EventLoop(executor)
        executor.instance = loop.call(lambda: creation.kind(*positional, **keywords))
        return lambda: loop.serve(count)

    def _end_actor(self) -> None:
        """For good, once its callers have all its answers. An answered ping shows that."""
        pings: list[Any] = []

        def ping_all() -> int:
            return len([link.ask(pings.append, "ping") for link in self._messenger.links.values()])

        count = self._messenger.run(ping_all)
        self._messenger.wait_until(
            lambda: len(pings) == count and not self.runtime.references.has_offers(), LAST_ANSWERS_S
        )
        with contextlib.suppress(Error):
            self._messenger.peer.cancel(self.job, self.executor.exit_reason or "", STOP_GRACE_MS, True)


def enter_program(orders: Orders) -> Orders:
    """Makes this process look to the program's code as the driver does."""
    program = orders.program
    if program.python_version != sys.version_info[:2]:
        wanted = ".".join(map(str, program.python_version))
        sys.exit(
            f"troupe: the program runs in Python {wanted}, and {sys.executable} is {sys.version.split()[0]}; "
            "start the node from a matching environment, or with TROUPE_PYTHON"
        )

    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, int(orders.shape.demand.cpus))))
    if program.uploads_folder:
        program = program._replace(folder=os.getcwd())
    with contextlib.suppress(OSError):  # this node may not have it
        os.chdir(program.folder)
    sys.path[:0] = [program.folder, *program.path] if program.uploads_folder else program.path
    return orders._replace(program=program)


def main() -> None:
    job, start, heartbeat_ms = map(int, sys.argv[1:])
    del sys.argv[1:]
    orders = enter_program(take_orders())
    messenger = Messenger()
    contact, scheduler, lease, node = messenger.peer.open_actor(messenger.wakeup, job, start, heartbeat_ms)
    program = orders.program._replace(driver=contact, lease=lease) if orders.is_detached else orders.program

    runtime = current.runtime = Runtime(messenger, contact, scheduler, lease, node, program)
    host = runtime.host = Host(runtime, orders, job, start)
    if orders.is_detached:
        runtime.driver = Driver(runtime, shows_output=True)
    elif orders.is_store:
        Store(runtime.references, runtime.node, program)

    # A worker may end at any time, so the jobs that its tasks submit last as long as the program.
    os.environ["TROUPE_CLUSTER"] = runtime.cluster_file(program.lease if orders.creation is None else lease)
    messenger.start(contact)
    host.serve()
