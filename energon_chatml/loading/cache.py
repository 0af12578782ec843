"""The folder where lengths and plans are kept. Everything in it can be made again."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec
import xxhash

from .. import storage
from ..errors import UserError

T = TypeVar("T")

#: Part of every file's name. Raise it when the meaning of a file changes.
FORMAT = 1
_FOOTER_BYTES = 16


class Cache:
    """A file appears only when it is whole, and ends in a value with its checksum, which readers verify."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        folder = folder or os.environ.get("ENERGON_CHATML_CACHE") or _default_folder()
        path = storage.as_path(folder)
        if not (isinstance(path, Path) and _is_writable(path)):
            raise UserError(f"cache_dir is {folder}, but it must be a local folder that can be written to.")
        self.folder = path

    def path(self, kind: str, key: str) -> Path:
        return self.folder / f"{kind}-{FORMAT}" / key[:2] / key

    def read(self, kind: str, key: str, value_type: type[T]) -> T | None:
        """The file's closing value, or None if it is missing, cut short or damaged."""
        try:
            with open(self.path(kind, key), "rb") as file:
                end = file.seek(-_FOOTER_BYTES, os.SEEK_END)
                footer = file.read()
                start = int.from_bytes(footer[:8], "little")
                data = os.pread(file.fileno(), end - start, start) if start <= end else b""
            if xxhash.xxh3_64_digest(data) == footer[8:]:
                return msgspec.msgpack.decode(data, type=value_type)
        except (OSError, msgspec.DecodeError):
            pass
        return None

    def write(self, kind: str, key: str, value: object) -> None:
        with self.writing(kind, key) as file:
            self.close_with(file, value)

    @contextlib.contextmanager
    def writing(self, kind: str, key: str) -> Iterator[BinaryIO]:
        """For a file with raw data before its closing value."""
        path = self.path(kind, key)
        path.parent.mkdir(parents=True, exist_ok=True)
        with storage.whole_file(path) as file:
            yield file

    @staticmethod
    def close_with(file: BinaryIO, value: object) -> None:
        start, data = file.tell(), msgspec.msgpack.encode(value)
        if start:  # the checksum doesn't cover the raw data, so that must be on the disk before it
            file.flush()
            os.fsync(file.fileno())
        file.write(data + start.to_bytes(8, "little") + xxhash.xxh3_64_digest(data))

    @contextlib.contextmanager
    def lock(self, key: str) -> Iterator[None]:
        """Keeps other processes from doing the same work meanwhile. Nothing is wrong if they do."""
        with open(self.folder / "lock", "ab") as file:
            with contextlib.suppress(OSError):  # some cluster file systems have no locks
                fcntl.lockf(file, fcntl.LOCK_EX, 1, xxhash.xxh32_intdigest(key.encode()) >> 1)
            yield


def _default_folder() -> Path:
    """The user's cache, or a temporary folder in a container whose home is read-only."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "energon_chatml")
    return usual if _is_writable(usual) else Path(tempfile.gettempdir(), f"energon_chatml-{os.getuid()}")


def _is_writable(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder.is_dir() and os.access(folder, os.W_OK)
