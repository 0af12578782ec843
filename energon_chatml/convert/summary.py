"""The end of a conversion: the splits are settled, the metadata is written, and all is added up."""

import dataclasses
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from ..errors import UserError
from ..jobs.journal import Receipt
from ..jobs.rejects import RowCounts
from ..jobs.run import count_rows
from ..sources import Found
from .columns import SampleType
from .drafts import Drafter
from .metadata import write_metadata
from .split import Splitter
from .tallies import add_up, not_among

UNREAD = "unread-files.txt"
_NAMED_IN_SUMMARY = 20


@dataclass(frozen=True)
class ConvertSummary(RowCounts):
    """`read`, `written`, `rejected` and `dropped` count rows. One row can make several samples."""

    sample_type: SampleType
    train: int
    val: int
    test: int
    shards: int
    #: For each key that isn't stored, the number of written rows that had it.
    left_out: dict[str, int]
    #: The names given to `keep` that no written row had.
    never_kept: list[str]
    #: The number of files in the named folders that weren't read, and the first of them.
    unread_file_count: int
    unread_files: list[str]
    pairs: int
    labelled_bad: int
    #: Samples of a source named val that went to train, because train has the same content.
    moved_to_train: int


def finish(receipts: Sequence[Receipt], found: Found, drafter: Drafter, splitter: Splitter) -> ConvertSummary:
    journal, out = splitter.journal, splitter.out
    tally, files_named = add_up(receipts, journal)
    counts = count_rows(receipts, journal).without_dropped(tally.dropped)
    if not counts.written:
        journal.abandon()
        rejected = f" The first rejected row:\n{counts.first_reject()}" if counts.rejected else ""
        raise UserError(
            f"No row is left: the transform dropped {counts.dropped:,} of {counts.read:,}.{rejected}"
        )
    shards, moved_to_train = splitter.settle(receipts)
    unread_count, unread = _list_unread(
        chain(found.unread, not_among(found.media_beside_rows(), files_named)), splitter
    )
    sizes, files = write_metadata(out, shards, drafter.sample_type, tally.format, journal)
    in_split: Counter[str] = Counter()
    for shard in shards:
        in_split[shard.split] += sizes[shard.path.name]
    kept = {name for whole in tally.kept for name in (whole, whole.rpartition(".")[2])}
    summary = ConvertSummary(
        **dataclasses.asdict(counts),
        sample_type=drafter.sample_type,
        train=in_split["train"],
        val=in_split["val"],
        test=in_split["test"],
        shards=len(shards),
        left_out=tally.left_out,
        never_kept=[name for name in drafter.columns.keep if name not in kept],
        unread_file_count=unread_count,
        unread_files=unread,
        pairs=tally.pairs,
        labelled_bad=tally.labelled_bad,
        moved_to_train=moved_to_train,
    )
    journal.end(summary, [*files, *(out / f"{name}{end}" for name in sizes for end in ("", ".idx"))])
    return summary


def _list_unread(paths: Iterable[str], splitter: Splitter) -> tuple[int, list[str]]:
    """The number of files, and the first of them. If there are more, all are listed in the output."""
    names = (os.fsencode(path).decode(errors="backslashreplace") for path in paths)
    first = list(islice(names, _NAMED_IN_SUMMARY + 1))
    count = len(first)
    if count > _NAMED_IN_SUMMARY:
        with splitter.journal.writing(splitter.out / UNREAD) as file:
            for count, name in enumerate(chain(first, names), 1):  # noqa: B007
                file.write(f"{name}\n".encode())
    return count, first[:_NAMED_IN_SUMMARY]
