"""JSON Lines. Only the line ends are found here; the rows are parsed by whoever takes the batch."""

import codecs
import json
from array import array
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ..errors import DataError
from .batches import BATCH_BYTES, MAX_ROW_BYTES, Batch, not_utf8, row_too_long
from .opening import OpenFile, is_gzipped

_decode = msgspec.json.Decoder().decode


def read_json_lines(path: Path, file: OpenFile) -> Iterator[Batch]:
    """A plain file's batches hold only a byte range, so its text never passes between processes."""
    if file.stream.read(3) != codecs.BOM_UTF8:
        file.stream.seek(0)
    line = 1
    while block := file.stream.read(BATCH_BYTES):
        block += (rest := file.stream.readline(MAX_ROW_BYTES))
        filled = _filled_lines(block)
        if len(rest) == MAX_ROW_BYTES:
            raise row_too_long(path, line + len(filled) - 1)
        if filled.any():
            lines = array("q", (np.flatnonzero(filled) + line).tobytes())
            if is_gzipped(path):
                load = partial(_split, block)
            else:
                load = partial(_read_range, path, file.position() - len(block), len(block))
            yield Batch(path, lines, len(block), file.position(), load, parse_json)
        line += len(filled)


def parse_json(text: bytes) -> Any:
    try:
        return _decode(text)
    except (ValueError, RecursionError):
        pass
    try:
        # Python's own writer puts NaN for pandas' empty cells, and its reader says where an error is.
        row = json.loads(text.decode("utf-8-sig"), parse_constant=lambda _: None, strict=False)
        msgspec.json.encode(row)  # refuses half of a surrogate pair, which no tokenizer takes
        return row
    except UnicodeDecodeError as error:
        raise not_utf8(error) from None
    except (ValueError, RecursionError) as error:
        cause = (
            f"{error.msg}: character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        )
        raise DataError("invalid_json", f"the row is not valid JSON ({cause}). Mend or remove it.") from None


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


def _read_range(path: Path, start: int, size: int) -> list[bytes]:
    with open(path, "rb") as file:
        file.seek(start)
        return _split(file.read(size))
