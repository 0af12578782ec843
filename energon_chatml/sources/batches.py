"""A run of rows from one source."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from ..errors import DataError, UserError
from ..storage import ReadablePath
from .splits import SplitName

Item = TypeVar("Item")

BATCH_BYTES = 1 << 20
MAX_ROW_BYTES = 256 << 20


@dataclass(frozen=True)
class RowBatch:
    """Picklable, and about `BATCH_BYTES` of source, so that memory doesn't grow with the file."""

    path: ReadablePath
    #: The line on which each row starts. In Parquet files and folders, its number from 1.
    lines: Sequence[int]
    size_bytes: int
    #: How much of the source's `size` lies behind us after this batch.
    position: int
    #: Fetches the raw items, and turns one into a row or raises DataError.
    load: Callable[[], Sequence[object]]
    parse: Callable[[Any], object]
    #: Items in front that belong to another batch.
    skip: int = 0
    #: The split of the source, if it has one.
    split_name: SplitName | None = None

    def __len__(self) -> int:
        return len(self.lines)

    def split(self, count: int) -> tuple["RowBatch", "RowBatch"]:
        """The first `count` rows and the others."""
        size = self.size_bytes * min(count, len(self)) // len(self)
        first = dataclasses.replace(self, lines=self.lines[:count], size_bytes=size)
        others = dataclasses.replace(
            self, lines=self.lines[count:], size_bytes=self.size_bytes - size, skip=self.skip + count
        )
        return first, others

    def items(self) -> Iterator[tuple[int, object]]:
        """Each row's line, and the item that `parse` takes."""
        items = self.load()[self.skip : self.skip + len(self)]
        if len(items) != len(self):
            raise UserError(f"{self.path} changed while it was being read. Start again once it is complete.")
        return zip(self.lines, items, strict=True)


def batches_of(
    path: ReadablePath,
    items: Iterable[tuple[int, int, Item]],
    *,
    position: Callable[[], int],
    parse: Callable[[Item], object],
) -> Iterator[RowBatch]:
    """Group (line, size in bytes, item) into batches that carry their items with them."""
    remaining = iter(items)
    while True:
        lines, held, total = [], [], 0
        for line, size, item in remaining:
            lines.append(line)
            held.append(item)
            total += size
            if total >= BATCH_BYTES:
                break
        if not lines:
            return
        yield RowBatch(path, lines, total, position(), partial(list, held), parse)


def already_parsed(item: object) -> object:
    """The `parse` of readers that have done it, and that hold an error in the place of a bad row."""
    if isinstance(item, DataError):
        raise item
    return item


def row_too_long(path: ReadablePath, line: int) -> UserError:
    return UserError(
        f"{path}, line {line}: the row is longer than the limit of {MAX_ROW_BYTES >> 20} MiB. "
        "Split it, or keep its media in files of their own."
    )


def not_utf8(cause: object) -> DataError:
    return DataError("not_utf8", f"the text is not UTF-8 ({cause}). Save the file as UTF-8.")
