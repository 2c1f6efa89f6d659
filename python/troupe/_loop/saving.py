"""loop.save: a file that some worker is sure to have written."""

from array import array
from pathlib import Path
from typing import Any

import torch

from .group import Group


def save_on_main(value: Any, path: Path, group: Group) -> list[bytearray]:
    """An operation with no answer. A vote that fails may have lost the writer, so it is written again."""
    path = path.resolve()
    draft = path if path.is_char_device() else path.with_name(f".{path.name}.draft")  # /dev/null must stay
    while True:
        if group.rank == 0:
            torch.save(value, draft)
        if group.rank == 0 and draft != path:
            draft.replace(path)
        if group.vote("loop.save", array("d")):
            return []
