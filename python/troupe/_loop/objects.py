"""The collectives on objects, in place of PyTorch's own and with their keywords.

Those send the sizes first and the bytes next, so a loss between the two would leave them without an answer.
These are one operation each, and a list that gathers takes the length of the group that answered.
"""

from collections.abc import Sequence
from typing import Any

from ..errors import GroupChanged
from .exchange import Exchange


class ObjectCollectives:
    NAMES = ("all_gather_object", "gather_object", "broadcast_object_list", "scatter_object_list")

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    def all_gather_object(self, object_list: list[Any], obj: Any, *_: Any, **__: Any) -> None:
        object_list[:] = self._exchange.run("all_gather_object", obj).values

    def gather_object(
        self,
        obj: Any,
        object_gather_list: list[Any] | None = None,
        dst: int | None = None,
        *_: Any,
        **rest: Any,
    ) -> None:
        root = dst or rest.get("group_dst") or 0
        answer = self._exchange.run("gather_object", obj, root=root)
        if object_gather_list is not None and answer.rank == root:
            object_gather_list[:] = answer.values

    def broadcast_object_list(
        self, object_list: list[Any], src: int | None = None, *_: Any, **rest: Any
    ) -> None:
        """The root keeps its own objects, unless the answer is from the record."""
        root = src or rest.get("group_src") or 0
        is_kept = self._exchange.assumed_rank() == root and not self._exchange.is_catching_up
        objects, _rank = self._from_root("broadcast_object_list", object_list, root, is_by_rank=False)
        if not is_kept:
            object_list[:] = objects

    def scatter_object_list(
        self,
        scatter_object_output_list: list[Any],
        scatter_object_input_list: Sequence[Any] | None = None,
        src: int | None = None,
        *_: Any,
        **rest: Any,
    ) -> None:
        root = src or rest.get("group_src") or 0
        objects, rank = self._from_root(
            "scatter_object_list", scatter_object_input_list or (), root, is_by_rank=True
        )
        scatter_object_output_list[0] = objects[rank]

    def _from_root(
        self, collective: str, objects: Sequence[Any], root: int, is_by_rank: bool
    ) -> tuple[list[Any], int]:
        """The root's objects, and this worker's rank."""
        ours = list(objects) if self._exchange.assumed_rank() == root else None
        answer = self._exchange.run(collective, ours, root=root, places=len(ours or ()) if is_by_rank else 0)
        if answer.values[root] is None:
            raise GroupChanged(
                f"{answer.name} got no answer, since a worker was lost during this pass, or this one has "
                "just joined; make the call on every worker, outside `for batch in step`"
            )
        return answer.values[root], answer.rank
