"""Files that appear under their names only when they are whole."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

UNFINISHED = ".unfinished"


def unfinished_name(folder: Path) -> Path:
    """A name of its own for each attempt: a task that Ray retries may still be running elsewhere."""
    return folder / f".{uuid.uuid4().hex}{UNFINISHED}"


@contextlib.contextmanager
def whole_file(path: Path, *, scratch: Path | None = None) -> Iterator[BinaryIO]:
    """Write in `scratch` (by default beside `path`), and rename to `path` if the block ends well."""
    unfinished = unfinished_name(scratch or path.parent)
    try:
        with naming(path), open(unfinished, "wb", buffering=1 << 20) as file:
            yield file
        os.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


def leave_the_cache(file: BinaryIO) -> None:
    """Start writing `file` to disk, and free the memory of what has got there.

    Gigabytes that nobody reads soon would push the source files out of the page cache. Filling fresh pages
    also costs several times as much as reusing these.
    """
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """A failed write names no file, or only the unfinished one. Name the one that the user knows."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or str(error.filename).endswith(UNFINISHED)):
            error.filename = str(path)
        raise
