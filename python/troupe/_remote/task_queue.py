"""A process's tasks of one shape. It leases workers from the driver's pool, and sends tasks straight to them.

A worker gets several tasks at a time only if they have been so short that the round trip would count. It
sends back those that then wait too long, so none is stuck behind another.
"""

import itertools
import math
import time
from collections import deque
from typing import TYPE_CHECKING, Any

from ..exceptions import TaskUnschedulableError, WorkerCrashedError
from .calls import NOT_STARTED, Call
from .messenger import Ending, Link, Messenger
from .placement import Shape
from .references import Packed, pack_error

if TYPE_CHECKING:
    from .runtime import Runtime

LEASE_S = 0.5  # after which other work gets its turn
PIPELINE_S, MAX_PIPELINE = 0.004, 256  # of work that a worker is sent ahead
MAX_WANTED = 1024

function_ids = itertools.count()


class Function:
    """A packed function. Each worker is sent it once, and keeps it for as long as this lives."""

    def __init__(self, messenger: Messenger, value: Packed, name: str) -> None:
        self.messenger, self.value, self.name, self.id = messenger, value, name, next(function_ids)
        self.links: set[Link] = set()
        self.seconds = math.inf  # that it last took

    def __del__(self) -> None:
        for link in self.links:
            self.messenger.defer(link.send, "forget function", self.id)


class Lease:
    def __init__(self, job: int, link: Link) -> None:
        self.job, self.link, self.ends = job, link, time.monotonic() + LEASE_S
        self.calls = 0
        self.seconds = 0.0  # that those should take; infinite if nothing may go behind them
        self.is_spent = False


class TaskQueue:
    """Needs the messenger's lock. A call's `kept` is its Function."""

    def __init__(self, runtime: "Runtime", shape: Shape) -> None:
        self.runtime, self._shape = runtime, shape
        self._pool = runtime.messenger.link_to(runtime.program.driver)
        self._queue: deque[Call] = deque()
        self._leases: dict[Link, Lease] = {}
        self._wanted = 0  # as the pool last heard
        self._is_advancing = False

    def add(self, call: Call) -> None:
        if self.runtime.host:
            self.runtime.host.note_child(call)
        if call.is_ready:
            self.take_ready(call)

    def take_ready(self, call: Call) -> None:
        if not call.is_done:
            self._queue.append(call)
        has_doubled = 2 * self._wanted < min(len(self._queue), MAX_WANTED)
        if call.is_done or len(self._queue) == 1 or has_doubled:  # otherwise an answer or a worker is coming
            self._advance()

    def has_queued(self) -> bool:
        return bool(self._queue)

    def _advance(self) -> None:
        self._is_advancing = False
        while self._queue and self._queue[0].is_done:  # it was cancelled
            self._queue.popleft()
        self._send_queued()
        for lease in [each for each in self._leases.values() if each.calls == 0]:
            del self._leases[lease.link]
            self._pool.send("return worker", lease.job, lease.is_spent, lease.link.ending is not None)

        wanted = min(len(self._queue), MAX_WANTED)
        has_halved = self._wanted > 0 and wanted <= self._wanted // 2
        if wanted > self._wanted or has_halved:
            self._wanted = wanted
            self._pool.send("want workers", self._shape, wanted, self.runtime.depth)
        if wanted and self._pool.ending:
            self.refuse(self._pool.ending.why)

    def _send_queued(self) -> None:
        """In rounds, so that the workers get equal shares."""
        queue, now = self._queue, time.monotonic()
        leases = [each for each in self._leases.values() if now < each.ends and not each.link.ending]
        while queue and leases:
            leases = [lease for lease in leases if queue and self._try_to_send(lease)]

    def _try_to_send(self, lease: Lease) -> bool:
        call = self._queue[0]
        if call.is_done:
            self._queue.popleft()
            return True

        # If a worker dies, nobody can tell which of its tasks had begun. So each that shares one must be able
        # to run again, and then runs alone.
        function: Function = call.kept
        seconds = function.seconds if call.retries and not call.was_lost else math.inf
        if lease.calls and (lease.seconds + seconds > PIPELINE_S or lease.calls >= MAX_PIPELINE):
            return False

        if lease.link not in function.links:
            function.links = {link for link in function.links if not link.ending} | {lease.link}
            wire = self.runtime.references.to_wire(function.value)
            lease.link.send("function", function.id, function.name, wire)
        self._queue.popleft().send(lease.link)
        lease.calls += 1
        lease.seconds += seconds
        return True

    def take_answer(self, call: Call, answer: Any) -> None:
        assert call.link
        lease = self._leases[call.link]
        lease.calls -= 1
        lease.seconds = lease.seconds * lease.calls / (lease.calls + 1) if lease.calls else 0
        if type(answer) is not Ending:
            call.kept.seconds = math.inf if answer[0] == NOT_STARTED or lease.is_spent else answer[1]

        if call.conclude(answer):
            self._queue.appendleft(call)
        elif type(answer) is Ending:
            tries = call.settings.retries + 1
            why = f"the worker of {call.settings.name} died, on try {tries} of {tries}: {answer.why}"
            call.fail(pack_error(WorkerCrashedError(why)))

        if not self._is_advancing:  # once for all the answers that have come together
            self._is_advancing = True
            self.runtime.messenger.call_soon(self._advance)

    def note_spent(self, link: Link) -> None:
        """That worker has run a function its max_calls times, and takes no more tasks."""
        if lease := self._leases.get(link):
            lease.is_spent, lease.ends = True, 0

    def kill_runner(self, call: Call) -> None:
        assert call.link
        self.runtime.messenger.end_link_to(
            self._leases[call.link].job, f"{call.settings.name} was cancelled by force"
        )

    # From the pool

    def take_worker(self, job: int) -> None:
        link = self.runtime.messenger.link_to(job)
        self._leases[link] = Lease(job, link)
        self._wanted = max(0, self._wanted - 1)
        self._advance()

    def refuse(self, why: str) -> None:
        self._wanted = 0
        while self._queue:
            call = self._queue.popleft()
            call.fail(pack_error(TaskUnschedulableError(f"{call.settings.name} cannot run: {why}")))
