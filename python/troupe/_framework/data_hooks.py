"""What a data hook sees of the workers. Its data is written for one process, and must not be split twice."""

import sys
from types import FrameType

from ..callback import LIGHTNING
from ..errors import Refused

HOOKS = {"setup", "train_dataloader", "val_dataloader", "test_dataloader", "predict_dataloader"}


def data_hook_under_way() -> FrameType | None:
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_name not in HOOKS:
        frame = frame.f_back
    is_users = frame and frame.f_globals.get("__name__", "").partition(".")[0] not in (*LIGHTNING, "troupe")
    return frame if is_users else None


class DataHookView:
    """One that asks for its rank is 0 of 1. One that asks only for the size, to divide a batch, gets it."""

    def __init__(self) -> None:
        self._saw_rank: FrameType | None = None
        self._saw_size: FrameType | None = None

    def rank(self, rank: int) -> int:
        if not (hook := data_hook_under_way()):
            return rank
        if hook is self._saw_size:
            raise Refused(
                f"{hook.f_code.co_qualname} read world_size and then global_rank, as if to split its data by "
                "rank; troupe would split that share again, so write it as for one process"
            )
        self._saw_rank = hook
        return 0

    def size(self, size: int) -> int:
        if size == 1 or not (hook := data_hook_under_way()):
            return size
        if hook is self._saw_rank:
            return 1
        self._saw_size = hook
        return size
