"""A file object over anything that can be read by ranges."""

import io
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import IO

from .threads import in_flight

# One connection to a bucket is slow, so a long range is fetched in pieces of this size, side by side.
_REQUEST_BYTES = 8 << 20


class RangeReader(io.RawIOBase, IO[bytes]):
    """Each read is one call of `read_range(start, size)`."""

    def __init__(self, read_range: Callable[[int, int], bytes], size: int) -> None:
        self._read_range, self._size, self._position = read_range, size, 0

    @classmethod
    def of(cls, file: IO[bytes]) -> "RangeReader":
        """A view of a seekable file that can be closed without closing the file."""

        def read_range(start: int, size: int) -> bytes:
            file.seek(start)
            return file.read(size)

        return cls(read_range, file.seek(0, io.SEEK_END))

    @classmethod
    def joining(cls, read_part: Callable[[int, int, int], bytes], sizes: Sequence[int]) -> "RangeReader":
        """Parts of the given sizes as one file. `read_part(number, start, size)` reads a range of one."""
        starts = [0, *accumulate(sizes)]

        def read_range(start: int, size: int) -> bytes:
            end, ranges = start + size, []
            while start < end:
                number = bisect_right(starts, start) - 1
                length = min(end, starts[number + 1], start + _REQUEST_BYTES) - start
                ranges.append((number, start - starts[number], length))
                start += length
            return b"".join(in_flight(lambda where: read_part(*where), ranges))

        return cls(read_range, starts[-1])

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = (0, self._position, self._size)[whence] + offset
        if position < 0:
            raise OSError("can't seek before the start of a file")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(self._size - self._position, 0)
        wanted = left if size is None or size < 0 else min(size, left)
        data = self._read_range(self._position, wanted) if wanted else b""
        self._position += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
