"""Opening a text source, gzipped or not."""

import codecs
import contextlib
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ..errors import UserError
from .batches import BATCH_BYTES


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def format_of(path: Path) -> str:
    """The suffix that names the format, in lower case: ".jsonl" for "a.JSONL.gz"."""
    return (path.with_suffix("") if is_gzipped(path) else path).suffix.lower()


@dataclass(frozen=True)
class OpenFile:
    stream: IO[bytes]
    #: The same stream, decoded. Bytes that aren't UTF-8 become lone surrogates, and cost only their row.
    text: IO[str]
    #: The start of the text, from which a reader tells the layout.
    head: str
    #: Bytes read so far from the file on disk.
    position: Callable[[], int]


@contextlib.contextmanager
def open_source(path: Path) -> Iterator[OpenFile]:
    with open(path, "rb") as on_disk:
        stream: Any = gzip.GzipFile(fileobj=on_disk) if is_gzipped(path) else on_disk
        try:
            head = stream.read(BATCH_BYTES)
            if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in head[:4]:
                raise UserError(
                    f"{path} starts with {head[:4]!r}, so it is not UTF-8 text. Save it as UTF-8."
                )
            stream.seek(0)
            with io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline="") as text:
                yield OpenFile(stream, text, head.decode("utf-8-sig", "replace"), on_disk.tell)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise UserError(f"{path} is cut short or not a gzip file ({error}). Fetch it again.") from None
