"""From what a row says about a file (a path, a data URI, embedded bytes) to the file. Nothing is fetched."""

import base64
import os
import re
import stat
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

from ..conversation.values import malformed
from ..errors import DataError
from ..media.file_names import EXTENSIONS, MediaKind

MAX_FILE_BYTES = 1 << 30  # of an image or an audio clip; a video is never read whole
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)


def locate(reference: Any, root: str, kind: MediaKind) -> bytes | str:
    """The bytes that `reference` holds, or the path of the file or folder that it names."""
    if isinstance(reference, dict):  # Hugging Face's Image, Audio and Video, or OpenAI's {"url": ...}
        reference = reference.get("bytes") or reference.get("path") or reference.get("url") or reference
    if isinstance(reference, bytes):
        return reference
    if type(reference) is int:
        reference = str(reference)
    if not isinstance(reference, str) or not reference.strip():
        raise malformed("the file", reference, "it must be a path, a data URI or embedded bytes")
    if reference[:5].lower() == "data:":
        return _data_of(reference)
    if len(reference) > 255 and reference.startswith(("/9j/", "iVBORw0KGgo")):  # a JPEG or PNG in bare base64
        return _data_of(f";base64,{reference}")
    if reference[:7].lower() == "file://":
        reference = unquote(reference[7:].removeprefix("localhost"))
    elif _URL.match(reference.lstrip()):
        raise DataError(
            "url", f"{reference!r:.200} is a URL, and none is fetched. Download it, and give its path."
        )
    for path in _spellings(reference, root, kind):
        if os.path.exists(path):
            return path
    raise DataError(
        "missing_file",
        f"there is no {os.path.join(root, reference)!r:.400}. Mend the path, or set --media-root to the "
        "folder from which it starts. If the column names no file, --ignore it.",
    )


def read(location: bytes | str) -> bytes:
    if isinstance(location, bytes):
        return location
    try:
        if (size := regular_file_size(location)) > MAX_FILE_BYTES:
            raise DataError(
                "too_large",
                f"the file has {size:,} bytes; the limit is {MAX_FILE_BYTES:,}. Use a smaller one.",
            )
        with open(location, "rb", buffering=0) as file:
            return file.readall()
    except OSError as error:
        raise unreadable(error.strerror) from None


def regular_file_size(path: str) -> int:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):  # reading a pipe or a device might never end
        raise unreadable("it is not a regular file")
    return status.st_size


def unreadable(cause: object) -> DataError:
    return DataError("unreadable_file", f"the file can't be read ({cause}). Check it and its permissions.")


def _spellings(reference: str, root: str, kind: MediaKind) -> Iterator[str]:
    yield os.path.join(root, reference)
    # A list made on Windows, a stray space in a cell, or an id without its extension.
    yield (path := os.path.join(root, reference.strip().replace("\\", "/")))
    for extension in EXTENSIONS[kind]:
        yield f"{path}.{extension}"
        yield f"{path}.{extension.upper()}"


def _data_of(uri: str) -> bytes:
    header, _, payload = uri.partition(",")
    try:
        if header.lower().endswith(";base64"):
            return base64.urlsafe_b64decode(payload + "==")  # takes both alphabets, with or without padding
        return unquote_to_bytes(payload)
    except ValueError as error:
        raise malformed("the data URI", uri, f"it must be valid base64 ({error})") from None
