"""The end of a conversion: the splits are settled, the metadata is written, and all is added up."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

from ..errors import DataError, UserError
from ..jobs.journal import Journal, Receipt
from ..jobs.rejects import RowCounts, reject_record
from ..jobs.run import count_rows
from ..sources import Found
from ..storage import printable_path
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
    train: int = 0
    val: int = 0
    test: int = 0
    shards: int = 0
    #: For each key that isn't stored, the number of written rows that had it.
    left_out: dict[str, int] = field(default_factory=dict)
    #: The names given to `keep` that no written row had.
    never_kept: list[str] = field(default_factory=list)
    #: The number of files in the named folders that weren't read, and the first of them.
    unread_file_count: int = 0
    unread_files: list[str] = field(default_factory=list)
    pairs: int = 0
    labelled_bad: int = 0
    #: Samples named val or test that went to train, because train has the same content.
    moved_to_train: int = 0
    #: The sources that an append left out, because the dataset has their rows already.
    already_added: int = 0

    @classmethod
    def of_nothing_new(cls, sample_type: SampleType, sources: int) -> "ConvertSummary":
        return cls(
            read=0,
            written=0,
            rejected_by_reason={},
            rejects_path="",
            sample_type=sample_type,
            already_added=sources,
        )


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
    shards, moved_to_train, on_both_sides = splitter.settle(receipts)
    if on_both_sides:
        receipts = [*receipts, _reject_late(on_both_sides, len(receipts), journal)]
        counts = count_rows(receipts, journal).without_dropped(tally.dropped)
    unread_count, unread = _list_unread(
        chain(found.unread, not_among(found.media_beside_rows(), files_named)), splitter
    )
    sizes, files = write_metadata(splitter, shards, drafter.sample_type, tally.format)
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


def _reject_late(places: Sequence[tuple[str, int]], number: int, journal: Journal) -> Receipt:
    """A receipt that moves rows from the written ones to the rejected ones."""
    error = DataError(
        "in_train_and_val",
        "the row shares one file with the train split and another with val, so either would leak into the "
        "other. Leave it out, or convert all the rows anew.",
    )
    records = [reject_record(file, line, error) for file, line in dict.fromkeys(places)]
    journal.write(journal.task_file(number, "rejects"), b"".join(records))
    return Receipt(
        number, read=0, written=-len(records), rejected_by_reason={error.reason: len(records)}, files={}
    )


def _list_unread(paths: Iterable[str], splitter: Splitter) -> tuple[int, list[str]]:
    """The number of files, and the first of them. If there are more, all are listed in the output."""
    names = map(printable_path, paths)
    first = list(islice(names, _NAMED_IN_SUMMARY + 1))
    count = len(first)
    if count > _NAMED_IN_SUMMARY:
        with splitter.journal.writing(splitter.out / UNREAD) as file:
            for count, name in enumerate(chain(first, names), 1):  # noqa: B007
                file.write(f"{name}\n".encode())
    return count, first[:_NAMED_IN_SUMMARY]
