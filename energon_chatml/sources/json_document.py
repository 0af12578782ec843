"""JSON that isn't a row to a line: an array, {"data": [...]}, or indented objects one after another.

The standard library's scanner finds each row's end in a sliding window, which gives true line numbers.
ijson is quicker, but it tells no line, and NaN or one bad byte in a row would end the whole file.
"""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import IO

from ..conversation.dialects import ROW_KEYS
from ..errors import UserError
from ..storage import ReadablePath
from .batches import BATCH_BYTES, MAX_ROW_BYTES, RowBatch, batches_of, row_too_long
from .json_lines import parse_json, read_json_lines
from .opening import OpenFile, format_of

_ROW_LISTS = ("data", "rows", "records", "items", "examples", "instances")
_ROW_LIST = re.compile(rf'"({"|".join(_ROW_LISTS)})"\s*:\s*\[\s*\{{', re.IGNORECASE)
_ABOUT_THE_FILE = (
    "info",
    "meta",
    "metadata",
    "schema",
    "features",
    "license",
    "licenses",
    "description",
    "version",
)
_PARTS_OF_A_ROW = ROW_KEYS - {"id", "label"}
_WORDS_IN_PROSE = 7
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_LINE = re.compile(r"^[ \t]*\S.*", re.MULTILINE)
_scan = json.JSONDecoder(strict=False).raw_decode


def read_json(path: ReadablePath, file: OpenFile) -> Iterator[RowBatch]:
    """The content decides between lines and a document, since both go by the name .json."""
    if _is_json_lines(file.head, named_lines=format_of(path) != ".json"):
        return read_json_lines(path, file)
    rows = _Window(path, file.text).rows()
    items = ((line, len(text), text.encode("utf-8", "surrogateescape")) for line, text in rows)
    return batches_of(path, items, position=file.position, parse=parse_json)


def _is_json_lines(head: str, *, named_lines: bool) -> bool:
    first, *others = [found[0].rstrip() for found in islice(_LINE.finditer(head), 20)] or [""]
    if others:
        # The first lines may be broken. But a document's last row has no comma, and stands alone too.
        opens = first.lstrip().startswith("[") or first.endswith(("[", "{"))
        return _is_object_or_list(first.lstrip()) or sum(map(_is_object_or_list, others)) > opens
    first = first.lstrip()
    if first.startswith("[") or "\r" in first:  # an array, or lines that end in a bare carriage return
        return False
    return named_lines or not _ROW_LIST.search(first)


def _is_object_or_list(line: str) -> bool:
    try:
        return line[0] in "{[" and _scan(line)[1] == len(line)
    except (ValueError, RecursionError):
        return False


def _is_content(name: str, value: object) -> bool:
    """Whether a key beside the list of rows says something about each row, as a system prompt does."""
    return (
        bool(value) if name in _PARTS_OF_A_ROW else name not in _ABOUT_THE_FILE and _looks_like_content(value)
    )


def _looks_like_content(value: object) -> bool:
    if isinstance(value, dict):
        return any(_is_content(name.lower(), item) for name, item in value.items())
    if isinstance(value, list):
        return any(isinstance(item, dict) or _looks_like_content(item) for item in value)
    return isinstance(value, str) and len(value.split()) >= _WORDS_IN_PROSE


class _Window:
    """The part of a text that is being read. It grows only to hold a row that is longer than it."""

    def __init__(self, path: ReadablePath, stream: IO[str]) -> None:
        self.path, self.stream = path, stream
        self.text, self.at, self.line = "", 0, 1

    def rows(self) -> Iterator[tuple[int, str]]:
        """Each row's line and its text."""
        if self._peek() == "{":
            yield from self._first_object()
        while opening := self._peek():
            if opening == "[":
                yield from self._array()
            else:
                yield self.line, self._value()[1]
                self._take(",")

    def _array(self) -> Iterator[tuple[int, str]]:
        self._take("[")
        while not self._take("]"):
            yield self.line, self._value()[1]
            if not self._take(",") and self._peek() != "]":
                raise self._broken("a comma or a closing bracket is missing", self.at)

    def _first_object(self) -> Iterator[tuple[int, str]]:
        """Either the holder of all the rows, too large to take whole, or just the first row."""
        line, members, rows_name, content_name = self.line, [], None, None
        self._take("{")
        while not self._take("}"):
            name, name_text = self._value()
            if not self._take(":"):
                raise self._broken("a colon is missing", self.at)
            if self._peek() == "[" and str(name).lower() in _ROW_LISTS:
                rows_name = name
                if content_name is None:
                    yield from self._array()
            else:
                value, value_text = self._value()
                members.append(f"{name_text}:{value_text}")
                if _is_content(str(name).lower(), value):
                    content_name = name
            if rows_name is not None and content_name is not None:
                raise UserError(
                    f'{self.path}, line {line}: the list "{rows_name}" would be read as the rows, and '
                    f'"{content_name}" beside it would be lost. Save the rows alone, as a list or as JSON '
                    "Lines. If this object is itself one row, put [ and ] around it."
                )
            self._take(",")
        self._take(",")
        if rows_name is None:
            yield line, "{" + ",".join(members) + "}"

    def _value(self) -> tuple[object, str]:
        while True:
            try:
                value, end = _scan(self.text, self.at)
            except json.JSONDecodeError as error:
                at_the_edge = error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated")
                if at_the_edge and self._read_more():
                    continue
                raise self._broken(error.msg, error.pos) from None
            except (ValueError, RecursionError) as error:
                raise self._broken(str(error), self.at) from None
            if end < len(self.text) - 16 or not self._read_more():  # a number could go on
                text = self.text[self.at : end]
                self._advance(end)
                return value, text

    def _peek(self) -> str:
        """The next character that isn't white space, or "" at the end."""
        while not (found := _NOT_SPACE.search(self.text, self.at)):
            self._advance(len(self.text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _take(self, character: str) -> bool:
        if self._peek() != character:
            return False
        self.at += 1
        return True

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        held = len(self.text) - self.at
        if held >= MAX_ROW_BYTES:
            raise row_too_long(self.path, self.line)
        if more := self.stream.read(min(max(BATCH_BYTES, held), MAX_ROW_BYTES - held)):
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def _broken(self, cause: str, at: int) -> UserError:
        line = self.line + self.text.count("\n", self.at, at)
        found = repr(self.text[at : at + 40]) if self.text[at:].strip() else "the end of the file"
        return UserError(
            f"{self.path}, line {line}: the JSON is broken at {found} ({cause}), so the rows after it can't "
            "be told apart. Mend the file. In JSON Lines, a broken row costs only itself."
        )
