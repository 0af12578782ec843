"""Writing large files without filling the page cache."""

import io
import os
from typing import BinaryIO


def leave_the_cache(file: BinaryIO) -> None:
    """Start writing `file` to disk, and free the memory of what has got there.

    Gigabytes that nobody reads soon would push the source files out of the page cache. Filling fresh pages
    also costs several times as much as reusing these. A file that is bound for a bucket is left alone.
    """
    if hasattr(os, "posix_fadvise") and isinstance(file, io.BufferedWriter | io.BufferedRandom):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
