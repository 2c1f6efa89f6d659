"""The operation in which the workers learn of each other's requests, and agree that they have regrouped.

After a failure one worker may pass a vote in the old group, and another in the new. So none of them acts on a
regroup that it sees by itself.
"""

import pickle

from ... import _engine
from ...errors import Error
from .host import Host
from .progress import Requests


class Exchange:
    def __init__(self, host: Host, follows_membership: bool) -> None:
        self._host, self._group, self._metrics = host, host.parts.group, host.parts.metrics
        self._follows_membership = follows_membership
        self._membership: tuple[int, int, int] | None = None  # of which the callbacks have been told
        self.has_regrouped = False  # alike on all workers

    def _current_membership(self) -> tuple[int, int, int]:
        return self._group.generation, self._group.rank, self._group.world_size

    def _has_seen_regroup(self) -> bool:
        return self._follows_membership and self._membership != self._current_membership()

    def note_membership(self) -> None:
        self._membership, self.has_regrouped = self._current_membership(), False

    def has_news(self) -> bool:
        return bool(self._host.progress.requests) or self._has_seen_regroup()

    def run(self, hook: str) -> None:
        """Most hooks ask for nothing, so the workers first vote on whether any has."""
        name = f"the vote that follows {hook}"
        logged, news = self._group.tally(name, lambda: (len(self._metrics.pending), self.has_news()))
        if logged:
            self._metrics.publish()
        if news:
            self.share_news()

    def share_news(self) -> None:
        progress = self._host.progress
        ours = pickle.dumps((progress.requests, self._has_seen_regroup()))
        everyone, regroups = zip(
            *map(pickle.loads, self._group.all_gather("the callbacks' requests", ours)), strict=True
        )
        progress.requests = Requests()

        if rank := next(
            (rank for rank, each in enumerate(everyone) if each.written != everyone[0].written), 0
        ):
            raise Error(
                f"write_parameter: ranks 0 and {rank} changed the weights in different ways; every worker "
                "must write the same values to the same parameters"
            )
        self.has_regrouped |= any(regroups)
        progress.is_stopping |= any(each.stop for each in everyone)
        if any(each.checkpoint for each in everyone):
            _engine.request_checkpoint()
        self._apply_rate(everyone)

    def _apply_rate(self, everyone: tuple[Requests, ...]) -> None:
        if len({each.applied_rate for each in everyone}) > 1:
            raise Error(
                "set_learning_rate: between a step's passes and its update, every worker must set the same "
                "rate; for one worker to set it, use on_train_batch_start"
            )
        wanted = sorted({each.rate for each in everyone if each.rate is not None})
        if len(wanted) > 1:
            raise Error(f"set_learning_rate: one worker set {wanted[0]}, but another set {wanted[-1]}")
        if wanted:
            self._host.apply_rate(wanted[0])
