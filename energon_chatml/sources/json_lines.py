"""JSON Lines: a row of JSON on each line."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from ..errors import DataError
from ..storage import ReadablePath
from .batches import Batch, not_utf8
from .lines import read_lines
from .opening import OpenFile

_decode = msgspec.json.Decoder().decode


def read_json_lines(path: ReadablePath, file: OpenFile) -> Iterator[Batch]:
    return read_lines(path, file, parse_json)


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
