"""Measuring the items of a dataset, a chunk of one shard at a time, without decoding any media."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import xxhash

from ..encoders.items import Item
from ..errors import DataError
from ..planning.lengths import RECORD
from .fingerprints import fingerprint
from .samples import SampleEncoder, checksum

_SAMPLES_IN_CHUNK = 1024
_SAMPLES_IN_STEP = 16
_KEPT_STAMPS = 16


@dataclass(frozen=True)
class Chunk:
    #: Its place among all the chunks of the blend.
    number: int
    member: int
    shard: int
    #: The samples' indexes in the dataset.
    indexes: Sequence[int]
    #: For error messages.
    place: str


class Counts(msgspec.Struct):
    """What became of some samples."""

    used: int = 0
    skipped: dict[str, int] = {}
    #: The first message of each reason for skipping.
    examples: dict[str, str] = {}
    #: Samples that were changed but kept, by reason.
    changed: dict[str, int] = {}
    #: The samples whose file under `media_root` couldn't be read. That can change while the shard doesn't.
    without_files: list[int] = []

    def skip(self, error: DataError, place: int) -> None:
        if error.reason == "missing_file":
            self.without_files.append(place)
        self.skipped[error.reason] = self.skipped.get(error.reason, 0) + 1
        self.examples.setdefault(error.reason, error.message.encode(errors="backslashreplace").decode())

    def add(self, other: "Counts", first: int) -> None:
        self.without_files += [first + place for place in other.without_files]
        self.used += other.used
        self.skipped = dict(Counter(self.skipped) + Counter(other.skipped))
        self.changed = dict(Counter(self.changed) + Counter(other.changed))
        self.examples = other.examples | self.examples


class Measured(msgspec.Struct):
    #: Records of the table of lengths, with the samples numbered from the start of their shard.
    records: bytes
    counts: Counts
    #: Digests of the samples' stored bytes, and of the tokens made of them.
    data_digest: str
    token_digest: str
    #: The stamps of the files that are known to hold these bytes.
    stamps: list[str]


def chunks_of(members: Sequence[SampleEncoder]) -> list[Chunk]:
    chunks: list[Chunk] = []
    for member, samples in enumerate(members):
        dataset = samples.dataset
        for number, shard in enumerate(dataset.shards):
            for start in range(0, len(shard.indexes), _SAMPLES_IN_CHUNK):
                if indexes := dataset.indexes_within(shard.indexes[start : start + _SAMPLES_IN_CHUNK]):
                    chunks.append(Chunk(len(chunks), member, number, indexes, f"{dataset.name}/{shard.name}"))
    return chunks


def measure(members: Sequence[SampleEncoder], chunk: Chunk) -> tuple[int, Measured]:
    """The chunk's number and its lengths, from the cache if its bytes and the settings are the same."""
    samples = members[chunk.member]
    if not (cache := samples.cache):
        return chunk.number, _measure(samples, chunk)
    key, stamp = _key(samples, chunk), samples.stamps[chunk.shard]
    with cache.lock(key):
        measured = _read(samples, chunk)
        if not (measured and stamp in measured.stamps):
            # A copied or touched shard has a new stamp, and hashing it is much quicker than measuring it.
            if measured and measured.data_digest == _data_digest(samples, chunk):
                measured.stamps = [stamp, *measured.stamps[:_KEPT_STAMPS]]
            else:
                measured = _measure(samples, chunk)
            cache.write("lengths", key, measured)
    return chunk.number, measured


def cached(members: Sequence[SampleEncoder], chunk: Chunk) -> Measured | None:
    samples = members[chunk.member]
    measured = _read(samples, chunk)
    return measured if measured and samples.stamps[chunk.shard] in measured.stamps else None


def store(members: Sequence[SampleEncoder], chunk: Chunk, measured: Measured) -> None:
    """Keep what another machine measured."""
    if cache := members[chunk.member].cache:
        cache.write("lengths", _key(members[chunk.member], chunk), measured)


def _read(samples: SampleEncoder, chunk: Chunk) -> Measured | None:
    if not (samples.cache and (measured := samples.cache.read("lengths", _key(samples, chunk), Measured))):
        return None
    first = samples.dataset.shards[chunk.shard].indexes.start
    return (
        measured
        if samples.still_lacks_files(first + place for place in measured.counts.without_files)
        else None
    )


def _key(samples: SampleEncoder, chunk: Chunk) -> str:
    """The file's size keeps like-named shards of other datasets apart."""
    shard, size = samples.dataset.shards[chunk.shard], samples.shard_sizes[chunk.shard]
    places = np.asarray(chunk.indexes, np.int64) - shard.indexes.start
    return fingerprint(samples.key, shard.name, size, places.tobytes())


def _stored(samples: SampleEncoder, chunk: Chunk, digest: xxhash.xxh3_128) -> Iterator[bytes]:
    for data in samples.dataset.fetch_in_order(chunk.indexes):
        digest.update(data)
        yield data


def _data_digest(samples: SampleEncoder, chunk: Chunk) -> str:
    digest = xxhash.xxh3_128()
    for _ in _stored(samples, chunk, digest):
        pass
    return digest.hexdigest()


def _encoded(
    samples: SampleEncoder, chunk: Chunk, stored: Iterator[bytes], counts: Counts
) -> Iterator[tuple[int, int, list[Item]]]:
    """Each usable sample's index, checksum and items. A step is quicker when it runs for several in a row."""
    indexes, first = chunk.indexes, samples.dataset.shards[chunk.shard].indexes.start
    for start in range(0, len(indexes), _SAMPLES_IN_STEP):
        loaded, encoded = [], []
        for index, data in zip(indexes[start : start + _SAMPLES_IN_STEP], stored, strict=False):
            try:
                loaded.append((index, checksum(data), samples.sample(index, data)))
            except DataError as error:
                counts.skip(error, index - first)
        for index, check, sample in loaded:
            try:
                encoded.append((index, check, samples.items(sample)))
            except DataError as error:
                counts.skip(error, index - first)
        yield from encoded


def _measure(samples: SampleEncoder, chunk: Chunk) -> Measured:
    encoder, first = samples.encoder, samples.dataset.shards[chunk.shard].indexes.start
    data_digest, token_digest = xxhash.xxh3_128(), xxhash.xxh3_128()
    counts, records = Counts(), []
    for index, check, items in _encoded(samples, chunk, _stored(samples, chunk, data_digest), counts):
        counts.used += bool(items)
        is_frozen = samples.freeze(index, items)
        for piece, item in enumerate(items):
            records.append((*encoder.size_of(item), index - first, piece, is_frozen, check))
            for tokens in encoder.tokens_of(item):
                token_digest.update(tokens.data)
            for reason, _ in item.notes:
                counts.changed[reason] = counts.changed.get(reason, 0) + 1
    table = np.array(records, RECORD).tobytes()
    token_digest.update(table)
    stamps = [samples.stamps[chunk.shard]]
    return Measured(table, counts, data_digest.hexdigest(), token_digest.hexdigest(), stamps)
