"""Callbacks' large states, which lie in files and not in memory. See worker/checkpoint/state_files.h."""

import mmap
import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO, Any

from .. import _engine


@dataclass
class StateFile:
    """Stands for a file in the program's state. Checkpoints hold this class by its name."""

    index: int


class StateFiles:
    def __init__(self, descriptors: Iterable[int] = ()) -> None:
        self._files: list[IO[bytes]] = [os.fdopen(os.dup(each), "rb") for each in descriptors]

    def add(self) -> StateFile:
        if folder := os.environ.get("TROUPE_SCRATCH"):
            os.makedirs(folder, exist_ok=True)
        self._files.append(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        return StateFile(len(self._files) - 1)

    def append(self, file: StateFile, pieces: Iterable[Any]) -> None:
        self._files[file.index].writelines(pieces)
        self._files[file.index].flush()

    def map(self, file: StateFile) -> Any:
        """Its bytes, which may be written without changing the file."""
        return mmap.mmap(self._files[file.index].fileno(), 0, access=mmap.ACCESS_COPY)

    def new_descriptors(self) -> list[int]:
        return [os.dup(each.fileno()) for each in self._files]

    def close(self) -> None:
        while self._files:
            self._files.pop().close()


class SavedBytes:
    """What a plugin gives to troupe_save_state."""

    def __init__(self, files: StateFiles) -> None:
        self._files = files
        self._file: StateFile | None = None
        self._pieces: list[bytes] = []
        self._size = 0

    def append(self, contents: memoryview) -> None:
        self._size += len(contents)
        if self._size <= _engine.MAX_INLINE_STATE_BYTES:
            self._pieces.append(bytes(contents))
            return
        self._file = self._file or self._files.add()
        self._files.append(self._file, [*self._pieces, contents])
        self._pieces.clear()

    def finish(self) -> bytes | StateFile:
        return self._file or b"".join(self._pieces)
