"""A call of a task or a method, as its caller sees it: from its arguments to its results."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ..exceptions import TaskCancelledError
from .generators import Items, ObjectRefGenerator
from .messenger import Ending, Link
from .references import ObjectRef, Packed, has_failed, overlook, pack_error, when_all
from .serialization import SCALARS

if TYPE_CHECKING:
    from .runtime import Runtime

STREAMING = -1  # in place of a number of results

# How a call has gone, in its answer.
DONE, RETRYABLE, NOT_STARTED = range(3)


class CallSettings(NamedTuple):
    name: str
    returns: int = 1
    retries: int = 0  # negative for no limit
    retry_exceptions: bool | bytes = False  # or a pickle of their classes


class Sender(Protocol):
    """What brings calls to a process: an actor's proxy, or the queue of tasks of one shape."""

    def add(self, call: "Call") -> None: ...
    def take_ready(self, call: "Call") -> None: ...  # its dependencies are resolved, or it has ended unsent
    def take_answer(self, call: "Call", answer: Any) -> None: ...
    def kill_runner(self, call: "Call") -> None: ...


class Call:
    """All but the constructor and `submit` need the messenger's lock."""

    def __init__(
        self,
        runtime: "Runtime",
        sender: Sender,
        target: int | str,  # a function's id, or a method's name
        settings: CallSettings,
        positional: Sequence[Any],
        keywords: dict[str, Any],
        kept: Any,  # which must outlive the call
    ) -> None:
        self.runtime, self.sender, self.kept = runtime, sender, kept
        self.target, self.settings = target, settings
        self.places: Sequence[int | str] = ()
        self.dependencies: Sequence[ObjectRef[Any]] = ()
        is_plain = not keywords and SCALARS.issuperset(map(type, positional))
        if not is_plain:
            positional = self._take_dependencies(list(positional), keywords)
        self.arguments = runtime.serializer.pack((positional, keywords), is_plain)

        self.results: list[ObjectRef[Any]] = (
            [ObjectRef(None, self)]
            if settings.returns <= 1
            else [ObjectRef(None, self) for _ in range(settings.returns)]
        )
        self.items: Items | None = None
        self.retries = settings.retries
        self.is_ready = not self.dependencies
        self.is_done = self.is_cancelled = self.was_lost = False
        self.link: Link | None = None  # while it awaits its answer
        self.number = 0

    def _take_dependencies(self, positional: list[Any], keywords: dict[str, Any]) -> list[Any]:
        """An argument that is a reference stands for its value. One inside an argument stays a reference."""
        given: list[tuple[Any, Any]] = [*enumerate(positional), *keywords.items()]
        found = {place: each for place, each in given if isinstance(each, ObjectRef)}
        for place in found:
            (positional if isinstance(place, int) else keywords)[place] = None
        self.places, self.dependencies = list(found), list(found.values())
        return positional

    def submit(self) -> Any:
        """Returns what `.remote()` does."""
        returns = self.settings.returns
        returned: Any = self.results[0] if returns == 1 else list(self.results) if returns > 1 else None
        if returns == STREAMING:
            self.items = Items(self.runtime)
            returned = ObjectRefGenerator(self.items, self.results[0])
        self.runtime.messenger.run(self._start, has_news=False)
        return returned

    def _start(self) -> None:
        self.sender.add(self)
        if self.dependencies:
            self.runtime.references.fetch(self.dependencies)
            when_all(self.dependencies, self._take_dependencies_soon)

    def _take_dependencies_soon(self) -> None:
        """Or a failure would go down a long chain of tasks by recursion."""
        self.runtime.messenger.call_soon(self._become_ready)

    def _become_ready(self) -> None:
        if not self.is_ready:
            self.is_ready = True
            for dependency in self.dependencies:
                if dependency.value and has_failed(dependency.value):
                    self.fail(dependency.value)
            self.sender.take_ready(self)

    def send(self, link: Link) -> None:
        to_wire = self.runtime.references.to_wire
        wires = [to_wire(self.arguments)]
        for dependency in self.dependencies:
            wires.append(to_wire(dependency.value or b""))
        settings = self.settings
        self.link = link
        self.number = link.ask(
            self._take_answer,
            "call",
            self.target,
            self.runtime.depth,
            wires,
            self.places,
            settings.returns,
            settings.retry_exceptions,
        )
        if self.items is not None:
            self.runtime.items[self.number] = self.items

    def _take_answer(self, answer: Any) -> None:
        if self.items is not None:
            del self.runtime.items[self.number]
        self.sender.take_answer(self, answer)

    def conclude(self, answer: Any) -> bool:
        """Takes an answer, or the end of its link. Returns whether the call should be sent again."""
        link, self.link = self.link, None
        assert link
        outcome = RETRYABLE if type(answer) is Ending else answer[0]
        goes_again = not self.is_cancelled and (
            outcome == NOT_STARTED or (outcome == RETRYABLE and self.retries != 0)
        )
        if goes_again and outcome == RETRYABLE:
            self.retries -= 1
            self.was_lost = True

        if self.is_cancelled and outcome in (RETRYABLE, NOT_STARTED):
            self._fail_as_cancelled()
        if type(answer) is not Ending:
            self.runtime.references.accept(
                link, answer[2], overlook if goes_again or self.is_done else self._finish
            )
        return goes_again

    def _finish(self, values: Sequence[Packed]) -> None:
        if self.is_done:
            return
        self.is_done = True
        if len(values) < len(self.results):  # one error
            values = [values[0]] * len(self.results)
        for result, value in zip(self.results, values, strict=True):
            result.call = None
            result.resolve(value)
        self.results, self.dependencies, self.arguments, self.items = [], (), b"", None

    def fail(self, error: Packed) -> None:
        self._finish([error])

    def _fail_as_cancelled(self) -> None:
        self.fail(pack_error(TaskCancelledError(f"{self.settings.name} was cancelled")))

    def cancel(self, force: bool, recursive: bool) -> None:
        if self.is_done:
            return
        self.is_cancelled = True
        if self.link is None:
            self._fail_as_cancelled()
            self.is_ready = True
            self.sender.take_ready(self)
        elif force:
            self.sender.kill_runner(self)
        else:
            self.link.send("interrupt", self.number, recursive)
