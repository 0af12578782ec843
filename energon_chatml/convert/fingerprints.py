"""The fingerprints of a dataset's shards, against which rows that are appended later are split.

Each job keeps those of its own shards in its journal. A shard that has none, as in a dataset of release
0.1.0, is read once, and the append that read it keeps them.
"""

import contextlib
import itertools
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from typing import BinaryIO

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from ..errors import DataError, UserError
from ..media.pickles import load_lists
from ..sources.opening import open_to_read_through
from ..storage import AnyPath
from .samples import fingerprints_of

#: In a job's journal.
KEPT = "fingerprints"
_SIZE_BYTES = 8
_LISTS = ("jpgs", "videos", "wavs")


class _Record(msgspec.Struct, array_like=True):
    shard: str
    #: A shard that has another size now has been replaced.
    shard_bytes: int
    #: Little-endian uint64.
    fingerprints: bytes
    checksum: int


def write_fingerprints(file: BinaryIO, shard: str, shard_bytes: int, fingerprints: np.ndarray) -> None:
    data = np.sort(fingerprints).astype("<u8").tobytes()
    record = msgspec.msgpack.encode(_Record(shard, shard_bytes, data, xxh3_64_intdigest(data)))
    file.write(len(record).to_bytes(_SIZE_BYTES, "little") + record)


def kept_fingerprints(paths: Iterable[AnyPath], sizes: Mapping[str, int]) -> Iterator[tuple[str, np.ndarray]]:
    """What the files at `paths` have on the shards in `sizes`. A damaged record is left out."""
    for path in paths:
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError), open_to_read_through(path) as file:
            while size := int.from_bytes(file.read(_SIZE_BYTES), "little"):
                record = msgspec.msgpack.decode(file.read(min(size, 1 << 30)), type=_Record)
                is_whole = record.checksum == xxh3_64_intdigest(record.fingerprints)
                if is_whole and sizes.get(record.shard) == record.shard_bytes:
                    yield record.shard, np.frombuffer(record.fingerprints, "<u8")


def read_fingerprints(shard: AnyPath) -> np.ndarray:
    """From the samples themselves."""
    found: list[int] = []
    try:
        with open_to_read_through(shard) as file, tarfile.open(fileobj=file, mode="r:") as tar:
            members = filter(tarfile.TarInfo.isreg, tar)
            for _, sample in itertools.groupby(members, lambda member: member.name.partition(".")[0]):
                parts = {
                    m.name.partition(".")[2]: data.read() for m in sample if (data := tar.extractfile(m))
                }
                found += _of_stored(parts)
    except (tarfile.TarError, DataError, msgspec.DecodeError) as error:
        raise UserError(f"{shard} is damaged ({error}), so nothing was appended. Copy it again.") from None
    return np.array(found, np.uint64)


def _of_stored(parts: dict[str, bytes]) -> list[int]:
    stored = msgspec.json.decode(parts.pop("json", b"{}"))
    lists: list[list] = [load_lists(parts.pop(name)) if name in parts else [] for name in _LISTS]
    images, videos, clips = lists
    media = [*images, *map(b"".join, videos), *clips, *parts.values()]
    return fingerprints_of(stored if isinstance(stored, dict) else {"conversations": stored}, media)
