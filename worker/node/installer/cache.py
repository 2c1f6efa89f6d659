"""The layers that this user has built on this node, in CACHE_HOME/troupe/environments-1:

    locks          byte 0 is locked to add or evict an entry, and a key's byte to find or build its layer
    KEY-XXXXXXXX/  an entry, which is a layer. One key has several if jobs have pinned different versions.
        in-use     each process that builds it or runs in it has a shared lock on this
        complete   written last. It has the layer's size and versions, and its time is that of the last use.

The kernel releases the locks of a process that is killed.
"""

from __future__ import annotations

import ctypes
import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import layer
from failures import NodeFailure

LOWEST_LOCK_FD = 200  # out of the way of a script's own redirections


class Entry:
    def __init__(self, folder: Path) -> None:
        self.folder, self._lock, self._record = folder, folder / "in-use", folder / "complete"

    def use(self) -> int:
        """The lock lasts as long as the descriptor, which the command inherits."""
        with self._lock.open("a+") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            return fcntl.fcntl(file, fcntl.F_DUPFD, LOWEST_LOCK_FD)

    def complete(self) -> None:
        paths = (os.path.join(folder, name) for folder, _, names in os.walk(self.folder) for name in names)
        size = sum(512 * os.lstat(path).st_blocks for path in paths)
        with self._lock.open() as file:  # so that a power cut cannot leave the record without the files
            ctypes.CDLL(None).syncfs(file.fileno())
        self._record.write_text(json.dumps({"bytes": size, "versions": layer.versions(self.folder)}))

    def size(self) -> int | None:
        """None unless it is complete, and no job has installed or removed a package there since."""
        with suppress(FileNotFoundError, ValueError):
            record = json.loads(self._record.read_text())
            if record["versions"] == layer.versions(self.folder):
                return int(record["bytes"])
        return None

    def used_at(self) -> int:
        with suppress(FileNotFoundError):
            return self._record.stat().st_mtime_ns
        return 0

    def claim(self, pins: dict[str, str]) -> bool:
        """Uses it, if it is whole and has no other version of anything that is pinned."""
        with suppress(FileNotFoundError):  # it is being evicted
            lock, versions = self.use(), layer.versions(self.folder)
            if self.size() is not None and all(pins.get(name, it) == it for name, it in versions.items()):
                os.utime(self._record)
                return True
            os.close(lock)
        return False

    def remove_if_idle(self) -> bool:
        with suppress(BlockingIOError, FileNotFoundError), self._lock.open("a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._record.unlink(missing_ok=True)
            shutil.rmtree(self.folder, ignore_errors=True)
            return True
        return False


class Cache:
    def __init__(self, home: Path) -> None:
        self._root = home / "troupe/environments-1"
        try:
            self._root.mkdir(0o700, parents=True, exist_ok=True)
            self._locks = os.open(self._root / "locks", os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as problem:
            raise NodeFailure(f"{problem}; give the node an XDG_CACHE_HOME that it can write") from None

    @contextmanager
    def locked(self, key: str = "", on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
        """With no key, it locks the list of entries."""
        offset = 1 + int(key[:7], 16) if key else 0
        try:
            fcntl.lockf(self._locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
        except (BlockingIOError, PermissionError):
            on_wait()
            fcntl.lockf(self._locks, fcntl.LOCK_EX, 1, offset)
        try:
            yield
        finally:
            fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, offset)

    def _entries(self, key: str = "*") -> list[Entry]:
        """The latest to be used comes first."""
        return sorted(map(Entry, self._root.glob(f"{key}-*")), key=Entry.used_at, reverse=True)

    def find(self, key: str, pins: dict[str, str]) -> Entry | None:
        return next((entry for entry in self._entries(key) if entry.claim(pins)), None)

    @contextmanager
    def adding(self, key: str) -> Iterator[Entry]:
        """The entry is in use, and is complete if the block succeeds."""
        self.evict(float("inf"))
        with self.locked():
            entry = Entry(Path(tempfile.mkdtemp(prefix=f"{key}-", dir=self._root)))
            entry.use()
        try:
            yield entry
            entry.complete()
        except BaseException:
            shutil.rmtree(entry.folder, ignore_errors=True)
            raise

    def evict(self, limit: float) -> None:
        """Of the entries that are not in use, removes those that are not whole, and then the oldest."""
        with self.locked():
            sizes = {entry: entry.size() for entry in reversed(self._entries())}
            total = sum(filter(None, sizes.values()))
            for entry, size in sizes.items():
                if (size is None or total > limit) and entry.remove_if_idle():
                    total -= size or 0
