"""Each task's piece of a .bin/.idx pair, and joining the pieces in order as they arrive."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError
from ..jobs.files import leave_the_cache, naming
from ..jobs.journal import Journal, Receipt
from ..jobs.rejects import Rows
from .documents import DocumentEncoder, sentences_of
from .index import write_index

_CHARACTERS_AT_ONCE = 1 << 19


class Pair:
    """One key's output. The .bin grows in the journal, and each piece is deleted once it is in there."""

    def __init__(self, key: str, place: int, prefix: Path, dtype: np.dtype, journal: Journal) -> None:
        self.key, self.place, self.dtype, self.journal = key, place, dtype, journal
        self.bin_path, self.idx_path = (Path(f"{prefix}_{key}_document.{end}") for end in ("bin", "idx"))
        self._growing = journal.task_file(0, f"{place}.growing")
        self._size = 0

    def piece(self, number: int, kind: str) -> Path:
        """A task's `tokens`, the `lengths` of its sequences, or its documents' `counts` of sequences."""
        return self.journal.task_file(number, f"{self.place}.{kind}")

    def reopen(self) -> None:
        """Take back the .bin of a run that was stopped just before its end."""
        if self.bin_path.exists() and self._growing.exists():
            raise UserError(f"{self.bin_path} appeared since this job began, and stays. Move it away.")
        self.idx_path.unlink(missing_ok=True)
        if self.bin_path.exists():
            os.replace(self.bin_path, self._growing)
        self._growing.touch()

    def append(self, receipt: Receipt) -> None:
        start = self._size
        self._size += int(self._numbers(receipt.number, "lengths").sum()) * self.dtype.itemsize
        tokens = self.piece(receipt.number, "tokens")
        if tokens.name in receipt.files:
            # Writing in place, not at the end, makes it harmless to do this twice.
            with naming(self.bin_path), open(tokens, "rb") as source, open(self._growing, "r+b") as target:
                target.seek(start)
                shutil.copyfileobj(source, target, 1 << 18)
                leave_the_cache(target)
            del receipt.files[tokens.name]
            receipt.files[self._growing.name] = self._size
            self.journal.keep(receipt)
        tokens.unlink(missing_ok=True)

    def finish(self, task_count: int) -> int:
        """Give the .bin its name and write the .idx. Returns the number of tokens."""

        def lengths() -> Iterator[np.ndarray]:
            return (self._numbers(number, "lengths") for number in range(task_count))

        def boundaries() -> Iterator[np.ndarray]:
            yield (ends := np.zeros(1, np.int64))
            for number in range(task_count):
                if len(counts := self._numbers(number, "counts")):
                    yield (ends := ends[-1] + np.cumsum(counts, dtype=np.int64))

        with self.journal.writing(self.idx_path) as file:
            write_index(file, dtype=self.dtype, lengths=lengths, boundaries=boundaries)
            file.flush()
            os.truncate(self._growing, self._size)
            os.replace(self._growing, self.bin_path)
        return self._size // self.dtype.itemsize

    def _numbers(self, number: int, kind: str) -> np.ndarray:
        return np.fromfile(self.piece(number, kind), np.int32)


@dataclass(frozen=True)
class WritePieces:
    """One task. A row that is bad under any key is left out under all, so that the pairs stay in step."""

    encoder: DocumentEncoder
    pairs: Sequence[Pair]

    def __call__(self, rows: Rows) -> list[Path]:
        kinds = ("tokens", "lengths", "counts")
        paths = [[pair.piece(rows.task.number, kind) for kind in kinds] for pair in self.pairs]
        with contextlib.ExitStack() as stack:
            writing = self.pairs[0].journal.writing
            files = [[stack.enter_context(writing(path)) for path in three] for three in paths]
            for group in self._groups(rows):
                for (tokens_file, *number_files), documents in zip(files, group, strict=True):
                    tokens, *numbers = self.encoder.encode(documents)
                    tokens_file.write(tokens.data)
                    for file, values in zip(number_files, numbers, strict=True):
                        file.write(np.array(values, np.int32).data)
        return [path for three in paths for path in three]

    def _groups(self, rows: Rows) -> Iterator[list[list[list[str]]]]:
        """For each key, the documents of the next few rows."""
        keys = [pair.key for pair in self.pairs]

        def documents_of(row: Any, _: Any) -> list[list[str]]:
            return [sentences_of(row, key) for key in keys]

        held, characters = [], 0
        for _, documents in rows.map(documents_of):
            held.append(documents)
            characters += 100 + sum(map(len, documents[0]))
            if characters >= _CHARACTERS_AT_ONCE:
                yield list(map(list, zip(*held, strict=True)))
                held, characters = [], 0
        if held:
            yield list(map(list, zip(*held, strict=True)))
