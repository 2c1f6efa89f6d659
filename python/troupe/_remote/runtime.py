"""One process's part in a program: its references, its calls, and in the driver what the others share."""

import json
import os
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TextIO

from ..errors import Refused
from . import native
from .actor_proxy import ActorProxy
from .driver import Driver
from .generators import Items
from .messenger import Contact, Link, Messenger
from .placement import NODE_LABEL, Demand, Process, Program, Shape
from .references import BorrowedRef, ObjectRef, Packed, References
from .serialization import Serializer
from .store_client import StoreClient
from .task_queue import TaskQueue

if TYPE_CHECKING:
    from .host import Host

BRIEF_WAIT_S = 0.002  # for which a task keeps its CPUs


class Runtime:
    def __init__(
        self,
        messenger: Messenger,
        contact: Contact,
        scheduler: Contact,
        lease: int,
        node: str,
        program: Program,
    ) -> None:
        self.messenger, self.contact, self.node, self.program = messenger, contact, node, program
        self.scheduler, self.lease = scheduler, lease
        self.references = References(messenger, contact)
        self.store = StoreClient(self.references, node, program)
        self.serializer = Serializer(self.store)
        self.driver: Driver | None = None
        self.host: Host | None = None
        self.has_own_cluster = False
        self.depth = 0  # of the task that it is running
        self.items: dict[int, Items] = {}  # by the numbers of their calls
        self.dropped_actors: dict[str, int] = {}  # that have names, and have yet to end
        self._cluster_files: dict[int, TextIO] = {}  # by their leases
        self._queues: dict[Shape, TaskQueue] = {}
        self._proxies: weakref.WeakValueDictionary[int, ActorProxy] = weakref.WeakValueDictionary()

        messenger.handlers |= {
            "take worker": lambda link, shape, job: self._queues[shape].take_worker(job),
            "refuse workers": lambda link, shape, why: self._queues[shape].refuse(why),
            "spent": self._take_spent,
            "item": self._take_item,
            "cancel": lambda link, id, *how: self.cancel(self.references.shared.get(id), *how),
        }
        messenger.on_link_end.append(self._take_link_end)

    def inherit(self, shape: Shape) -> Shape:
        """What a task or an actor starts has its variables too."""
        own = dict(self.host.orders.shape.env) if self.host else {}
        return shape._replace(env=tuple(sorted((own | dict(shape.env)).items())))

    def queue_of(self, shape: Shape) -> TaskQueue:
        shape = self.inherit(shape)
        return self.messenger.run(
            lambda: self._queues.get(shape) or self._queues.setdefault(shape, TaskQueue(self, shape)),
            has_news=False,
        )

    def proxy_of(self, job: int, keeps_order: bool) -> ActorProxy:
        with self.messenger.lock:
            return self._proxies.setdefault(job, ActorProxy(self.messenger, job, keeps_order))

    def spawn(self, demand: Demand, process: Process | None, lease: int, seats: int = 0) -> int:
        """Submits an actor, or with no process a placement group. With no lease it is detached."""
        self._check_node(demand)
        job = self.messenger.peer.submit(demand, process, seats, lease)
        self.messenger.run(lambda: self.messenger.link_to(self.program.driver).send("follow", job, not lease))
        return job

    def _check_node(self, demand: Demand) -> None:
        """The scheduler would wait for it to join."""
        for key, _, name in (label.partition("=") for label in demand.labels):
            if key == NODE_LABEL:
                nodes = json.loads(self.messenger.peer.nodes())
                if not any(
                    node["name"] == name and node["state"] in ("up", "silent", "avoided") for node in nodes
                ):
                    raise Refused(f"the cluster has no node {name!r} that takes work")

    def load(self, wire: Packed) -> Any:
        """One that its sender still keeps."""
        return self.serializer.unpack(self.references.adopt_now([wire])[0])

    def wait_until(self, is_true: Callable[[], object], timeout: float | None = None) -> bool:
        """For other tasks, which may need this one's CPUs."""
        is_brief = timeout is not None and timeout <= BRIEF_WAIT_S
        if self.host is None or is_brief or not self.host.releases_cpus():
            return self.messenger.wait_until(is_true, timeout)
        if self.messenger.wait_until(is_true, BRIEF_WAIT_S):
            return True
        with self.host.blocked():
            return self.messenger.wait_until(is_true, timeout and timeout - BRIEF_WAIT_S)

    def cluster_file(self, lease: int) -> str:
        """The path of one, in memory, whose jobs end when the lease does."""
        if lease not in self._cluster_files:
            fields = dict(zip(("address", "token", "certificate"), self.scheduler, strict=True))
            file = open(native.memfd_create("cluster.yaml"), "w")
            print(json.dumps({"version": 1, **fields, "lease": f"{lease:x}"}), file=file, flush=True)
            self._cluster_files.setdefault(lease, file)
        return f"/proc/{os.getpid()}/fd/{self._cluster_files[lease].fileno()}"

    def close(self) -> None:
        """After the messenger."""
        self.store.close()
        for file in self._cluster_files.values():
            file.close()

    # With the messenger's lock

    def has_queued_tasks(self) -> bool:
        return any(queue.has_queued() for queue in self._queues.values())

    def cancel(self, ref: ObjectRef[Any] | None, force: bool, recursive: bool) -> None:
        if isinstance(ref, BorrowedRef):
            ref.link.send("cancel", ref.id, force, recursive)
        elif ref and ref.call:
            ref.call.cancel(force, recursive)

    def _take_spent(self, link: Link) -> None:
        for queue in self._queues.values():
            queue.note_spent(link)

    def _take_item(self, link: Link, number: int, index: int, offer: tuple[int, Sequence[Packed]]) -> None:
        self.items[number].add(link, index, offer)

    def _take_link_end(self, link: Link) -> None:
        if link.ending and (link.target == self.program.driver or link is self.messenger.loopback):
            for queue in self._queues.values():
                queue.refuse(f"the driver is gone: {link.ending.why}")
