"""From what a row says about a file (a path, a data URI, embedded bytes) to the file.

Nothing is fetched from the web.
"""

import base64
import os
import re
import stat
from urllib.parse import unquote, unquote_to_bytes

from ..conversation.values import malformed
from ..errors import DataError
from ..media.file_names import MediaKind
from .media_root import IN_BUCKET, MediaRoot, VirtualFile

MAX_FILE_BYTES = 1 << 30  # of an image or an audio clip; a video is never read whole
_URL_SECRETS = re.compile(r"(://)(?:[^/\s]*@)?([^?\s]*)\S*")
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)

#: A file's bytes, the path of a local file or folder, or one in a bucket or an archive.
Location = bytes | str | VirtualFile


def unwrap(reference: object) -> object:
    """The bytes or the name in Hugging Face's Image, Audio and Video, or in OpenAI's {"url": ...}."""
    if isinstance(reference, dict):
        reference = reference.get("bytes") or reference.get("path") or reference.get("url") or reference
    return str(reference) if type(reference) is int else reference


def locate(reference: object, root: MediaRoot, kind: MediaKind) -> Location:
    """The bytes that `reference` holds, or the path of the file or folder that it names."""
    if isinstance(reference := unwrap(reference), bytes):
        return reference
    if not isinstance(reference, str) or not reference.strip():
        raise malformed("the file", reference, "it must be a path, a data URI or embedded bytes")
    if reference[:5].lower() == "data:":
        return _data_of(reference)
    if len(reference) > 255 and reference.startswith(("/9j/", "iVBORw0KGgo")):  # a JPEG or PNG in bare base64
        return _data_of(f";base64,{reference}")
    if reference[:7].lower() == "file://":
        reference = unquote(reference[7:].removeprefix("localhost"))
    elif _URL.match(reference.lstrip()) and not IN_BUCKET.match(reference.lstrip()):
        url = without_secrets(reference)
        raise DataError("url", f"{url!r:.200} is a URL, and none is fetched. Download it, and give its path.")
    if found := root.find(reference, kind):
        return found
    path = without_secrets(root.join(reference))
    raise DataError(
        "missing_file",
        f"there is no {path!r:.400}. Mend the path, or set --media-root to the "
        "folder from which it starts. If the column names no file, --ignore it.",
    )


def read(location: Location) -> bytes:
    if isinstance(location, bytes):
        return location
    if isinstance(location, str):
        _require_small(regular_file_size(location))
        with open(location, "rb", buffering=0) as file:
            return file.readall()
    if location.data is not None:
        return location.data
    _require_small(location.path.info().size)
    return location.path.read_bytes()


def _require_small(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise DataError(
            "too_large", f"the file has {size:,} bytes; the limit is {MAX_FILE_BYTES:,}. Use a smaller one."
        )


def regular_file_size(path: str) -> int:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):  # reading a pipe or a device might never end
        raise unreadable("it is not a regular file")
    return status.st_size


def unreadable(cause: object) -> DataError:
    return DataError("unreadable_file", f"the file can't be read ({cause}). Check it and its permissions.")


def without_secrets(text: str) -> str:
    """For messages. A URL may hold a password before its host, and a token or a signature in its query."""
    return _URL_SECRETS.sub(r"\1\2", text[:10_000])


def _data_of(uri: str) -> bytes:
    header, _, payload = uri.partition(",")
    try:
        if header.lower().endswith(";base64"):
            return base64.urlsafe_b64decode(payload + "==")  # takes both alphabets, with or without padding
        return unquote_to_bytes(payload)
    except ValueError as error:
        raise malformed("the data URI", uri, f"it must be valid base64 ({error})") from None
