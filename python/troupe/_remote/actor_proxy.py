"""A process's calls to one actor. They keep their order, also when they are tried again.

If the actor runs several at a time, one that waits for its arguments lets the others pass.
"""

from collections import deque
from typing import Any

from ..exceptions import ActorDiedError, ActorUnavailableError
from .calls import Call
from .messenger import ACTOR_GONE, ACTOR_NOT_FOUND, LINK_BROKEN, Ending, Messenger
from .references import pack_error


class ActorProxy:
    """Needs the messenger's lock."""

    def __init__(self, messenger: Messenger, job: int, keeps_order: bool) -> None:
        self._messenger, self._job, self._keeps_order = messenger, job, keeps_order
        self._waiting: deque[Call] = deque()  # the first for its dependencies, and the others behind it
        self._retried: list[Call] = []

    def add(self, call: Call) -> None:
        if call.is_ready and not self._waiting and not self._retried:
            call.send(self._messenger.link_to(self._job))
        elif call.is_ready or self._keeps_order:
            self._waiting.append(call)

    def take_ready(self, call: Call) -> None:
        if not self._keeps_order:
            self._waiting.append(call)
        self._send_waiting()

    def _send_waiting(self) -> None:
        while self._waiting and self._waiting[0].is_ready and not self._retried:
            call = self._waiting.popleft()
            if not call.is_done:
                call.send(self._messenger.link_to(self._job))

    def take_answer(self, call: Call, answer: Any) -> None:
        if type(answer) is Ending and answer.kind in (ACTOR_GONE, ACTOR_NOT_FOUND):
            call.retries = 0
        if call.conclude(answer):
            self._retried.append(call)
            if len(self._retried) == 1:  # once all that were lost with it are here
                self._messenger.call_soon(self._retry)
        elif type(answer) is Ending:
            kind, what = (
                (ActorUnavailableError, "cannot be reached")
                if answer.kind in (LINK_BROKEN, ACTOR_NOT_FOUND)
                else (ActorDiedError, "died")
            )
            call.fail(pack_error(kind(f"{call.settings.name}: actor {self._job} {what}: {answer.why}")))

    def _retry(self) -> None:
        self._waiting.extendleft(reversed(self._retried))
        self._retried.clear()
        self._send_waiting()

    def kill_runner(self, call: Call) -> None:
        """Only a task is cancelled by force."""
        call.cancel(force=False, recursive=True)
