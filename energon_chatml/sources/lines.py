"""Files with a row to a line. Only the line ends are found here; whoever takes a batch parses its rows."""

import codecs
from array import array
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from ..storage import ReadablePath, read_range
from .batches import BATCH_BYTES, MAX_ROW_BYTES, RowBatch, batches_of, not_utf8, row_too_long
from .opening import OpenFile, is_compressed


def read_text(path: ReadablePath, file: OpenFile) -> Iterator[RowBatch]:
    """Plain text. As in Hugging Face's `datasets`, each line is a row with the one key "text"."""
    if "\n" in file.head or "\r" not in file.head:
        return read_lines(path, file, _text_row)
    # The lines end in a bare carriage return.
    lines = enumerate(iter(partial(file.text.readline, MAX_ROW_BYTES), ""), 1)
    items = (
        (n, len(line), line.rstrip("\n").encode(errors="surrogateescape"))
        for n, line in lines
        if line.strip()
    )
    return batches_of(path, items, position=file.position, parse=_text_row)


def read_lines(path: ReadablePath, file: OpenFile, parse: Callable[[bytes], object]) -> Iterator[RowBatch]:
    """A plain local file's batches hold only a byte range, so its text never passes between processes."""
    if file.stream.read(3) != codecs.BOM_UTF8:
        file.stream.seek(0)
    quick_to_read_again = isinstance(path, Path) and not is_compressed(path)
    line = 1
    while block := file.stream.read(BATCH_BYTES):
        block += (rest := file.stream.readline(MAX_ROW_BYTES))
        filled = _filled_lines(block)
        if len(rest) == MAX_ROW_BYTES:
            raise row_too_long(path, line + len(filled) - 1)
        if filled.any():
            lines = array("q", (np.flatnonzero(filled) + line).tobytes())
            if quick_to_read_again:
                load = partial(_lines_in_range, path, file.position() - len(block), len(block))
            else:
                load = partial(_split, block)
            yield RowBatch(path, lines, len(block), file.position(), load, parse)
        line += len(filled)


def _text_row(line: bytes) -> dict[str, str]:
    try:
        return {"text": line.removesuffix(b"\r").decode()}
    except UnicodeDecodeError as error:
        raise not_utf8(error) from None


def _filled_lines(block: bytes) -> np.ndarray:
    """For each line, whether it holds more than white space."""
    codes = np.frombuffer(block, np.uint8)
    bounds = np.concatenate(([0], np.flatnonzero(codes[:-1] == ord("\n")) + 1, [len(block)]))
    filled = codes[bounds[:-1]] > ord(" ")
    for index in np.flatnonzero(~filled):
        filled[index] = not block[bounds[index] : bounds[index + 1]].isspace()
    return filled


def _split(block: bytes) -> list[bytes]:
    return [line for line in block.split(b"\n") if line and not line.isspace()]


def _lines_in_range(path: ReadablePath, start: int, size: int) -> list[bytes]:
    return _split(read_range(path, start, size))
