"""What each task left out, dropped and read, kept in the journal until the summary adds it up."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from ..conversation.stored import stored_format
from ..jobs.journal import Journal, Receipt
from ..storage import AnyPath, for_each_file
from .drafts import Draft
from .samples import Sample

#: Rows whose keys are all different, such as ids, must not fill the memory or the summary.
_MAX_NAMES = 1000
_FILES_AT_ONCE = 100_000


class Tally(msgspec.Struct):
    #: For each key, the rows that had it and were written without it.
    left_out: dict[str, int] = {}
    kept: set[str] = set()
    dropped: int = 0
    pairs: int = 0
    labelled_bad: int = 0
    format: int = 1
    #: A hash of the path of each media file that a row named, if the summary needs them.
    files_named: list[int] = []

    def add_row(self, made: Sequence[tuple[Draft, Sample]]) -> None:
        if not made:
            self.dropped += 1
        left_out: set[str] = set()
        for draft, sample in made:
            left_out |= draft.left_out
            if stored_format(sample.parts["json"]) > 1:
                self.format = 2
                self.kept.update(draft.conversation.meta)
                self.pairs += bool(draft.conversation.rejected)
                self.labelled_bad += draft.conversation.label is False
        counts = self.left_out
        for name in left_out if left_out <= counts.keys() else sorted(left_out):
            if name in counts:
                counts[name] += 1
            else:
                self._count(name, 1)

    def save(self, journal: Journal, number: int) -> AnyPath:
        path = journal.task_file(number, "tally")
        journal.write(path, msgspec.msgpack.encode(self))
        return path

    def _count(self, name: str, rows: int) -> None:
        if name not in self.left_out and len(self.left_out) >= _MAX_NAMES:
            name = "(other keys)"
        self.left_out[name] = self.left_out.get(name, 0) + rows


def add_up(receipts: Sequence[Receipt], journal: Journal) -> tuple[Tally, np.ndarray]:
    """The sum of the tasks' tallies, and the sorted hashes of all the files that rows named."""
    total, named = Tally(), [np.empty(0, np.uint64)]
    paths = [journal.task_file(receipt.number, "tally") for receipt in receipts]
    for data in for_each_file(lambda path: path.read_bytes(), paths):
        tally = msgspec.msgpack.decode(data, type=Tally)
        for name, rows in tally.left_out.items():
            total._count(name, rows)
        total.kept |= tally.kept
        total.dropped += tally.dropped
        total.pairs += tally.pairs
        total.labelled_bad += tally.labelled_bad
        total.format = max(total.format, tally.format)
        named.append(np.array(tally.files_named, np.uint64))
    total.left_out = dict(Counter(total.left_out).most_common())
    return total, np.sort(np.concatenate(named))


def hash_of_path(path: str) -> int:
    return xxh3_64_intdigest(os.fsencode(os.path.normpath(path)))


def not_among(paths: Iterable[str], named: np.ndarray) -> Iterator[str]:
    remaining = iter(paths)
    while some := list(islice(remaining, _FILES_AT_ONCE)):
        hashes = np.fromiter(map(hash_of_path, some), np.uint64)
        is_named = np.searchsorted(named, hashes, "right") > np.searchsorted(named, hashes, "left")
        yield from (path for path, found in zip(some, is_named, strict=True) if not found)
