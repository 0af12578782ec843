"""JSON Lines: a row of JSON on each line."""

import json
from collections.abc import Iterator

import msgspec

from ..conversation.literals import decode_loose_json
from ..errors import DataError
from ..storage import ReadablePath
from .batches import RowBatch, not_utf8
from .lines import read_lines
from .opening import OpenFile

_decode = msgspec.json.Decoder().decode


def read_json_lines(path: ReadablePath, file: OpenFile) -> Iterator[RowBatch]:
    return read_lines(path, file, parse_json)


def parse_json(text: bytes) -> object:
    try:
        return _decode(text)
    except (ValueError, RecursionError):
        pass
    try:
        return decode_loose_json(text.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise not_utf8(error) from None
    except (ValueError, RecursionError) as error:
        cause = (
            f"{error.msg}: character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        )
        raise DataError("invalid_json", f"the row is not valid JSON ({cause}). Mend or remove it.") from None
