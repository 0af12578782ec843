"""Joining the tasks' pieces, in order, into a .bin/.idx pair on a file system or in a bucket."""

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import numpy as np

from .. import storage
from ..errors import UserError
from ..jobs.files import leave_the_cache
from ..jobs.journal import Journal, Receipt
from ..storage import AnyPath, RemotePath
from ..storage.ranges import RangeReader
from .index import write_index


class IndexedPair(ABC):
    """One key's output. The .idx gets its name last, since nothing loads without it."""

    def __init__(self, key: str, place: int, prefix: AnyPath, dtype: np.dtype, journal: Journal) -> None:
        self.key, self.place, self.dtype, self.journal = key, place, dtype, journal
        self.bin_path = prefix.with_name(f"{prefix.name}_{key}_document.bin")
        self.idx_path = self.bin_path.with_suffix(".idx")
        #: Exists from the start of a run until the .bin gets its name.
        self._growing = journal.task_file(0, f"{place}.growing")

    def piece(self, number: int, kind: str) -> AnyPath:
        """A task's `tokens`, the `lengths` of its sequences, or its documents' `counts` of sequences."""
        return self.journal.task_file(number, f"{self.place}.{kind}")

    def reopen(self) -> None:
        """Take back the files of a run that was stopped just before its end."""
        if self.bin_path.is_file() and self._growing.is_file():
            raise UserError(f"{self.bin_path} appeared since this job began, and stays. Move it away.")
        self.idx_path.unlink(missing_ok=True)
        self._reopen_bin()

    def finish(self, task_count: int) -> int:
        """Give the .bin its name and write the .idx. Returns the number of tokens."""

        def boundaries() -> Iterator[np.ndarray]:
            yield (ends := np.zeros(1, np.int64))
            for counts in filter(len, self._numbers("counts", range(task_count))):
                yield (ends := ends[-1] + np.cumsum(counts, dtype=np.int64))

        with self.journal.writing(self.idx_path) as file:
            write_index(
                file,
                dtype=self.dtype,
                lengths=lambda: self._numbers("lengths", range(task_count)),
                boundaries=boundaries,
            )
            file.flush()
            return self._finish_bin() // self.dtype.itemsize

    def _numbers(self, kind: str, tasks: range) -> Iterator[np.ndarray]:
        paths = [self.piece(number, kind) for number in tasks]
        return storage.for_each_file(lambda path: np.frombuffer(path.read_bytes(), np.int32), paths)

    @abstractmethod
    def append(self, receipt: Receipt) -> None:
        """Take the next task's tokens."""

    @abstractmethod
    def _reopen_bin(self) -> None: ...

    @abstractmethod
    def _finish_bin(self) -> int:
        """Returns its size in bytes."""


class _LocalPair(IndexedPair):
    """The .bin grows in the journal, and each piece is deleted once it is in there."""

    bin_path: Path
    _growing: Path
    _size = 0

    def append(self, receipt: Receipt) -> None:
        start = self._size
        [lengths] = self._numbers("lengths", range(receipt.number, receipt.number + 1))
        self._size += int(lengths.sum()) * self.dtype.itemsize
        tokens = self.piece(receipt.number, "tokens")
        if tokens.name in receipt.files:
            # Writing in place, not at the end, makes it harmless to do this twice.
            with (
                storage.naming(self.bin_path),
                tokens.open("rb") as source,
                open(self._growing, "r+b") as target,
            ):
                target.seek(start)
                shutil.copyfileobj(source, target, 1 << 18)
                leave_the_cache(target)
            del receipt.files[tokens.name]
            receipt.files[self._growing.name] = self._size
            self.journal.keep(receipt)
        tokens.unlink(missing_ok=True)

    def _reopen_bin(self) -> None:
        if self.bin_path.exists():
            os.replace(self.bin_path, self._growing)
        self._growing.touch()

    def _finish_bin(self) -> int:
        os.truncate(self._growing, self._size)
        os.replace(self._growing, self.bin_path)
        return self._size


class _BucketPair(IndexedPair):
    """An object can't grow, so the pieces stay until the end. Then they stream through us into the .bin."""

    def __init__(self, key: str, place: int, prefix: AnyPath, dtype: np.dtype, journal: Journal) -> None:
        super().__init__(key, place, prefix, dtype, journal)
        self._sizes: list[int] = []

    def append(self, receipt: Receipt) -> None:
        self._sizes.append(receipt.files[self.piece(receipt.number, "tokens").name])

    def _reopen_bin(self) -> None:
        self.bin_path.unlink(missing_ok=True)
        self.journal.write(self._growing, b"")

    def _finish_bin(self) -> int:
        def read_piece(number: int, start: int, size: int) -> bytes:
            return storage.read_range(self.piece(number, "tokens"), start, size)

        self._growing.unlink(missing_ok=True)
        cast(RemotePath, self.bin_path).upload(RangeReader.joining(read_piece, self._sizes))
        return sum(self._sizes)


def pair_for(key: str, place: int, prefix: AnyPath, dtype: np.dtype, journal: Journal) -> IndexedPair:
    return (_LocalPair if isinstance(prefix, Path) else _BucketPair)(key, place, prefix, dtype, journal)
