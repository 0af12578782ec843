"""CSV and TSV, with whichever separator, and with or without a title above the header."""

import csv
from collections import deque
from collections.abc import Collection, Iterator
from itertools import islice, product
from pathlib import Path
from typing import Any

from ..errors import DataError, UserError
from .batches import MAX_ROW_BYTES, Batch, already_parsed, batches_of, not_utf8, row_too_long
from .opening import OpenFile, format_of

_MAX_LINES_ABOVE_HEADER = 20


def read_table(path: Path, file: OpenFile, columns: Collection[str]) -> Iterator[Batch]:
    """`columns` are the names, in lower case, by which the header is recognised."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    lines = _lines(path, file)
    top = list(islice(lines, _MAX_LINES_ABOVE_HEADER + 1))
    if not any(line.strip() for line in top):
        return iter(())
    above, separator = _find_header(path, top, columns)
    names = _names(top[above], separator)
    if repeated := {name for name in names if name and names.count(name) > 1}:
        raise UserError(
            f"{path}, line {above + 1}: the header repeats {sorted(repeated)}. Rename one of each."
        )
    # Where the header has a space after each separator, those of the rows aren't data either.
    padded = f"{separator} " in top[above]
    records = _records(deque(top[above + 1 :]), lines, separator, padded, first_line=above + 2)
    items = (
        (line, sum(map(len, cells)) + 64, _row(names, cells, separator))
        for line, cells in records
        if any(map(str.strip, cells))
    )
    return batches_of(path, items, position=file.position, parse=already_parsed)


def _lines(path: Path, file: OpenFile) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.text.readline(MAX_ROW_BYTES), ""), 1):
        if len(line) == MAX_ROW_BYTES:
            raise row_too_long(path, number)
        yield line


def _names(line: str, separator: str) -> list[str]:
    return [
        name.strip().lower()
        for name in next(csv.reader([line.replace("\0", "")], delimiter=separator, skipinitialspace=True))
    ]


def _find_header(path: Path, top: list[str], columns: Collection[str]) -> tuple[int, str]:
    """The first line, and the separator, that give the most known names."""
    separators = "\t,;|" if format_of(path) == ".tsv" else ",;\t|"

    def merit(place: tuple[int, str]) -> tuple[int, bool]:
        names = _names(top[place[0]], place[1])
        return min(len(set(names).intersection(columns)), 2), len(names) > 1  # a title may be "Captions"

    best = max(product(range(len(top)), separators), key=merit)
    if not merit(best)[0]:
        raise UserError(
            f"{path}: no header with a known column; the file starts with {top[0][:200]!r}. Add a header "
            "line, or name its columns with --column (in convert) or --json-keys (in tokenize)."
        )
    return best


def _records(
    waiting: deque[str], lines: Iterator[str], separator: str, padded: bool, *, first_line: int
) -> Iterator[tuple[int, list[str]]]:
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while line := waiting.popleft() if waiting else next(lines, ""):
            taken.append(line)
            yield line

    number = first_line
    while True:
        try:
            for cells in csv.reader(feed(), delimiter=separator, skipinitialspace=padded, strict=True):
                yield number, cells
                number += len(taken)
                taken.clear()
            return
        except csv.Error:
            # A quote that is just text, as in most TSV files. It must not swallow the rows after it.
            yield number, taken[0].rstrip("\r\n").split(separator)
            number += 1
            waiting.extendleft(reversed(taken[1:]))
            taken.clear()


def _row(names: list[str], cells: list[str], separator: str) -> dict[str, Any] | DataError:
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
    return {name: cell for name, cell in zip(names, cells, strict=False) if name}
