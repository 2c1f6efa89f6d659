"""What a program has one of, in its driver: the pool, the list of its jobs, and the stores of its nodes.

A detached actor outlives its program, so it is the driver of whatever it starts.
"""

import codecs
import contextlib
import json
import sys
import threading
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..errors import Error
from .messenger import JOB_ENDED, LINK_BROKEN, STDERR, STDOUT, Ending, Link
from .placement import NODE_LABEL, STOP_GRACE_MS, Demand, Orders, Shape
from .pool import Pool
from .references import Promise
from .store import Store

if TYPE_CHECKING:
    from .runtime import Runtime

STOP_TIMEOUT_S = 5
LAST_ANSWERS_S = 1  # for those of an actor that has ended, which may arrive after the scheduler's word
WARNING_S = 10

Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass
class Followed:
    is_detached: bool
    since: float = field(default_factory=time.monotonic)
    decoders: tuple[codecs.IncrementalDecoder, ...] = field(
        default_factory=lambda: (Decoder("replace"), Decoder("replace"))
    )


class Driver:
    """Needs the messenger's lock, but for `stop`."""

    def __init__(self, runtime: "Runtime", shows_output: bool) -> None:
        self._runtime, self._messenger, self._shows_output = runtime, runtime.messenger, shows_output
        self.store = Store(runtime.references, runtime.node, runtime.program)
        self.pool = Pool(runtime)
        self._jobs: dict[int, Followed] = {}
        self._stores: dict[str, int | Ending] = {}
        self._starting_stores: dict[str, Promise] = {}
        self._unchecked: list[int] = []

        self._messenger.handlers |= {"follow": self._follow, "find store": self._find_store}
        self._messenger.arrival_handlers |= {
            STDOUT: lambda job, data: self._show(job, data, is_stderr=False),
            STDERR: lambda job, data: self._show(job, data, is_stderr=True),
            JOB_ENDED: self._take_end,
        }

    def stop(self) -> None:
        """Ends the program's jobs, and waits for their last output. Its lease would end them too, a second
        later."""

        def own_jobs() -> list[int]:
            return [job for job, followed in self._jobs.items() if not followed.is_detached]

        self.pool.close()
        with contextlib.suppress(Error):
            for job in self._messenger.run(own_jobs):
                self._messenger.peer.cancel(job, "the program that started it has ended", STOP_GRACE_MS, True)
            self._messenger.wait_until(lambda: not own_jobs(), STOP_TIMEOUT_S)

    # Jobs

    def _follow(self, link: Link, job: int, is_detached: bool) -> None:
        self._jobs[job] = Followed(is_detached)
        self._messenger.peer.follow(job)
        self._unchecked.append(job)
        if len(self._unchecked) == 1:
            self._messenger.call_later(WARNING_S, self._check_jobs)

    def _show(self, job: int, data: bytes, is_stderr: bool) -> None:
        stream = sys.stderr if is_stderr else sys.stdout
        if self._shows_output and stream:
            with contextlib.suppress(OSError, ValueError):  # it is closed
                stream.write(self._jobs[job].decoders[is_stderr].decode(data))
                stream.flush()

    def _take_end(self, job: int, why: bytes) -> None:
        """If its node has fallen silent, this comes long before its link would end."""
        del self._jobs[job]
        self._stores = {node: store for node, store in self._stores.items() if store != job}
        self._messenger.call_later(
            LAST_ANSWERS_S, lambda: self._messenger.end_link_to(job, why.decode(errors="replace"))
        )

    def _check_jobs(self) -> None:
        waited = {
            job: time.monotonic() - self._jobs[job].since for job in self._unchecked if job in self._jobs
        }
        self._unchecked = [job for job, seconds in waited.items() if seconds < WARNING_S]
        if self._unchecked:
            self._messenger.call_later(WARNING_S, self._check_jobs)
        due = [job for job, seconds in waited.items() if seconds >= WARNING_S]
        threading.Thread(target=self._warn_if_queued, args=[due], daemon=True).start()

    def _warn_if_queued(self, jobs: list[int]) -> None:
        with contextlib.suppress(Error):
            for job in jobs:
                (status,) = json.loads(self._messenger.peer.status(job))
                if status["state"] == "queued" and "reason" in status:
                    print(
                        f"troupe: {status['kind']} {job} has not started: {status['reason']}", file=sys.stderr
                    )
                    return

    # Stores

    def _find_store(self, link: Link, number: int, node: str) -> None:
        if node == self._runtime.node:
            link.answer(number, self._runtime.contact)
        elif isinstance(self._stores.get(node), int):
            link.answer(number, self._stores[node])
        else:
            if node not in self._starting_stores:
                self._starting_stores[node] = Promise()
                threading.Thread(target=self._start_store, args=[node], daemon=True).start()
            self._starting_stores[node].add_callback(lambda: link.answer(number, self._stores[node]))

    def _start_store(self, node: str) -> None:
        def announce(store: int | Ending) -> None:
            self._stores[node] = store
            self._starting_stores.pop(node).resolve(b"")

        runtime, shape = self._runtime, Shape(Demand(labels=(f"{NODE_LABEL}={node}",)))
        try:
            process = Orders(runtime.program, shape, is_store=True).as_process()
            store: int | Ending = runtime.spawn(shape.demand, process, runtime.lease)
        except Error as problem:
            store = Ending(LINK_BROKEN, str(problem))
        with contextlib.suppress(Error):
            self._messenger.run(announce, store)
