"""The table of lengths: one record for each item of a blend, member by member."""

import contextlib
import os
import weakref
from collections.abc import Iterator

import numpy as np

#: The fields of an encoder's `Size`, then the sample's index in its dataset, the item's index in its sample,
#: whether the cache holds the item itself, and a checksum of the sample's stored bytes.
RECORD = np.dtype(
    [
        ("width", "<u4"),
        ("tokens", "<u4"),
        ("trained_tokens", "<u4"),
        ("media_tokens", "<u4"),
        ("squared_tokens", "<f4"),
        ("patches", "<u4"),
        ("squared_patches", "<f4"),
        ("kind", "u1"),
        ("sample", "<u4"),
        ("piece", "<u4"),
        ("is_frozen", "?"),
        ("checksum", "<u2"),
    ]
)
_LOADED_BYTES = 8 << 20


class Lengths:
    """Records in memory, or the first `count` of a file.

    A large file is read one record at a time. Mapping it is quicker, but a few random reads would then add
    all of it to the process's resident memory.
    """

    def __init__(self, source: np.ndarray | os.PathLike[str], count: int = 0) -> None:
        self._records: np.ndarray | None = None
        self._count = len(source) if isinstance(source, np.ndarray) else count
        if isinstance(source, np.ndarray):
            self._records = source
        elif count * RECORD.itemsize <= _LOADED_BYTES:
            self._records = np.fromfile(source, RECORD, count)
        else:
            self._descriptor = os.open(source, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)

    def __len__(self) -> int:
        return self._count

    def take(self, items: np.ndarray) -> np.ndarray:
        if self._records is not None:
            return self._records.take(items)
        size = RECORD.itemsize
        records = [os.pread(self._descriptor, size, offset) for offset in (items * size).tolist()]
        return np.frombuffer(b"".join(records), RECORD)

    @contextlib.contextmanager
    def mapped(self) -> Iterator[None]:
        """For work that goes through much of the table."""
        before = self._records
        if before is None:
            with open(self._descriptor, "rb", closefd=False) as file:
                self._records = np.asarray(np.memmap(file, RECORD, "r", shape=self._count))
        try:
            yield
        finally:
            self._records = before
