"""Writing tar shards, with a listing from which they are indexed without being read again."""

import contextlib
import struct
import tarfile
from collections.abc import Iterator
from typing import BinaryIO

import msgspec

from .._energon.tar_index import encode_offsets
from ..jobs.files import leave_the_cache
from ..jobs.journal import Journal
from ..storage import AnyPath
from .samples import Sample

BLOCK = tarfile.BLOCKSIZE
_CACHED_BYTES = 8 << 20
_PADDING = [bytes(-size % BLOCK) for size in range(BLOCK)]
_TEMPLATE = tarfile.TarInfo("").tobuf(tarfile.USTAR_FORMAT)  # a plain file: mode 644, mtime 0, no owner
_MODE_AND_OWNER, _MTIME, _REST = _TEMPLATE[100:124], _TEMPLATE[136:148], _TEMPLATE[156:]
# The fields are the name, the mode and owner, the size, the mtime, the checksum and the rest.
_pack_header = struct.Struct("100s24s12s12s8s356s").pack
_TEMPLATE_SUM = sum(_MODE_AND_OWNER + _MTIME + b" " * 8 + _REST)


class Entry(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """One sample of a shard."""

    key: str
    part_sizes: dict[str, int]
    fingerprints: list[int]
    #: The file and line of its row, if it shares content with the val split of a dataset that is growing.
    tied_to_val: tuple[str, int] | None = None
    #: Whether it is held back for the test split, and not for val.
    is_test: bool = False

    @property
    def size(self) -> int:
        return sum(map(member_size, self.part_sizes.values()))


def member_size(content_size: int) -> int:
    return BLOCK + content_size + -content_size % BLOCK


def read_listing(path: AnyPath) -> list[Entry]:
    return msgspec.msgpack.decode(path.read_bytes(), type=list[Entry])


class ShardWriter(contextlib.ExitStack):
    """A tar file and its listing, which appear on a clean exit, and only if there was a sample.

    An `indexed` one also gets Energon's .tar.idx. `files` then names all that was written.
    """

    def __init__(
        self, journal: Journal, path: AnyPath, listing_path: AnyPath, *, indexed: bool = True
    ) -> None:
        super().__init__()
        self.journal, self.path, self.listing_path, self.indexed = journal, path, listing_path, indexed
        self.entries: list[Entry] = []
        self.files: list[AnyPath] = []
        self._file: BinaryIO | None = None
        self._cached_bytes = 0
        self._offsets = [0]

    def add(
        self, key: str, sample: Sample, *, tied_to_val: tuple[str, int] | None = None, is_test: bool = False
    ) -> None:
        sizes: dict[str, int] = {}
        pieces: list[bytes] = []
        total = 0
        for name, content in sample.parts.items():
            size = sizes[name] = len(content)
            pieces += _header(f"{key}.{name}".encode(), size), content, _PADDING[size % BLOCK]
            total += member_size(size)
        self._write(Entry(key, sizes, sample.fingerprints, tied_to_val, is_test), pieces, total)

    def copy(self, entry: Entry, members: bytes) -> None:
        """Add a sample as it stood in another shard."""
        self._write(entry, [members], len(members))

    def _write(self, entry: Entry, pieces: list[bytes], size: int) -> None:
        if self._file is None:
            self._file = self.enter_context(self._writing())
        if self._cached_bytes >= _CACHED_BYTES:
            leave_the_cache(self._file)
            self._cached_bytes = 0
        self._file.writelines(pieces)
        self._cached_bytes += size
        self._offsets.append(self._offsets[-1] + size)
        self.entries.append(entry)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[BinaryIO]:
        with self.journal.writing(self.path) as file:
            yield file
            file.write(bytes(2 * BLOCK))
        self.journal.write(self.listing_path, msgspec.msgpack.encode(self.entries))
        self.files = [self.path, self.listing_path]
        if self.indexed:
            self.files.append(self.path.with_suffix(".tar.idx"))
            self.journal.write(self.files[-1], encode_offsets(self._offsets))


def _header(name: bytes, size: int) -> bytes:
    """What `TarInfo.tobuf` gives, in a tenth of its time."""
    octal_size = b"%011o" % size
    checksum = b"%06o\0 " % sum(name + octal_size, _TEMPLATE_SUM)
    return _pack_header(name, _MODE_AND_OWNER, octal_size, _MTIME, checksum, _REST)
