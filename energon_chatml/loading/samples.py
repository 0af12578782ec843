"""From a dataset and an index to an encoder's items."""

import bisect
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
import xxhash
from megatron.energon import Sample

from .. import storage
from .._energon.datasets import Dataset
from .._energon.tar_files import LARGE_SAMPLE_BYTES, StoredSample
from ..encoders.base import BaseEncoder
from ..encoders.items import Item, Origin
from ..errors import DataError
from .cache import Cache
from .fingerprints import fingerprint, own_code

_ANNOUNCED_AHEAD, _REQUESTS_IN_FLIGHT = 32, 64
#: A sample with more items than this would take too long to encode again for each of them.
_MAX_ITEMS_NOT_FROZEN = 4
_CHECKED_BYTES = 32 << 10


class _Frozen(msgspec.Struct):
    shard: str
    key: str
    #: Where each item starts in the file, and where the last ends.
    bounds: list[int]
    digests: list[int]


class SampleEncoder:
    """Encodes the samples of one dataset, and keeps the items of very long ones in the cache."""

    def __init__(
        self, dataset: Dataset, encoder: BaseEncoder, cache: Cache | None, settings_key: str
    ) -> None:
        self.dataset, self.encoder, self.cache = dataset, encoder, cache
        #: Names all that decides the items, other than the shards.
        self.key = fingerprint(
            own_code(), settings_key, dataset.path.name, dataset.tags, dataset.reading_settings()
        )
        self.stamps = dataset.stamps()
        self.shard_sizes = [stamp.partition(" ")[0] for stamp in self.stamps]
        self.stamped_key = fingerprint(self.key, "\n".join(self.stamps))

    def sample(self, index: int, data: StoredSample | None = None) -> Sample | None:
        """`data` is what the dataset's `fetch` gave. A sample that split.yaml excludes is None."""
        if (parts := self.dataset.parts(index, data)) is None:
            return None
        try:
            return self.dataset.load(parts)
        except DataError as error:
            raise DataError(error.reason, f"{self.dataset.name}/{error}") from None

    def items(self, sample: Sample | None) -> list[Item]:
        return [] if sample is None else self.encoder.items_of(sample, self.dataset.name)

    def still_lacks_files(self, indexes: Iterable[int]) -> bool:
        """Whether each of these samples still names a file that can't be read."""
        for index in indexes:
            try:
                self.sample(index)
                return False
            except DataError as error:
                if error.reason != "missing_file":
                    return False
        return True

    def freeze(self, index: int, items: list[Item]) -> bool:
        """Store a sample's items if that is worth it, and say whether it is."""
        if len(items) <= _MAX_ITEMS_NOT_FROZEN:
            return False
        frozen = [data for item in items if (data := self.encoder.freeze(item)) is not None]
        if len(frozen) < len(items):
            return False
        if self.cache:
            origin, bounds = items[0].origin, [0, *itertools.accumulate(map(len, frozen))]
            with self.cache.writing("pieces", self._frozen_key(index)) as file:
                file.writelines(frozen)
                digests = list(map(xxhash.xxh3_64_intdigest, frozen))
                self.cache.close_with(file, _Frozen(origin.shard, origin.key, bounds, digests))
        return True

    def thaw(self, index: int, piece: int) -> Item | None:
        """One item of a sample that `freeze` stored, or None if it isn't whole in this machine's cache."""
        key = self._frozen_key(index)
        if not (self.cache and (frozen := self.cache.read("pieces", key, _Frozen))):
            return None
        start, end = frozen.bounds[piece : piece + 2]
        data = storage.read_range(self.cache.path("pieces", key), start, end - start)
        if xxhash.xxh3_64_intdigest(data) != frozen.digests[piece]:
            return None
        item, dataset = self.encoder.thaw(data), self.dataset
        item.__key__ = frozen.key
        item.origin = Origin(dataset.path.name, frozen.shard, frozen.key, dataset.tags, dataset.name)
        return item

    def _frozen_key(self, index: int) -> str:
        shards = self.dataset.shards
        number = bisect.bisect_right(shards, index, key=lambda shard: shard.indexes.start) - 1
        return fingerprint(self.key, self.stamps[number], index - shards[number].indexes.start)


def checksum(data: StoredSample) -> int:
    """Sixteen bits for each sample, and both ends of a large one, are enough to notice a replaced shard."""
    checked = data[:] if len(data) <= LARGE_SAMPLE_BYTES else data[:_CHECKED_BYTES] + data[-_CHECKED_BYTES:]
    return xxhash.xxh3_64_intdigest(checked) & 0xFFFF


Wanted = tuple[Dataset, int] | None


def fetched_ahead(wanted: Iterable[Wanted], datasets: Iterable[Dataset]) -> Iterator[StoredSample | None]:
    """The stored bytes of each wanted sample, with the disk or the network already at work on the next."""
    if not all(isinstance(dataset.path, Path) for dataset in datasets):
        yield from storage.in_flight(_fetch, wanted, _REQUESTS_IN_FLIGHT)
        return
    announced: deque[Wanted] = deque()
    for sample in wanted:
        if sample:
            Dataset.announce(*sample)
        announced.append(sample)
        if len(announced) == _ANNOUNCED_AHEAD:
            yield _fetch(announced.popleft())
    yield from map(_fetch, announced)


def _fetch(sample: Wanted) -> StoredSample | None:
    return Dataset.fetch(*sample) if sample else None
