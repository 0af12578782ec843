"""Reading any sample of a webdataset by its index, in one read, and much sooner than tarfile does."""

import io
import re
import tarfile
import uuid
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, TypeVar

from megatron.energon import BaseWebdatasetFactory, SourceInfo

from .. import storage
from ..errors import UserError
from .names import restore_key, skip_meta_re, split_name_re
from .tar_files import StoredSample, Tar, close_shards, open_shard

_BLOCK = 512
_RENAMING_HEADER = re.compile(rb" (path|size|GNU\.sparse\.\w+)=")

T = TypeVar("T")
#: A sample's parts by extension, and Energon's `__key__` and the like. Decoders put what they like in it.
Parts = dict[str, Any]
#: A file's name, start and size.
_Member = tuple[str, int, int]


class DamagedShardError(UserError):
    """A shard can't be read where its index says. This stops a run, as it isn't about one sample."""


class ShardReader:
    """Gives what Energon's own tar reader gives for a factory's shards, and can stand in for it."""

    def __init__(self, factory: BaseWebdatasetFactory, part_filter: Callable[[str], bool] | None) -> None:
        self._base_path, self.shards, self._is_included = factory.path, factory.shards, factory.sample_filter
        self._is_wanted = part_filter
        self.folder = storage.as_path(factory.path)
        #: The index of each shard's first sample, and then the number of samples.
        self.starts = [0, *accumulate(shard.count for shard in self.shards)]
        self._name = uuid.uuid4().hex

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> Parts | None:
        return self.parse(index, self.fetch(index))

    def close(self) -> None:
        close_shards()

    def shard_number(self, index: int) -> int:
        return bisect_right(self.starts, index) - 1

    def announce(self, index: int) -> None:
        """Let the disk start on a sample that will be fetched soon."""
        self._at(index, lambda tar, place: tar.announce(place))

    def fetch(self, index: int) -> StoredSample:
        """The sample's stretch of the tar."""
        return self._at(index, lambda tar, place: tar.read(place))

    def fetch_in_order(self, indexes: Sequence[int]) -> Iterator[bytes]:
        """Like `fetch` for rising indexes of one shard, but in a bucket with far fewer requests."""
        number = self.shard_number(indexes[0])
        places = (index - self.starts[number] for index in indexes)
        stored = self._at(indexes[0], lambda tar, _: tar.read_in_order(places))
        for index in indexes:
            yield self._at(index, lambda tar, place: next(stored))

    def parse(self, index: int, data: StoredSample) -> Parts | None:
        """The sample's wanted parts, or None if split.yaml excludes it."""
        try:
            members = _plain_members(data)
            key, parts = self._grouped(data, list(_any_members(data)) if members is None else members)
        except (tarfile.TarError, ValueError) as error:
            raise self._damaged(index, error) from None
        shard = self.shards[self.shard_number(index)].name
        if not self._is_included(f"{shard}/{key}"):
            return None
        names = tuple(f"{key}.{part}" for part in parts)
        source = SourceInfo(dataset_path=self._base_path, index=index, shard_name=shard, file_names=names)
        return {
            "__key__": key,
            "__shard__": shard,
            "__restore_key__": restore_key(index),
            "__sources__": (source,),
            **parts,
        }

    def _grouped(self, data: StoredSample, members: list[_Member]) -> tuple[str, dict[str, bytes]]:
        keys, parts = set(), {}
        for name, start, size in members:
            if (match := split_name_re.match(name)) and not skip_meta_re.match(name):
                keys.add(match[1])
                if start + size > len(data):
                    raise ValueError(f"{name} goes on past the sample's end")
                if self._is_wanted is None or self._is_wanted(match[2]):
                    parts[match[2]] = data[start : start + size]
        if len(keys) != 1:
            raise ValueError(f"{len(keys)} keys are where one sample should be")
        return keys.pop(), parts

    def _at(self, index: int, action: Callable[[Tar, int], T]) -> T:
        number = self.shard_number(index)
        try:
            tar = open_shard(self._name, self.folder, self.shards[number].name)
            return action(tar, index - self.starts[number])
        except (ValueError, FileNotFoundError) as error:
            raise self._damaged(index, error) from None

    def _damaged(self, index: int, cause: Exception) -> DamagedShardError:
        number = self.shard_number(index)
        return DamagedShardError(
            f"{self.folder / self.shards[number].name}, sample {index - self.starts[number] + 1}: the shard "
            f"is cut short, or has changed since it was indexed ({cause}). Copy it again, or run "
            "`energon-chatml prepare` on its folder."
        )


def _plain_members(data: StoredSample) -> list[_Member] | None:
    """The sample's files, or None if a header is anything but the plainest kind."""
    members, offset = [], 0
    while offset < len(data):
        header = data[offset : offset + _BLOCK]
        # A regular file or a PAX header, with an octal size, and a name that needs no prefix.
        if (
            header[257:262] != b"ustar"
            or header[156] not in b"0x"
            or header[124] & 0x80
            or header[345:346] != b"\0"
        ):
            return None
        size, start = int(header[124:136].strip(b"\0 "), 8), offset + _BLOCK
        offset = start + -(-size // _BLOCK) * _BLOCK
        if header[156:157] != b"x":
            members.append((header[:100].partition(b"\0")[0].decode(errors="surrogateescape"), start, size))
        elif _RENAMING_HEADER.search(data[start : start + size]):  # webdataset's hold only an mtime
            return None
    return members


def _any_members(data: StoredSample) -> Iterator[_Member]:
    with tarfile.open(fileobj=io.BytesIO(data[:]), mode="r:") as tar:
        for member in tar:
            if member.issparse():
                raise ValueError(f"{member.name} is stored as a sparse file")
            if member.isfile():
                yield member.name, member.offset_data, member.size
