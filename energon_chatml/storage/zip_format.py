"""A zip file's directory, an entry at a time.

`zipfile` holds an object for every member, which is gigabytes in each worker for the archives that image
sets come in. So we go through the directory ourselves, and leave the unusual methods of compression to it.
"""

import contextlib
import io
import os
import struct
import zipfile
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from zlib_ng import zlib_ng  # its CRC is ten times as fast as zlib's, which would take a fifth of `convert`

_END = struct.Struct("<4s2H4xLL2x")  # signature, disks, and the directory's size and start
_END_64 = struct.Struct("<4s12x2L16xQQ")
_LOCATOR_BYTES = 20
_ENTRY = struct.Struct("<4s4x2H4x3L3H8xL")
_LOCAL_HEADER = struct.Struct("<26x2H")
_TOO_LARGE = 0xFFFFFFFF  # the true value is in the entry's zip64 field
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800

# A local header is seldom longer, so that one request fetches it along with the member.
_USUAL_HEADER_BYTES = 400


class ArchiveMember(NamedTuple):
    """A file in an archive. In a zip, `start` is that of its header; in a tar, that of its content."""

    name: str
    start: int
    stored_size: int
    size: int
    method: int = zipfile.ZIP_STORED
    #: None in a tar, which keeps no checksum of the content.
    crc: int | None = None


def zip_members(file: BinaryIO) -> Iterator[ArchiveMember]:
    start, size, shift = _find_directory(file)
    file.seek(start)
    while size > 0:
        signature, flags, method, crc, stored, full, *lengths, header = _ENTRY.unpack(file.read(_ENTRY.size))
        if signature != b"PK\1\2":
            raise zipfile.BadZipFile("its directory is damaged")
        if flags & _ENCRYPTED:
            raise zipfile.BadZipFile("it needs a password")
        rest = file.read(sum(lengths))
        size -= _ENTRY.size + sum(lengths)
        name, extra = rest[: lengths[0]], rest[lengths[0] : lengths[0] + lengths[1]]
        if _TOO_LARGE in (full, stored, header):
            large = _zip64_values(extra)
            full, stored, header = [next(large, 0) if n == _TOO_LARGE else n for n in (full, stored, header)]
        if not name.endswith((b"/", b"\\")):
            yield ArchiveMember(_decode_name(name, flags), header + shift, stored, full, method, crc)


def read_member(member: ArchiveMember, read_range: Callable[[int, int], bytes]) -> bytes:
    """Its content, checked against its CRC."""
    fetched = read_range(member.start, _USUAL_HEADER_BYTES + member.stored_size)
    if (start := header_size(fetched)) > _USUAL_HEADER_BYTES:
        fetched, start = read_range(member.start + start, member.stored_size), 0
    content = stored = fetched[start : start + member.stored_size]
    if member.method == zipfile.ZIP_DEFLATED:
        with contextlib.suppress(zlib_ng.error):  # type: ignore[arg-type]
            content = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS).decompress(stored, member.size + 1)
    if len(content) == member.size and zlib_ng.crc32(content) == member.crc:
        return content
    with unpacking(member, io.BytesIO(stored)) as file:  # another method, or damage, which zipfile names
        if len(content := file.read(member.size + 1)) != member.size:
            raise zipfile.BadZipFile("it doesn't have its stated size")
    return content


def header_size(header: bytes) -> int:
    if not header.startswith(b"PK\3\4") or len(header) < _LOCAL_HEADER.size:
        raise zipfile.BadZipFile("its header is damaged")
    return _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(header))


def unpacking(member: ArchiveMember, stored: BinaryIO) -> zipfile.ZipExtFile:
    """The member's content, from a file of its stored bytes. Reading it to its end checks the CRC."""
    info = zipfile.ZipInfo(member.name)
    info.compress_type, info.compress_size, info.file_size = member.method, member.stored_size, member.size
    info.CRC = member.crc or 0
    return zipfile.ZipExtFile(stored, "r", info)


def _find_directory(file: BinaryIO) -> tuple[int, int, int]:
    """Its start and size, and how many bytes stand in front of the archive proper."""
    tail_start = file.seek(max(file.seek(0, os.SEEK_END) - 70_000, 0))  # a comment has up to 65,535 bytes
    tail = file.read()
    if (at := tail.rfind(b"PK\5\6")) < 0:
        raise zipfile.BadZipFile("it has no directory at its end")
    _, *disks, size, start = _END.unpack_from(tail, at)
    if tail[:at][-_LOCATOR_BYTES:].startswith(b"PK\6\7"):
        at -= _LOCATOR_BYTES + _END_64.size
        _, *disks, size, start = _END_64.unpack_from(tail, at)
    if any(disks):
        raise zipfile.BadZipFile("it is one of several parts, which `zip -s 0` joins")
    if (true_start := tail_start + at - size) < 0:
        raise zipfile.BadZipFile("its directory is damaged")
    return true_start, size, true_start - start


def _zip64_values(extra: bytes) -> Iterator[int]:
    while extra:
        kind, size = struct.unpack_from("<2H", extra)
        if kind == 1:
            yield from struct.unpack_from(f"<{size // 8}Q", extra, 4)
        extra = extra[4 + size :]


def _decode_name(name: bytes, flags: int) -> str:
    """The format's default is code page 437, but macOS and Linux write UTF-8 without saying so."""
    try:
        return name.decode()
    except UnicodeDecodeError:
        return name.decode(errors="replace") if flags & _UTF8_NAME else name.decode("cp437")
