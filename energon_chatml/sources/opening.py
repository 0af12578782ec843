"""Opening a text source, compressed or not, wherever it is."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, BinaryIO

from ..errors import UserError
from ..storage import ReadablePath, StorageError
from .batches import BATCH_BYTES

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# Large dumps are often made with `zstd --long=31`, which a reader must allow.
_ANY_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
_DECOMPRESSORS: dict[str, Callable[[BinaryIO], io.BufferedIOBase]] = {
    ".gz": lambda file: gzip.GzipFile(fileobj=file),
    ".zst": lambda file: zstd.ZstdFile(file, options=_ANY_WINDOW),
    ".bz2": bz2.BZ2File,
    ".xz": lzma.LZMAFile,
}
COMPRESSIONS = tuple(_DECOMPRESSORS)
_READ_AHEAD_BYTES = 32 << 20


def is_compressed(path: ReadablePath) -> bool:
    return path.suffix.lower() in _DECOMPRESSORS


def format_of(path: ReadablePath) -> str:
    """The suffix that names the format, in lower case: ".jsonl" for "a.JSONL.gz"."""
    return PurePosixPath(path.stem if is_compressed(path) else path.name).suffix.lower()


def open_to_read_through(path: ReadablePath) -> BinaryIO:
    """For reading from start to end, which from a bucket is quickest in long steps."""
    return path.open("rb") if isinstance(path, Path) else path.open("rb", _READ_AHEAD_BYTES)


@dataclass(frozen=True)
class OpenFile:
    stream: IO[bytes]
    #: The same stream, decoded. Bytes that aren't UTF-8 become lone surrogates, and cost only their row.
    text: IO[str]
    #: The start of the text, from which a reader tells the layout.
    head: str
    #: Bytes read so far from the file as it is stored.
    position: Callable[[], int]


@contextlib.contextmanager
def open_source(path: ReadablePath) -> Iterator[OpenFile]:
    with open_to_read_through(path) as stored, _decompressing(path, stored) as stream:
        head = stream.read(BATCH_BYTES)
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in head[:4]:
            raise UserError(f"{path} starts with {head[:4]!r}, so it is not UTF-8 text. Save it as UTF-8.")
        stream.seek(0)
        with io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline="") as text:
            yield OpenFile(stream, text, head.decode("utf-8-sig", "replace"), stored.tell)


@contextlib.contextmanager
def _decompressing(path: ReadablePath, stored: BinaryIO) -> Iterator[BinaryIO]:
    if not is_compressed(path):
        yield stored
        return
    suffix = path.suffix.lower()
    try:
        yield _DECOMPRESSORS[suffix](stored)  # type: ignore[misc]
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        if isinstance(error, StorageError) or getattr(error, "errno", None):  # the data is not at fault
            raise
        raise UserError(f"{path} is cut short or not a {suffix} file ({error}). Fetch it again.") from None
