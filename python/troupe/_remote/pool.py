"""A program's workers for tasks, which its driver leases to whichever of its processes has some.

Each worker is an actor to the scheduler. It holds its CPUs only while it has work, and its process is kept
for the next. A worker that holds them is leased at once. Anything that needs the scheduler is left to the
pool's thread.
"""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..errors import Error
from .messenger import Ending, Link
from .placement import RELEASE, STOP_GRACE_MS, TAKE_IF_FREE, Orders, Shape
from .task_queue import LEASE_S

if TYPE_CHECKING:
    from .runtime import Runtime

POLL_S = 0.05  # also how long an idle worker keeps its CPUs
IDLE_S, IDLE_WITH_GPU_S = 30, 1  # after which it ends
STARVED_S = 5  # after which a new worker is queued, though an idle one is waiting for its node
SCHEDULER_TIMEOUT_S = 30
MAX_STARTING, MAX_STARTING_WITHOUT_CPUS, MAX_FAILED_STARTS = 32, 4, 3


@dataclass(eq=False)
class Worker:
    job: int
    group: "Workers"
    holder: Link | None = None
    is_ready: bool = False
    is_blocked: bool = False  # its task waits for something, and has released its CPUs
    is_retiring: bool = False
    has_cpus: bool = True
    has_cpus_since: float = field(default_factory=time.monotonic)
    idle_since: float = field(default_factory=time.monotonic)

    @property
    def is_idle(self) -> bool:
        return self.holder is None and not self.is_retiring


@dataclass(eq=False)
class Want:
    count: int
    depth: int  # of nested tasks; the deepest go first, since the others wait for them
    served_at: float = 0

    @property
    def order(self) -> tuple[int, float]:
        return -self.depth, self.served_at


@dataclass(eq=False)
class Workers:
    """Those of one shape."""

    shape: Shape
    all: list[Worker] = field(default_factory=list)
    wants: dict[Link, Want] = field(default_factory=dict)
    served_at: float = 0  # or began to wait
    was_full_at: float = -math.inf
    failed_starts: int = 0

    def count_lacking(self) -> int:
        coming = sum(worker.is_idle and worker.has_cpus for worker in self.all)
        return sum(want.count for want in self.wants.values()) - coming

    def order(self) -> tuple[int, float]:
        return min(-want.depth for want in self.wants.values()), self.served_at


class Pool:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime, self._messenger, self._peer = runtime, runtime.messenger, runtime.messenger.peer
        self._groups: dict[Shape, Workers] = {}
        self._workers: dict[int, Worker] = {}
        self._changed = threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="troupe pool", daemon=True)
        self._thread.start()

        self._messenger.handlers |= {
            "want workers": self._take_want,
            "return worker": self._take_back,
            "blocked": self._take_blocked,
        }
        self._messenger.on_link_end.append(self._take_link_end)

    def close(self) -> None:
        self._is_closed = True
        self._changed.set()
        self._thread.join()

    def start_ahead(self, shape: Shape, most: int) -> None:
        group = self._messenger.run(self._group_of, shape)
        for _ in range(min(most, self._peer.count_room(shape.demand))):
            self._release(self._start(group))

    # With the messenger's lock

    def _group_of(self, shape: Shape) -> Workers:
        return self._groups.get(shape) or self._groups.setdefault(shape, Workers(shape))

    def _take_want(self, link: Link, shape: Shape, count: int, depth: int) -> None:
        group = self._group_of(shape)
        if not group.wants:
            group.served_at = time.monotonic()
        if count:
            group.wants[link] = Want(count, depth, group.wants[link].served_at if link in group.wants else 0)
        else:
            group.wants.pop(link, None)
        self._lease(group)

    def _lease(self, group: Workers) -> None:
        for worker in group.all:
            if not group.wants:
                return
            if worker.is_ready and worker.has_cpus and worker.is_idle and not self._has_had_turn(worker):
                link, want = min(group.wants.items(), key=lambda each: each[1].order)
                want.count -= 1
                if want.count == 0:
                    del group.wants[link]
                worker.holder = link
                want.served_at = group.served_at = time.monotonic()
                link.send("take worker", group.shape, worker.job)
        if group.wants:
            self._changed.set()

    def _has_had_turn(self, worker: Worker) -> bool:
        """It must then ask for its CPUs again, behind whatever else is queued."""
        return worker.is_ready and time.monotonic() - worker.has_cpus_since > LEASE_S

    def _take_back(self, link: Link, job: int, is_spent: bool, is_lost: bool) -> None:
        worker = self._workers.get(job)
        if worker is None or worker.holder is not link:
            return
        worker.holder, worker.is_blocked, worker.idle_since = None, False, time.monotonic()
        if is_lost:
            self._kill(worker, "its task was cancelled, or its caller could not reach it")
        elif is_spent:
            worker.is_retiring, worker.idle_since = True, -math.inf
            self._changed.set()
        self._lease(worker.group)

    def _take_blocked(self, link: Link, job: int, is_blocked: bool) -> None:
        if worker := self._workers.get(job):
            worker.is_blocked, worker.group.was_full_at = is_blocked, -math.inf
            self._changed.set()

    def _take_link_end(self, link: Link) -> None:
        assert link.ending
        for group in self._groups.values():
            group.wants.pop(link, None)
        for worker in [each for each in self._workers.values() if each.holder is link]:
            self._kill(worker, "the caller of its task is gone")

        if isinstance(link.target, int) and (lost := self._workers.get(link.target)):
            self._kill(lost, "the driver could not reach it")
            lost.group.failed_starts += not lost.is_ready
            if lost.group.failed_starts >= MAX_FAILED_STARTS:
                self._refuse(lost.group, f"its worker did not start: {link.ending.why}")

    def _refuse(self, group: Workers, why: str) -> None:
        for link in group.wants:
            link.send("refuse workers", group.shape, why)
        group.wants.clear()
        group.failed_starts = 0

    def _add(self, worker: Worker) -> None:
        def take_greeting(answer: Any) -> None:
            if not isinstance(answer, Ending):
                worker.is_ready, worker.group.failed_starts = True, 0
                worker.has_cpus_since = worker.idle_since = time.monotonic()
                self._lease(worker.group)

        self._workers[worker.job] = worker
        worker.group.all.append(worker)
        self._messenger.link_to(worker.job).ask(take_greeting, "ping")
        self._changed.set()

    def _kill(self, worker: Worker, why: str, grace_ms: int = 0) -> None:
        if self._workers.pop(worker.job, None):
            worker.group.all.remove(worker)
            worker.group.was_full_at = -math.inf
            self._peer.cancel(worker.job, why, grace_ms, False)
            self._changed.set()

    def _retire(self, worker: Worker) -> None:
        """One that owns values which are still needed stays, and is asked again later."""

        def take_answer(is_needed: Any) -> None:
            if not is_needed:
                self._kill(worker, "it was no longer needed", STOP_GRACE_MS)
            worker.is_retiring = is_spent
            worker.idle_since = time.monotonic()

        is_spent, worker.is_retiring, worker.idle_since = worker.is_retiring, True, math.inf
        self._messenger.link_to(worker.job).ask(take_answer, "is needed")

    def _choose_idle(self) -> list[Worker]:
        """Retires those that have been idle for long, and returns those that should release their CPUs."""
        now, chosen = time.monotonic(), []
        is_contended = any(group.wants for group in self._groups.values())
        for worker in [each for each in self._workers.values() if each.holder is None]:
            idle_s = now - worker.idle_since
            if worker.is_ready and idle_s > (IDLE_WITH_GPU_S if worker.group.shape.demand.gpus else IDLE_S):
                self._retire(worker)
            is_unwanted = not worker.group.wants and (is_contended or idle_s > POLL_S)
            if worker.has_cpus and (is_unwanted or worker.is_retiring or self._has_had_turn(worker)):
                worker.has_cpus = False
                chosen.append(worker)
        return chosen

    def _give_cpus(self, worker: Worker) -> None:
        worker.has_cpus, worker.has_cpus_since = True, time.monotonic()
        self._lease(worker.group)

    # The pool's thread

    def _run(self) -> None:
        answered_at = time.monotonic()
        while not self._is_closed:
            self._changed.clear()
            try:
                self._balance()
                answered_at = time.monotonic()
            except Error as problem:
                if time.monotonic() - answered_at > SCHEDULER_TIMEOUT_S:
                    for group in list(self._groups.values()):
                        self._messenger.run(self._refuse, group, str(problem))
                time.sleep(POLL_S)

            is_busy = self._look(
                lambda: any(
                    group.wants or any(each.has_cpus for each in group.all) for group in self._groups.values()
                )
            )
            self._changed.wait(POLL_S if is_busy else IDLE_WITH_GPU_S)

    def _look(self, function: Callable[[], Any]) -> Any:
        return self._messenger.run(function, has_news=False)

    def _balance(self) -> None:
        for worker in self._look(self._choose_idle):
            self._release(worker)
        wanting = self._look(
            lambda: sorted((each for each in self._groups.values() if each.wants), key=Workers.order)
        )
        for group in wanting:
            try:
                self._grow(group)
            except ValueError as problem:
                self._messenger.run(self._refuse, group, str(problem))

    def _release(self, worker: Worker) -> None:
        worker.has_cpus = False
        try:
            has_place = self._peer.hold_cpus(worker.job, RELEASE)
        except Error:
            worker.has_cpus = True
            raise
        if not has_place:
            self._messenger.run(self._kill, worker, "it was no longer needed")
        for group in list(self._groups.values()):
            group.was_full_at = -math.inf

    def _grow(self, group: Workers) -> None:
        if time.monotonic() - group.was_full_at < POLL_S:
            return

        spares = self._look(lambda: [each for each in group.all if each.is_idle and not each.has_cpus])
        for worker in sorted(spares, key=lambda each: (each.is_ready, each.idle_since), reverse=True):
            if self._look(group.count_lacking) > 0 and self._peer.hold_cpus(worker.job, TAKE_IF_FREE):
                self._messenger.run(self._give_cpus, worker)

        if (lacking := self._look(lambda: self._count_to_start(group))) <= 0:
            return
        room = self._peer.count_room(group.shape.demand)
        if room == 0:
            group.was_full_at = time.monotonic()
            room = self._look(lambda: self._is_starving(group))
        for _ in range(min(lacking, room)):
            self._start(group)

    def _count_to_start(self, group: Workers) -> int:
        most = MAX_STARTING if group.shape.demand.cpus >= 1 else MAX_STARTING_WITHOUT_CPUS
        return min(group.count_lacking(), most - sum(not worker.is_ready for worker in group.all))

    def _is_starving(self, group: Workers) -> bool:
        """Whether one worker should take a place in the scheduler's queue."""
        is_served = any(worker.has_cpus and not worker.is_blocked for worker in group.all)
        has_spare = any(worker.is_idle for worker in group.all)
        return not is_served and (not has_spare or time.monotonic() - group.served_at > STARVED_S)

    def _start(self, group: Workers) -> Worker:
        runtime = self._runtime
        process = Orders(runtime.program, group.shape).as_process()
        worker = Worker(runtime.spawn(group.shape.demand, process, runtime.lease), group)
        self._messenger.run(self._add, worker)
        return worker
