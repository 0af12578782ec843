"""The one table of media files' extensions, and the order in which names are taken."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

MediaKind = Literal["image", "video", "audio"]

_RARER_IMAGES = ("ppm", "pgm", "jp2", "heic", "heif")
#: Without their dots, and with the commonest first.
EXTENSIONS: dict[MediaKind, tuple[str, ...]] = {
    "image": ("jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "avif", "jfif", *_RARER_IMAGES),
    "video": ("mp4", "webm", "mkv", "avi", "mov", "m4v", "flv", "mpg", "mpeg", "wmv", "3gp", "ogv"),
    "audio": ("wav", "flac", "mp3", "ogg", "opus", "m4a", "aac", "aiff", "aif", "wma", "amr", "caf", "sph"),
}
#: Media that we can't decode. They are known so that no such file or name is passed over as something else.
UNSUPPORTED_EXTENSIONS = ("jxl", "dng", "cr2", "nef", "dcm", "nii", "exr", "pcm")

_KINDS = {extension: kind for kind, extensions in EXTENSIONS.items() for extension in extensions}
_ENDINGS = tuple(f".{extension}" for extension in (*_KINDS, *UNSUPPORTED_EXTENSIONS))
_DIGITS = re.compile("([0-9]+)")


@lru_cache(1024)  # a loader asks this of the same few part names for every sample
def extension_of(name: str) -> str:
    """What follows the last dot, in lower case. A name with no dot, such as a part's, is its own."""
    return name.rpartition(".")[2].lower()


def kind_of(name: object) -> MediaKind | None:
    """The kind of media that a file's name announces."""
    return _KINDS.get(extension_of(name)) if isinstance(name, str) and "." in name else None


def is_media_name(name: str) -> bool:
    return name.lower().endswith(_ENDINGS)


def natural_order(name: str) -> tuple[Sequence[int | str], str]:
    """A sort key that puts 2.jpg before 10.jpg."""
    return [int(piece) if place % 2 else piece for place, piece in enumerate(_DIGITS.split(name))], name


def in_listed_order(parts: Sequence[str], listed: object) -> list[str]:
    """A sample's media parts in the order of the file names that its JSON lists, if those name them all.

    The part "before.jpg" goes by that name, and also by "001.before.jpg" or "photos/before.jpg".
    """
    if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
        return list(parts)
    ordered = []
    for name in listed:
        ending = "." + name.lower().replace("/", ".")
        matches = [part for part in parts if ending.endswith(f".{part.lower()}")]
        matches = matches or [part for part in parts if part.lower().rpartition(".")[0] == name.lower()]
        ordered.append(max(matches, key=len, default=""))
    return ordered if set(ordered) == set(parts) else list(parts)
