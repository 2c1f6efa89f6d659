"""References, their values as they travel, and how long both live.

The process that makes a reference is its owner, and keeps its value. Within a process Python's own counting
does the work: there is one object for each reference. Another process that receives one borrows it, and the
owner keeps it until that process gives it back or its link ends. Whoever sends a reference keeps it until the
receiver has borrowed it, so it is never without a holder.
"""

import contextlib
import itertools
import os
import pickle
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from ..errors import Error
from ..exceptions import OwnerDiedError
from . import current
from .messenger import Contact, Ending, Link, Messenger

if TYPE_CHECKING:
    import concurrent.futures

    from .calls import Call

T = TypeVar("T")

ids = itertools.count(int.from_bytes(os.urandom(12)) << 48)
pickling = threading.local()  # `refs` collects those in the value that this thread is serializing


class Location(NamedTuple):
    """Of a block in a store. The file is one that the store's process has open."""

    node: str
    path: str
    inode: int
    offset: int
    is_spilled: bool
    trims: int  # of its arena, so far


class Failure:
    """Marks a value as an error. If nobody has looked at it by the time that it is dropped, its text is
    printed."""

    count = 0  # in this process so far

    def __init__(self, text: str = "") -> None:
        self.text, self.is_seen = text, False

    def __reduce__(self) -> tuple[Any, ...]:
        """The receiver answers for it from now on."""
        self.is_seen = True
        return Failure, (self.text,)

    def __del__(self) -> None:
        if self.text and not self.is_seen and sys.stderr:
            with contextlib.suppress(
                OSError, RuntimeError, ValueError
            ):  # it is closed, or in the middle of a write
                sys.stderr.write(f"troupe: nobody got the result of a call that failed {self.text}")


class Value(NamedTuple):
    """A pickle with its out-of-band buffers. A large one is in the block that is its first reference, and has
    only the parts' sizes here."""

    parts: Sequence[Any]
    refs: Sequence[Any] = ()  # on the wire, each is its owner and its id
    location: Location | None = None
    failure: Failure | None = None


Packed = bytes | Value  # most are only a pickle


def pack_error(error: Error) -> Value:
    return Value([pickle.dumps(error)], failure=Failure())


def has_failed(value: Packed | None) -> bool:
    return type(value) is Value and value.failure is not None


def overlook(values: Iterable[Packed | None]) -> None:
    for value in values:
        if type(value) is Value and value.failure:
            value.failure.is_seen = True


class Promise:
    """Its value is None until it is resolved. That, and adding callbacks, need the messenger's lock."""

    __slots__ = ("value", "callbacks", "__weakref__")

    def __init__(self) -> None:
        self.value: Packed | None = None
        self.callbacks: list[Callable[[], object]] | None = None

    def add_callback(self, callback: Callable[[], object]) -> None:
        if self.value is not None:
            callback()
        elif self.callbacks is None:
            self.callbacks = [callback]
        else:
            self.callbacks.append(callback)

    def resolve(self, value: Packed) -> None:
        if self.value is None:
            self.value = value
            if type(value) is Value and value.failure:
                Failure.count += 1
            if self.callbacks:
                callbacks, self.callbacks = self.callbacks, None
                for callback in callbacks:
                    callback()


def when_all(promises: Iterable[Promise], then: Callable[[], object]) -> None:
    left = 1

    def count() -> None:
        nonlocal left
        left -= 1
        if left == 0:
            then()

    for promise in promises:
        if promise.value is None:
            left += 1
            promise.add_callback(count)
    count()


class ObjectRef(Promise, Generic[T]):
    """A value that is somewhere on the cluster, or will be. `troupe.get` returns it."""

    __slots__ = ("id", "call")

    def __init__(self, value: Packed | None = None, call: "Call | None" = None) -> None:
        self.value, self.callbacks, self.id, self.call = value, None, next(ids), call

    def hex(self) -> str:
        return f"{self.id:036x}"

    def binary(self) -> bytes:
        return bytes.fromhex(self.hex())

    def future(self) -> "concurrent.futures.Future[T]":
        from .futures import future_of

        return future_of(self)

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        return asyncio.wrap_future(self.future()).__await__()

    def __repr__(self) -> str:
        return f"ObjectRef({self.hex()})"

    def __copy__(self) -> "ObjectRef[T]":
        return self

    def __deepcopy__(self, memo: object) -> "ObjectRef[T]":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Nobody can tell when the last copy of a user's own pickle is gone, so its references are kept for
        good."""
        references = current.require().references
        refs = getattr(pickling, "refs", None)
        if refs is None:
            references.pinned.add(self)
        else:
            refs.append(self)
        return load_ref, references.share(self)


def load_ref(owner: Contact, id: int) -> ObjectRef[Any]:
    references = current.require().references
    ref: ObjectRef[Any] | None = references.shared.get(id)
    if ref is None:
        (value,) = references.adopt_now([Value((), [(owner, id)])])
        assert isinstance(value, Value)
        (ref,) = value.refs
    return ref


class BorrowedRef(ObjectRef[Any]):
    __slots__ = ("owner", "link", "borrowing", "is_fetching")

    def __init__(self, owner: Contact, id: int, link: Link, borrowing: Promise) -> None:
        self.value = self.callbacks = self.call = None
        self.id, self.owner, self.link, self.borrowing, self.is_fetching = id, owner, link, borrowing, False

    def __del__(self) -> None:
        self.link.messenger.defer(self.link.send, "give back", self.id)


def owner_died(why: str) -> Value:
    return pack_error(
        OwnerDiedError(f"the process that made this reference is gone, and so is its value: {why}")
    )


class References:
    """Needs the messenger's lock, but for `share` and `adopt_now`."""

    def __init__(self, messenger: Messenger, contact: Contact) -> None:
        self.messenger, self.contact = messenger, contact
        self.shared: weakref.WeakValueDictionary[int, ObjectRef[Any]] = weakref.WeakValueDictionary()
        self.pinned: set[ObjectRef[Any]] = set()
        self._lent: defaultdict[Link, dict[int, list[ObjectRef[Any]]]] = defaultdict(
            dict
        )  # once for each loan
        self._offered: defaultdict[Link, dict[int, Sequence[Packed]]] = defaultdict(dict)

        messenger.handlers |= {
            "borrow": self._lend,
            "give back": self._take_back,
            "accepted": lambda link, offer: self._offered[link].pop(offer),
            "fetch": self._send_value,
        }
        messenger.on_link_end.append(self._forget)

    def are_needed(self) -> bool:
        """Whether another process would lose a value if this one ended."""
        return bool(self.pinned) or any(self._lent.values()) or self.has_offers()

    def has_offers(self) -> bool:
        return any(self._offered.values())

    def _forget(self, link: Link) -> None:
        self._lent.pop(link, None)
        self._offered.pop(link, None)

    # Sending

    def share(self, ref: ObjectRef[Any]) -> tuple[Contact, int]:
        self.shared[ref.id] = ref
        return ref.owner if isinstance(ref, BorrowedRef) else self.contact, ref.id

    def to_wire(self, value: Packed) -> Packed:
        """The caller keeps the value until the receiver has adopted this."""
        if isinstance(value, bytes) or not value.refs:
            return value
        return value._replace(refs=[self.share(ref) for ref in value.refs])

    def offer(self, link: Link, values: Sequence[Packed]) -> tuple[int, Sequence[Packed]]:
        """What to send for values that the caller does not keep. The receiver gives it to `accept`."""
        for value in values:
            if not isinstance(value, bytes) and value.refs and link.ending is None:
                number = next(self.messenger.numbers)
                self._offered[link][number] = values
                return number, [self.to_wire(value) for value in values]
        return 0, values

    def _lend(self, link: Link, number: int, ids: list[int]) -> None:
        for id in ids:
            if ref := self.shared.get(id):
                self._lent[link].setdefault(id, []).append(ref)
        link.answer(number)

    def _take_back(self, link: Link, id: int) -> None:
        if loans := self._lent[link].get(id):
            loans.pop()
            if not loans:
                del self._lent[link][id]

    def _send_value(self, link: Link, number: int, id: int) -> None:
        ref = self.shared.get(id) or ObjectRef(owner_died("it lost touch with those who held the reference"))
        ref.add_callback(lambda: link.answer(number, self.offer(link, [ref.value or b""])))

    # Receiving

    def adopt(self, wires: Sequence[Packed], then: Callable[[list[Packed]], object]) -> None:
        """Calls `then` with the values, once their references have been borrowed."""
        new: dict[Contact, tuple[Promise, list[int]]] = {}
        values = [
            wire
            if isinstance(wire, bytes)
            else wire._replace(
                refs=[self.shared.get(id) or self._create(owner, id, new) for owner, id in wire.refs]
            )
            for wire in wires
        ]
        for owner, (borrowing, ids) in new.items():
            self._borrow(owner, ids, borrowing)

        refs = (ref for value in values if isinstance(value, Value) for ref in value.refs)
        when_all({ref.borrowing for ref in refs if isinstance(ref, BorrowedRef)}, lambda: then(values))

    def _create(self, owner: Contact, id: int, new: dict[Contact, tuple[Promise, list[int]]]) -> BorrowedRef:
        borrowing, ids = new.setdefault(owner, (Promise(), []))
        ids.append(id)
        ref = self.shared[id] = BorrowedRef(owner, id, self.messenger.link_to(owner), borrowing)
        return ref

    def _borrow(self, owner: Contact, ids: list[int], borrowing: Promise) -> None:
        self.messenger.link_to(owner).ask(lambda _: borrowing.resolve(b""), "borrow", ids)

    def adopt_now(self, wires: Sequence[Packed]) -> Sequence[Packed]:
        for wire in wires:
            if not isinstance(wire, bytes) and wire.refs:
                adopted: list[Packed] = []
                self.messenger.run(self.adopt, wires, adopted.extend)
                self.messenger.wait_until(adopted.__len__)
                return adopted
        return wires

    def accept(
        self, link: Link, offer: tuple[int, Sequence[Packed]], then: Callable[[Sequence[Packed]], object]
    ) -> None:
        number, wires = offer
        if not number:
            then(wires)
            return

        def acknowledge(values: list[Packed]) -> None:
            link.send("accepted", number)
            then(values)

        self.adopt(wires, acknowledge)

    def request(
        self, result: Promise, link: Link, lost: Callable[[str], Value], name: str, *arguments: Any
    ) -> None:
        """Resolves `result` with the one value that is offered in answer."""

        def take(answer: Any) -> None:
            if isinstance(answer, Ending):
                result.resolve(lost(answer.why))
            else:
                self.accept(link, answer, lambda values: result.resolve(values[0]))

        link.ask(take, name, *arguments)

    def fetch(self, refs: Iterable[ObjectRef[Any]]) -> None:
        """A borrowed reference is resolved only after this."""
        for ref in refs:
            if type(ref) is BorrowedRef and not ref.is_fetching:
                ref.is_fetching = True
                if ref.link is self.messenger.loopback:
                    ref.resolve(owner_died("it was freed when all who held it had lost touch"))
                else:
                    self.request(ref, ref.link, owner_died, "fetch", ref.id)
