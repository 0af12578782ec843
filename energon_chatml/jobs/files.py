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
        with open(unfinished, "wb", buffering=1 << 20) as file:
            yield file
        os.replace(unfinished, path)
    except OSError as error:
        if error.filename in (None, str(unfinished)):
            error.filename = str(path)  # a failed write names no file
        raise
    finally:
        unfinished.unlink(missing_ok=True)
