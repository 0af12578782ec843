"""One task of `tokenize`: its rows become a piece of each .bin/.idx pair."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..jobs.rejects import TaskRows
from ..storage import AnyPath
from .documents import DocumentEncoder, sentences_of
from .pairs import IndexedPair

_CHARACTERS_AT_ONCE = 1 << 19


@dataclass(frozen=True)
class WritePieces:
    """One task. A row that is bad under any key is left out under all, so that the pairs stay in step."""

    encoder: DocumentEncoder
    pairs: Sequence[IndexedPair]

    def __call__(self, rows: TaskRows) -> list[AnyPath]:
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

    def _groups(self, rows: TaskRows) -> Iterator[list[list[list[str]]]]:
        """For each key, the documents of the next few rows."""
        keys = [pair.key for pair in self.pairs]

        def documents_of(row: object, _: object) -> list[list[str]]:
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
