"""Where each member of a zip or tar file lies. The index is on disk, so memory doesn't grow with it."""

import contextlib
import os
import posixpath
import sqlite3
import struct
import tarfile
import tempfile
import threading
import weakref
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from ..errors import UserError
from .files import AnyPath
from .zip_format import ArchiveMember, zip_members

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE members (name BLOB PRIMARY KEY, start, stored_size, size, method, crc) WITHOUT ROWID;
"""
_ADD = "REPLACE INTO members VALUES (?, ?, ?, ?, ?, ?)"  # as in unpacking, the last of a name wins
_LINK = "REPLACE INTO members SELECT ?, start, stored_size, size, method, crc FROM members WHERE name = ?"
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


class ArchiveIndex:
    """A temporary SQLite file that has no name and never changes, so that forked workers can share it."""

    def __init__(self, path: AnyPath) -> None:
        self._lock = threading.Lock()
        #: Reads a range of the archive itself.
        self.read_range = _range_reader(path)
        with tempfile.NamedTemporaryFile() as temporary:
            with contextlib.closing(sqlite3.connect(temporary.name)) as database:
                database.executescript(_SCHEMA)
                _fill(database, path)
                database.commit()
            address = f"file:{temporary.name}?immutable=1"
            self._database = sqlite3.connect(address, uri=True, check_same_thread=False)
            self._database.execute("PRAGMA cache_size = -500")  # KiB
        # A connection refers to itself, so it would stay open until the next garbage collection.
        weakref.finalize(self, self._database.close)

    def find(self, name: str) -> ArchiveMember | None:
        rows = self._select("name = ?", _key(name))
        return ArchiveMember(name, *rows[0][1:]) if rows else None

    def under(self, folder: str) -> Iterator[ArchiveMember]:
        """The members in `folder` and its subfolders, in the order of their names' bytes."""
        after = _key(folder) + b"/" if folder else b""
        end = _key(folder) + b"0" if folder else b"\xff\xff"  # "0" comes right after "/"
        while rows := self._select("name > ? AND name < ? ORDER BY name LIMIT 256", after, end):
            yield from (ArchiveMember(os.fsdecode(name), *others) for name, *others in rows)
            after = rows[-1][0]

    def _select(self, condition: str, *values: bytes) -> list[tuple]:
        with self._lock:
            return self._database.execute(f"SELECT * FROM members WHERE {condition}", values).fetchall()


def _range_reader(path: AnyPath) -> Callable[[int, int], bytes]:
    if not isinstance(path, Path):
        return path.read_range

    def read_range(start: int, size: int) -> bytes:
        return os.pread(descriptor, max(min(size, total - start), 0), start)

    descriptor = os.open(path, os.O_RDONLY)
    weakref.finalize(read_range, os.close, descriptor)
    total = os.fstat(descriptor).st_size
    return read_range


def _key(name: str) -> bytes:
    return os.fsencode(name)


def _clean(name: str) -> bytes:
    """Archives hold names such as ./a.jpg, /data/a.jpg and, from Windows, images\\a.jpg."""
    return _key(posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/"))


def _fill(database: sqlite3.Connection, path: AnyPath) -> None:
    try:
        with path.open("rb") as file:
            if path.suffix.lower() == ".zip":
                database.executemany(_ADD, ((_clean(name), *rest) for name, *rest in zip_members(file)))
            else:
                _fill_from_tar(database, file)
    except (zipfile.BadZipFile, tarfile.TarError, struct.error) as error:
        raise UserError(
            f"{path} can't be read as an archive ({error}). Fetch it again if it is cut short, or unpack it."
        ) from None


def _fill_from_tar(database: sqlite3.Connection, file: BinaryIO) -> None:
    if (head := file.read(tarfile.BLOCKSIZE)).startswith(_COMPRESSED) and head[257:262] != b"ustar":
        raise tarfile.ReadError("it is compressed, and only a plain tar file can be read in place")
    file.seek(0)
    links = []  # a symbolic link may come before the file that it names
    with tarfile.open(fileobj=file, mode="r:") as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # or it would keep every header
            if member.isreg() and not member.issparse():
                place = ArchiveMember(member.name, member.offset_data, member.size, member.size)
                database.execute(_ADD, (_clean(member.name), *place[1:]))
            elif member.islnk():
                database.execute(_LINK, (_clean(member.name), _clean(member.linkname)))
            elif member.issym():
                target = f"{posixpath.dirname(member.name)}/{member.linkname}"
                links.append((_clean(member.name), _clean(target)))
        database.executemany(_LINK, links)
        # tarfile takes a damaged or missing header for the end of the archive.
        file.seek(tar.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it doesn't end as a tar file does")
