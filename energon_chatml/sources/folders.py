"""A folder of images or audio clips, each with an optional caption in a .txt file of the same name."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ..errors import DataError
from .batches import Batch, batches_of, not_utf8

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".jfif")
AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a")
VIDEO_SUFFIXES = (".mp4", ".webm", ".mkv", ".avi", ".mov")
_NOMINAL_ROW_BYTES = 512
_DIGITS = re.compile("([0-9]+)")


def natural_order(name: str) -> tuple[list[Any], str]:
    """A sort key that puts 2.jpg before 10.jpg."""
    return [int(piece) if place % 2 else piece for place, piece in enumerate(_DIGITS.split(name))], name


def walk(folder: Path, ignore: Collection[Path]) -> Iterator[tuple[str, list[str]]]:
    """Each folder and its files' names, in an order that no file system changes. Hidden ones are left out."""
    seen = {os.path.realpath(path) for path in ignore} - {os.path.realpath(folder)}

    def fail(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(
            (name for name in folders if not name.startswith((".", "__MACOSX"))), key=natural_order
        )
        yield parent, [name for name in names if name[0] != "." and os.path.join(real, name) not in seen]


def captioned_files(folder: Path, ignore: Collection[Path]) -> Iterator[tuple[str, str | None]]:
    """The path of each image or clip, and of its caption."""
    for parent, names in walk(folder, ignore):
        captions = {name[:-4]: name for name in sorted(names) if name.lower().endswith(".txt")}
        for name in sorted(filter(is_image_or_audio, names), key=natural_order):
            caption = captions.get(name.rpartition(".")[0]) or captions.get(name)
            yield os.path.join(parent, name), caption and os.path.join(parent, caption)


def is_image_or_audio(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES + AUDIO_SUFFIXES)


def read_folder(folder: Path, ignore: Collection[Path]) -> Iterator[Batch]:
    count = 0

    def items() -> Iterator[tuple[int, int, Any]]:
        nonlocal count
        for count, (media, caption) in enumerate(captioned_files(folder, ignore), 1):
            yield count, _NOMINAL_ROW_BYTES, (media[len(os.path.join(folder, "")) :], media, caption)

    return batches_of(folder, items(), position=lambda: count, parse=_row)


def _row(item: tuple[str, str, str | None]) -> dict[str, Any]:
    name, media, caption_path = item
    caption = None
    if caption_path is not None:
        try:
            caption = Path(caption_path).read_text("utf-8-sig").strip()
        except UnicodeDecodeError as error:
            raise not_utf8(error).at(caption_path) from None
        except OSError as error:
            raise DataError("unreadable_file", f"{caption_path}: {error.strerror}.") from None
    kind = "image" if media.lower().endswith(IMAGE_SUFFIXES) else "audio"
    identity = os.fsencode(name.rpartition(".")[0]).decode(errors="backslashreplace")
    return {"id": identity, kind: media, "caption": caption}
