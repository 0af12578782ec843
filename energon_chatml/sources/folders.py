"""A folder of media files as rows. A .txt or .json file of the same name describes each."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import NamedTuple

from ..errors import DataError
from ..media.file_names import kind_of
from ..storage import ReadablePath, StorageError, for_each_file
from .batches import RowBatch, not_utf8
from .json_lines import parse_json
from .listings import Folder, MediaFile

_NOMINAL_ROW_BYTES = 512
_ROWS_IN_BATCH = 250


class _Item(NamedTuple):
    parent: ReadablePath
    file: MediaFile
    #: The text of the files that describe it, by name, or why one can't be read.
    texts: Mapping[str, str | DataError]

    def text(self, name: str) -> str:
        if isinstance(text := self.texts[name], DataError):
            raise text
        return text


def read_folder(folder: Folder, is_wanted: Callable[[ReadablePath], bool]) -> Iterator[RowBatch]:
    """The media files in those subfolders that are wanted."""
    listings = (listing for listing in folder.listings() if listing.media and is_wanted(listing.parent))
    files = ((listing.parent, file) for listing in listings for file in listing.media)
    top, done = folder.tree.top, 0
    while some := list(islice(files, _ROWS_IN_BATCH)):
        lines = range(done + 1, (done := done + len(some)) + 1)
        size = _NOMINAL_ROW_BYTES * len(some)
        yield RowBatch(top, lines, size, done, partial(_with_texts, some), partial(_row, str(top)))


def _with_texts(files: list[tuple[ReadablePath, MediaFile]]) -> list[_Item]:
    """A whole batch's descriptions are read at once, so that in a bucket the requests overlap."""
    names = dict.fromkeys((parent, name) for parent, file in files for name in file[1:] if name)
    texts = dict(zip(names, for_each_file(_text, [parent / name for parent, name in names]), strict=True))
    return [
        _Item(parent, file, {name: texts[parent, name] for name in file[1:] if name})
        for parent, file in files
    ]


def _row(folder: str, item: _Item) -> dict[str, object]:
    parent, file = str(item.parent), item.file
    path, stem = os.path.join(parent, file.name), file.name.rpartition(".")[0]
    name = os.path.join(parent, stem)[len(os.path.join(folder, "")) :]
    row: dict[str, object] = {"id": os.fsencode(name).decode(errors="backslashreplace")}
    row |= (
        _described(item.text(file.json), os.path.join(parent, file.json)) if file.json else {"caption": None}
    )
    row[kind_of(file.name) or "file"] = path
    caption = None
    if file.caption:
        caption = item.text(file.caption).strip()
    elif file.transcripts:
        lines = (line.split(maxsplit=1) for line in item.text(file.transcripts).splitlines())
        caption = next((words[1].strip() for words in lines if len(words) == 2 and words[0] == stem), None)
    if caption is not None:
        if row.get("caption") is not None and str(row["caption"]).strip() != caption:
            row["json.caption"] = row["caption"]
        row["caption"] = caption
    return row


def _described(text: str, path: str) -> dict[str, object]:
    try:
        described = parse_json(text.encode())
    except DataError as error:
        raise error.at(path) from None
    if not isinstance(described, dict | list):
        return {"caption": described}
    return described if isinstance(described, dict) else {"messages": described}


def _text(path: ReadablePath) -> str | DataError:
    try:
        return path.read_bytes().decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        return not_utf8(error).at(str(path))
    except StorageError:
        raise
    except OSError as error:
        return DataError("unreadable_file", f"{path}: {error.strerror}.")
