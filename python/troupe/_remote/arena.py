"""A file with no name, given out in ranges. It goes with the last process that has it open, however that
ends."""

import bisect
import mmap
import os

from . import native


def whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


class Arena:
    """Takes `fd`. Freed pages stay until `trim`, since writing to them again is several times as fast."""

    def __init__(self, fd: int, capacity: int) -> None:
        self.fd, self.path, self.inode = fd, f"/proc/{os.getpid()}/fd/{fd}", os.fstat(fd).st_ino
        self._free = [(0, capacity)]  # where each range begins and ends, in order; no two touch
        self.trims = 0

    def allocate(self, size: int) -> int | None:
        """The lowest range that fits, which is the likeliest to have its pages."""
        size = whole_pages(size)
        for index, (begin, end) in enumerate(self._free):
            if end - begin >= size:
                self._free[index : index + 1] = [(begin + size, end)] if end - begin > size else []
                return begin
        return None

    def free(self, begin: int, size: int) -> None:
        end = begin + whole_pages(size)
        first = last = bisect.bisect(self._free, (begin, end))
        if last < len(self._free) and self._free[last][0] == end:
            end = self._free[last][1]
            last += 1
        if first > 0 and self._free[first - 1][1] == begin:
            first -= 1
            begin = self._free[first][0]
        self._free[first:last] = [(begin, end)]

    def trim(self) -> None:
        self.trims += 1
        size = os.fstat(self.fd).st_size
        for begin, end in self._free:
            if begin < size:
                native.punch_hole(self.fd, begin, whole_pages(min(end, size)) - begin)

    def close(self) -> None:
        os.close(self.fd)
