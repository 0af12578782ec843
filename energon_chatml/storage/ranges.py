"""A file object over anything that can be read by ranges."""

import io
from collections.abc import Callable
from typing import IO


class RangeReader(io.RawIOBase, IO[bytes]):  # type: ignore[misc]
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
