"""One shard's samples as stretches of its tar, found through Energon's .tar.idx, on a disk or in a bucket."""

import os
import resource
import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from .. import storage
from ..storage import AnyPath, RemotePath
from .tar_index import bounds_in, entries_of

# An open shard takes two descriptors. All the readers of a process share a quarter of its limit.
_OPEN_SHARDS = min(max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8, 1), 128)
# A remote index is fetched in pages. Those that a process keeps cover 8 million samples, in 64 MB.
_SAMPLES_IN_PAGE, _KEPT_PAGES = 1024, 8192
_BYTES_IN_REQUEST, _REQUESTS_AHEAD = 4 << 20, 4
#: Up to this size, one read of a whole sample is quicker than a read for each header and part.
LARGE_SAMPLE_BYTES = 256 << 10


@dataclass(frozen=True, slots=True)
class LargeSample:
    """A sample that stays on the disk until it is sliced, so that each of its parts is copied only once."""

    tar: "LocalTar"
    start: int
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, span: slice) -> bytes:
        start, stop, _ = span.indices(self.size)
        return self.tar.read_range(self.start + start, stop - start)


#: A sample's stretch of its tar, headers included.
StoredSample = bytes | LargeSample


class LocalTar:
    def __init__(self, path: Path) -> None:
        self._tar, self._index = map(self._descriptor, (str(path), f"{path}.idx"))
        self._size = os.fstat(self._tar).st_size

    def announce(self, place: int) -> None:
        self._advise(*self._span(place), "POSIX_FADV_WILLNEED")

    def read(self, place: int) -> StoredSample:
        start, size = self._span(place)
        return LargeSample(self, start, size) if size > LARGE_SAMPLE_BYTES else self.read_range(start, size)

    def read_in_order(self, places: Iterable[int]) -> Iterator[bytes]:
        self._advise(0, 0, "POSIX_FADV_SEQUENTIAL")  # the operating system then reads further ahead
        return (self.read_range(*self._span(place)) for place in places)

    def read_range(self, start: int, size: int) -> bytes:
        return _whole(os.pread(self._tar, size, start), size)

    def _advise(self, start: int, size: int, advice: str) -> None:
        if hasattr(os, "posix_fadvise"):  # macOS doesn't have it
            os.posix_fadvise(self._tar, start, size, getattr(os, advice))

    def _span(self, place: int) -> tuple[int, int]:
        offset, size = entries_of(place, 1)
        start, end = bounds_in(os.pread(self._index, size, offset))
        if end > self._size:
            raise ValueError(f"its index points to bytes {start:,} to {end:,} of {self._size:,}")
        return start, end - start

    def _descriptor(self, path: str) -> int:
        descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor


class RemoteTar:
    """A sample costs one request, and one more if its page of the index hasn't been fetched yet."""

    def __init__(self, path: RemotePath, reader: str) -> None:
        self._path, self._reader = path, reader

    def announce(self, place: int) -> None:
        """The caller's threads keep requests in flight instead."""

    def read(self, place: int) -> bytes:
        return self._read_neighbours([self._bounds(place)])[0]

    def read_in_order(self, places: Iterable[int]) -> Iterator[bytes]:
        """Samples that lie next to each other share a request."""
        for samples in storage.in_flight(self._read_neighbours, self._neighbours(places), _REQUESTS_AHEAD):
            yield from samples

    def _neighbours(self, places: Iterable[int]) -> Iterator[list[tuple[int, int]]]:
        run: list[tuple[int, int]] = []
        for start, end in map(self._bounds, places):
            if run and (start != run[-1][1] or end - run[0][0] > _BYTES_IN_REQUEST):
                yield run
                run = []
            run.append((start, end))
        if run:
            yield run

    def _read_neighbours(self, bounds: list[tuple[int, int]]) -> list[bytes]:
        first = bounds[0][0]
        data = self._path.read_range(first, bounds[-1][1] - first)
        return [_whole(data[start - first : end - first], end - start) for start, end in bounds]

    def _bounds(self, place: int) -> tuple[int, int]:
        number, in_page = divmod(place, _SAMPLES_IN_PAGE)
        return bounds_in(_page(self._reader, self._path, number).offsets(), in_page)


class _Page:
    """A part of a remote index, which is fetched once however many threads want it."""

    def __init__(self, tar: RemotePath, number: int) -> None:
        self._index, self._number = tar.with_name(f"{tar.name}.idx"), number
        self._lock, self._offsets = threading.Lock(), b""

    def offsets(self) -> bytes:
        with self._lock:
            if not self._offsets:
                first = self._number * _SAMPLES_IN_PAGE
                self._offsets = self._index.read_range(*entries_of(first, _SAMPLES_IN_PAGE))
            return self._offsets


@lru_cache(_KEPT_PAGES)
def _page(reader: str, tar: RemotePath, number: int) -> _Page:
    return _Page(tar, number)


os.register_at_fork(after_in_child=_page.cache_clear)  # a thread of the parent may hold a page's lock


Tar = LocalTar | RemoteTar


@lru_cache(_OPEN_SHARDS)
def open_shard(reader: str, folder: AnyPath, name: str) -> Tar:
    """`reader` is part of the key, so that a new reader never gets a file that was replaced since."""
    path = folder / name
    return LocalTar(path) if isinstance(path, Path) else RemoteTar(path, reader)


close_shards = open_shard.cache_clear


def _whole(data: bytes, size: int) -> bytes:
    if len(data) != size:
        raise ValueError(f"{len(data):,} of {size:,} bytes are there")
    return data
