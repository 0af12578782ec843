"""Paths that the operating system doesn't know: objects in a bucket, and members of an archive."""

import errno
import io
import os
import posixpath
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import BinaryIO, Literal, NamedTuple, TypeVar

from .ranges import RangeReader

P = TypeVar("P", bound="VirtualPath")


class FileInfo(NamedTuple):
    size: int
    #: Changes when the content does: it holds an object's ETag, or a local file's time of modification.
    stamp: str


@dataclass(frozen=True)
class VirtualPath(ABC):
    """Has the few methods of `pathlib.Path` that we use.

    It is no `os.PathLike`, so that it can never be taken for the name of a local file.
    """

    #: The path from the root. It has no slash at either end.
    key: str

    def __truediv__(self: P, name: str) -> P:
        return type(self)(**vars(self) | {"key": posixpath.normpath(f"/{self.key}/{name}").lstrip("/")})

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def stem(self) -> str:
        return PurePosixPath(self.key).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def parent(self: P) -> P:
        return self / ".."

    def with_name(self: P, name: str) -> P:
        return self.parent / name

    def with_suffix(self: P, suffix: str) -> P:
        return self.with_name(self.stem + suffix)

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        try:
            self.info()
        except FileNotFoundError:
            return False
        return True

    def open(self, mode: Literal["rb"], buffering: int = 8 << 20) -> BinaryIO:
        """A seekable file that fetches `buffering` bytes at a time."""
        whole = RangeReader.joining(lambda _, start, size: self.read_range(start, size), [self.info().size])
        return io.BufferedReader(whole, buffering)

    def read_if_small(self, limit: int) -> bytes | None:
        """The content, or None if it has more than `limit` bytes. In a bucket this is one request."""
        data = self.read_range(0, limit + 1)
        return data if len(data) <= limit else None

    def missing(self) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))

    @abstractmethod
    def is_dir(self) -> bool: ...

    @abstractmethod
    def info(self) -> FileInfo: ...

    @abstractmethod
    def read_bytes(self) -> bytes: ...

    @abstractmethod
    def read_range(self, start: int, size: int) -> bytes: ...

    @abstractmethod
    def list_files(self, *, recursive: bool) -> dict[str, FileInfo]: ...
