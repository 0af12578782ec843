"""A folder of media files as rows. A .txt or .json file of the same name describes each."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import DataError
from ..media.file_names import kind_of
from .batches import Batch, batches_of, not_utf8
from .json_lines import parse_json
from .listings import Exclusions, MediaFile, listings
from .splits import SplitName, split_named

_NOMINAL_ROW_BYTES = 512


def split_of_folder(parent: str, top: str | None) -> SplitName | None:
    """By the names of the folders below `top`. A media file's own name says nothing about its split."""
    return None if top is None else split_named(Path(parent).relative_to(top).parts)


def read_folder(
    folder: Path, exclusions: Exclusions, top: str | None, split: SplitName | None
) -> Iterator[Batch]:
    """The media files of `folder` that are in `split`."""
    count = 0

    def items() -> Iterator[tuple[int, int, Any]]:
        nonlocal count
        for listing in listings(folder, exclusions):
            if listing.media and split_of_folder(listing.parent, top) == split:
                for file in listing.media:
                    count += 1
                    yield count, _NOMINAL_ROW_BYTES, (listing.parent, file)

    return batches_of(folder, items(), position=lambda: count, parse=functools.partial(_row, folder))


def _row(folder: Path, item: tuple[str, MediaFile]) -> dict[str, Any]:
    parent, file = item
    path, stem = os.path.join(parent, file.name), file.name.rpartition(".")[0]
    name = os.path.join(parent, stem)[len(os.path.join(folder, "")) :]
    row: dict[str, Any] = {"id": os.fsencode(name).decode(errors="backslashreplace")}
    row |= _described(os.path.join(parent, file.json)) if file.json else {"caption": None}
    row[kind_of(file.name) or "file"] = path
    caption = None
    if file.caption:
        caption = _text(os.path.join(parent, file.caption)).strip()
    elif file.transcripts:
        lines = (
            line.strip().partition(" ") for line in _text(os.path.join(parent, file.transcripts)).splitlines()
        )
        caption = next((text.strip() for clip, _, text in lines if clip == stem), None)
    if caption is not None:
        if row.get("caption") is not None and str(row["caption"]).strip() != caption:
            row["json.caption"] = row["caption"]
        row["caption"] = caption
    return row


def _described(path: str) -> dict[str, Any]:
    try:
        described = parse_json(_text(path).encode())
    except DataError as error:
        raise error.at(path) from None
    if not isinstance(described, dict | list):
        return {"caption": described}
    return described if isinstance(described, dict) else {"messages": described}


def _text(path: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise not_utf8(error).at(path) from None
    except OSError as error:
        raise DataError("unreadable_file", f"{path}: {error.strerror}.") from None
