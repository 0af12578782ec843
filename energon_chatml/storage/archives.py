"""Zip and tar files as folders, read in place: nothing is unpacked to disk."""

import contextlib
import errno
import functools
import io
import lzma
import os
import threading
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO, Literal, cast

from .archive_index import ArchiveIndex
from .files import AnyPath, ReadablePath, file_info
from .paths import FileInfo, VirtualPath
from .ranges import RangeReader
from .zip_format import ArchiveMember, header_size, read_member, unpacking

ARCHIVE_SUFFIXES = (".zip", ".tar")
_OPEN_ARCHIVES = 128  # each takes two descriptors
_indexing = threading.Lock()


@dataclass(frozen=True)
class ArchivePath(VirtualPath):
    """A member of an archive, or a folder of them. The archive may be local or in a bucket."""

    archive: AnyPath
    #: The archive's own stamp, so that the index of an earlier version is never used.
    stamp: str

    @classmethod
    def top_of(cls, archive: AnyPath) -> "ArchivePath":
        return cls(key="", archive=archive, stamp=file_info(archive).stamp)

    def __str__(self) -> str:
        return f"{self.archive}/{self.key}" if self.key else str(self.archive)

    def is_dir(self) -> bool:
        return not self.key or any(self._index().under(self.key))

    def info(self) -> FileInfo:
        return self._info(self._member())

    def list_files(self, *, recursive: bool) -> dict[str, FileInfo]:
        start = len(self.key) + 1 if self.key else 0
        found = ((member.name[start:], member) for member in self._index().under(self.key))
        return {name: self._info(member) for name, member in found if recursive or "/" not in name}

    def read_bytes(self) -> bytes:
        return self._read(self._index(), self._member())

    def read_if_small(self, limit: int) -> bytes | None:
        index = self._index()
        if not (member := index.find(self.key)):
            raise self.missing()
        return self._read(index, member) if member.size <= limit else None

    def read_range(self, start: int, size: int) -> bytes:
        with self.open("rb", io.DEFAULT_BUFFER_SIZE) as file:
            file.seek(start)
            return file.read(size)

    def open(self, mode: Literal["rb"], buffering: int = 8 << 20) -> BinaryIO:
        """Seeking is quick unless the member is compressed."""
        member, read_range = self._member(), self._index().read_range
        with self._naming_damage():
            header = 0 if member.crc is None else header_size(read_range(member.start, 30))

        def read_stored(start: int, size: int) -> bytes:
            return read_range(member.start + header + start, size)

        stored = io.BufferedReader(RangeReader(read_stored, member.stored_size), buffering)
        if member.method == zipfile.ZIP_STORED:
            return stored
        with self._naming_damage():
            content = unpacking(member, stored)

        def read_content(start: int, size: int) -> bytes:
            with self._naming_damage():
                content.seek(start)
                return content.read(size)

        return cast(BinaryIO, io.BufferedReader(RangeReader(read_content, member.size), buffering))

    def _read(self, index: ArchiveIndex, member: ArchiveMember) -> bytes:
        if member.crc is None:
            return index.read_range(member.start, member.size)
        with self._naming_damage():
            return read_member(member, index.read_range)

    def _index(self) -> ArchiveIndex:
        with _indexing:  # or each of many threads would build the same one
            return _index_of(self.archive, self.stamp)

    def _member(self) -> ArchiveMember:
        if member := self._index().find(self.key):
            return member
        raise self.missing()

    def _info(self, member: ArchiveMember) -> FileInfo:
        return FileInfo(member.size, self.stamp)

    @contextlib.contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError) as error:
            raise OSError(errno.EIO, f"it can't be unpacked: {error}", str(self)) from None


def through_archives(path: ReadablePath) -> ReadablePath:
    """`path` itself, unless it is an archive or leads into one, as images.zip/train/1.jpg does."""
    if isinstance(path, ArchivePath) or not any(suffix in str(path).lower() for suffix in ARCHIVE_SUFFIXES):
        return path
    for folder, rest in _folders_above(cast(AnyPath, path)):
        if folder.suffix.lower() in ARCHIVE_SUFFIXES and folder.is_file():
            return ArchivePath.top_of(folder) / rest
    return path


def packed_folder(path: ReadablePath, *, below: ReadablePath) -> ArchivePath | None:
    """The folder `path` as unpacking would give it, if it, or a folder between it and `below`, is packed.

    Rows often name images/1.jpg while only images.zip is there, with or without a folder images inside.
    """
    if isinstance(path, ArchivePath):
        return None
    for folder, rest in _folders_above(cast(AnyPath, path)):
        if folder == below or not folder.name:
            break
        for archive in (folder.with_name(folder.name + suffix) for suffix in ARCHIVE_SUFFIXES):
            if archive.is_file():
                top = ArchivePath.top_of(archive)
                return (top / folder.name if (top / folder.name).is_dir() else top) / rest
    return None


def _folders_above(path: AnyPath) -> Iterator[tuple[AnyPath, str]]:
    """`path` and each folder above it, with the way from there to `path`."""
    rest = ""
    while path.name:
        yield path, rest
        path, rest = path.parent, f"{path.name}/{rest}"


@functools.lru_cache(_OPEN_ARCHIVES)
def _index_of(archive: AnyPath, stamp: str) -> ArchiveIndex:
    return ArchiveIndex(archive)


def _unlock_in_child() -> None:
    global _indexing
    _indexing = threading.Lock()


os.register_at_fork(after_in_child=_unlock_in_child)
