"""CSV and TSV, with whichever separator, and with or without a title above the header."""

import contextlib
import csv
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice, product
from typing import NamedTuple

from ..errors import DataError, UserError
from ..storage import ReadablePath
from .batches import MAX_ROW_BYTES, RowBatch, already_parsed, batches_of, not_utf8, row_too_long
from .cells import cell_value
from .opening import OpenFile, format_of

MAX_LINES_ABOVE_HEADER = 20


class _Layout(NamedTuple):
    separator: str
    is_padded: bool
    #: The number of columns.
    width: int


def read_table(path: ReadablePath, file: OpenFile, columns: Collection[str] | None) -> Iterator[RowBatch]:
    """`columns` are the lower-case names by which the header is recognised. With None, any will do."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    lines = _lines(path, file)
    top = list(islice(lines, MAX_LINES_ABOVE_HEADER + 1))
    if not any(line.strip() for line in top):
        return iter(())
    above, separator = _find_header(path, top, columns)
    names = _names(top[above], separator)
    # Where the header has a space after each separator, those of the rows aren't data either.
    layout = _Layout(separator, f"{separator} " in top[above], len(names))
    records = _records(deque(top[above + 1 :]), lines, layout, first_line=above + 2)
    items = table_items(f"{path}, line {above + 1}", names, records, separator)
    return batches_of(path, items, position=file.position, parse=already_parsed)


def table_items(
    header_place: str, names: list[str], records: Iterable[tuple[int, list[str]]], separator: str
) -> Iterator[tuple[int, int, dict[str, object] | DataError]]:
    """The line, size and row of each record that is neither empty nor the header again."""
    if repeated := {name for name in names if name and names.count(name) > 1}:
        raise UserError(f"{header_place}: the header repeats {sorted(repeated)}. Rename one of each.")
    for line, cells in records:
        if any(map(str.strip, cells)) and not _repeats(names, cells):
            yield line, sum(map(len, cells)) + 64, _row(names, cells, separator)


def _repeats(names: list[str], cells: list[str]) -> bool:
    """Joining files with `cat` leaves their headers, and their byte order marks, among the rows."""
    if len(cells) != len(names) or len(cells[-1]) > len(names[-1]) + 8:
        return False
    return [cell.strip('\ufeff" ').lower() for cell in cells] == names


def _lines(path: ReadablePath, file: OpenFile) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.text.readline(MAX_ROW_BYTES), ""), 1):
        if len(line) == MAX_ROW_BYTES:
            raise row_too_long(path, number)
        yield line


def _names(line: str, separator: str) -> list[str]:
    return [
        name.strip().lower()
        for name in next(csv.reader([line.replace("\0", "")], delimiter=separator, skipinitialspace=True))
    ]


def _find_header(path: ReadablePath, top: list[str], columns: Collection[str] | None) -> tuple[int, str]:
    """The first line, and the separator, that give the most known names."""
    separators = "\t,;|" if format_of(path) == ".tsv" else ",;\t|"

    def merit(place: tuple[int, str]) -> tuple[int, bool, bool]:
        names = _names(top[place[0]], place[1])
        return *header_merit(names, columns), columns is not None and len(names) > 1

    best = max(product(range(len(top)), separators), key=merit)
    if not merit(best)[0]:
        raise no_header(path, top[0])
    return best


def header_merit(names: list[str], columns: Collection[str] | None) -> tuple[int, bool]:
    """The larger, the likelier that these cells are the header. It starts with 0 if they can't be."""
    has_several = sum(map(bool, names)) > 1  # a title may be "Captions"
    return 1 if columns is None else min(len(set(names).intersection(columns)), 2), has_several


def no_header(path: ReadablePath, first_line: str) -> UserError:
    return UserError(
        f"{path}: no header with a known column; it starts with {first_line[:200]!r}. Add a header line, or "
        "name its columns with --column (in convert) or --json-keys (in tokenize)."
    )


def _records(
    waiting: deque[str], lines: Iterator[str], layout: _Layout, *, first_line: int
) -> Iterator[tuple[int, list[str]]]:
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while line := waiting.popleft() if waiting else next(lines, ""):
            taken.append(line)
            yield line

    number, separator = first_line, layout.separator
    while True:
        with contextlib.suppress(csv.Error):
            for cells in csv.reader(
                feed(), delimiter=separator, skipinitialspace=layout.is_padded, strict=True
            ):
                if separator == "\t" and _quotes_are_text(taken, cells, layout.width):
                    break
                yield number, cells
                number += len(taken)
                taken.clear()
            else:
                return
        # A quote that is just text, as in most TSV files. It must not swallow the rows after it.
        yield number, taken[0].rstrip("\r\n").split(separator)
        number += 1
        waiting.extendleft(reversed(taken[1:]))
        taken.clear()


def _quotes_are_text(lines: Sequence[str], cells: list[str], width: int) -> bool:
    """Whether an open quote and a later one have joined tab-separated cells or rows that are whole."""
    if len(lines) == 1:
        return len(cells) < width == lines[0].count("\t") + 1
    are_rows = [line.count("\t") + 1 == width for line in lines]
    # A line of a quoted cell may be indented with a tab, but then it has no first cell.
    later_rows = (is_row and line[0] != "\t" for line, is_row in zip(lines[1:], are_rows[1:], strict=True))
    return width > 1 and are_rows[0] and any(later_rows)


def _row(names: list[str], cells: list[str], separator: str) -> dict[str, object] | DataError:
    if any(names[len(cells) :]) or any(map(str.strip, cells[len(names) :])):
        return DataError(
            "malformed_row",
            f"the row has {len(cells)} cells but the header has {len(names)}. "
            f"Give every column a cell, and put double quotes around text that holds {separator!r}.",
        )
    try:
        "".join(cells).encode()
    except UnicodeEncodeError as error:
        return not_utf8(f"the byte 0x{ord(error.object[error.start]) & 0xFF:x}")
    return {
        name or f"column {number}": cell_value(name, cell) if cell.endswith(("]", "}")) else cell
        for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1)
        if name or cell.strip()
    }
