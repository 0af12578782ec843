"""A look at the first rows before anything is written: their type, their unknown keys, their size."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from ..conversation import Media
from ..errors import DataError, UserError
from ..sources import Found, RowBatch, Source
from ..sources.discovery import passed_over
from ..sources.splits import SplitName
from ..storage import ReadablePath
from .columns import Columns, SampleType, type_of
from .drafts import Draft, Drafter, UnknownContent
from .transforms import Transform

_SURVEYED_ROWS = 200
_SURVEYED_SOURCES = 8
_NAMED_FILES = 6


class _Row(NamedTuple):
    path: ReadablePath
    line: int
    #: As the transform left it.
    value: object


class Survey(NamedTuple):
    drafter: Drafter
    #: The splits that the first rows name. None stands for a row that names none.
    row_splits: set[SplitName | None]


def survey(
    found: Found, columns: Columns, transform: Transform | None, sample_type: SampleType | None
) -> Survey:
    """Settle the dataset's type. Raise if keys or files that look like content would go unread."""
    rows = [row for batch in _first_batches(found.sources) for row in _first_rows(batch, transform)]
    if sample_type is None:
        named = (
            columns.rename(row.value, [])[0] if isinstance(row.value, dict) else row.value for row in rows
        )
        votes = Counter(filter(None, map(type_of, named)))
        sample_type = votes.most_common(1)[0][0] if votes else "chat"
    draft_of = Drafter(columns, None, sample_type)
    questions: dict[str, str] = {}
    drafts: list[Draft] = []
    row_splits: set[SplitName | None] = set()
    for row in rows:
        try:
            drafts += (made := draft_of(row.value))
            row_splits.update(draft.split_in(row.path) for draft in made)
        except UnknownContent as error:
            for name, text in error.advice.items():
                questions.setdefault(name, f"{row.path}, line {row.line}: {text}")
        except (DataError, RecursionError):
            continue  # the job will reject it
    if questions:
        raise UserError("\n".join(["Nothing was written, since content would be lost.", *questions.values()]))
    if found.media_folders and drafts and not any(any(draft.uses.values()) for draft in drafts):
        files = list(islice(found.media_beside_rows(), _NAMED_FILES))
        raise passed_over(files, "are media, but the first rows of the files beside them name none")
    return Survey(Drafter(columns, transform, sample_type), row_splits)


def rows_in_shard(first: RowBatch, drafter: Drafter) -> int:
    """Aims at shards of 100 MB or so, without opening a media file: a shard is also the unit of a restart."""
    weights = []
    for _, item in islice(first.items(), _SURVEYED_ROWS):
        try:
            weights.append(max(1, sum(map(_weight, drafter(first.parse(item))))))
        except (DataError, RecursionError):
            continue
    if not weights:
        return 10_000 if drafter.sample_type == "chat" else 1000
    return max(1, 10_000 * len(weights) // sum(weights))


def _weight(draft: Draft) -> int:
    return 500 if draft.uses[Media.VIDEO] else 10 if any(draft.uses.values()) else 1


def _first_batches(sources: Sequence[Source]) -> Iterator[RowBatch]:
    for source in sources[:: math.ceil(len(sources) / _SURVEYED_SOURCES)]:
        yield from islice(source.batches(), 1)


def _first_rows(batch: RowBatch, transform: Transform | None) -> Iterator[_Row]:
    """Rows that the transform drops don't count, since a filter may drop all of the first ones."""
    count = 0
    for line, item in batch.items():
        try:
            row = batch.parse(item)
            rows = transform(row) if transform else [row]
        except (DataError, RecursionError):
            rows, count = [], count + 1
        yield from (_Row(batch.path, line, value) for value in rows)
        count += bool(rows)
        if count >= _SURVEYED_ROWS:
            return
