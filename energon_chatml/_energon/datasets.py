"""One dataset's shards, and reading any one of its samples through its real factory."""

import os
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from megatron.energon import BaseWebdatasetFactory, Sample, SavableDataset

from .. import storage
from ..errors import DataError, place_of
from .names import IS_ENERGON_8, FieldAccessError, Tags, restore_key
from .shard_reader import Parts, ShardReader
from .stock import subset_range
from .tar_files import StoredSample


class Shard(NamedTuple):
    name: str
    #: Its samples' indexes in the dataset's split.
    indexes: range


@dataclass(eq=False)
class Dataset:
    """One split of one dataset, as a member of a blend."""

    factory: BaseWebdatasetFactory
    weight: float | None = None
    repetitions: float = 1
    #: The name of its folder, with as many of the folders above as it takes to tell it from the others.
    name: str = ""
    #: Uses only so many of the first samples.
    limit: int | None = None
    #: The datasets, itself included, that have its weight together, and share it by their sizes.
    shares_with: Sequence["Dataset"] = field(default=(), repr=False)
    path: storage.AnyPath = field(init=False)

    def __post_init__(self) -> None:
        self.path = storage.as_path(self.factory.paths[0])
        self.name = self.path.name

    @property
    def tags(self) -> Tags:
        return getattr(self._tar_factories[0], "tags" if IS_ENERGON_8 else "subflavors", None) or {}

    @cached_property
    def shards(self) -> list[Shard]:
        if self.is_joined:
            return [Shard("join", range(len(self._joined.dataset.join_readers[0])))]
        starts = self._reader.starts
        return [Shard(shard.name, range(*starts[n : n + 2])) for n, shard in enumerate(self.factory.shards)]

    @property
    def is_joined(self) -> bool:
        return hasattr(self.factory, "inner_datasets")

    @property
    def is_crude(self) -> bool:
        return not issubclass(self._tar_factories[0].__sample_type__, Sample)

    @cached_property
    def indexes(self) -> range | np.ndarray:
        """The samples that the blend's subset and filter leave, in rising order."""
        if (view := getattr(self.factory, "filter_view", None)) is None:
            return self._subset
        with view:
            return np.fromiter(map(view.__getitem__, self._subset), np.int64)

    def indexes_within(self, bounds: range) -> Sequence[int]:
        used = self.indexes
        if isinstance(used, range):
            return range(max(bounds.start, used.start), min(bounds.stop, used.stop))
        return used[slice(*used.searchsorted([bounds.start, bounds.stop]))].tolist()

    def selection(self) -> tuple[int, int, str | bool]:
        """What decides `indexes`. A large filter's file is quicker to look at than to read."""
        view = getattr(self.factory, "filter_view", None)
        filter_stamp = view is not None and file_stamp(storage.as_path(view._index_path))
        return self._subset.start, self._subset.stop, filter_stamp

    def reading_settings(self) -> list[object]:
        """The code and settings that make a sample of a shard's bytes."""
        settings: list[object] = [getattr(self.factory, "_sample_joiner", None)]
        for factory in self._tar_factories:
            settings += [type(factory), factory.__sample_type__, factory._sample_loader, factory.part_filter]
            settings += [getattr(factory, "media_settings", None), sorted(factory.sample_excludes)]
        return settings

    def stamps(self) -> list[str]:
        """For each shard, a text that changes whenever the shard does."""
        stamps = [stamp for factory in self._tar_factories for stamp in _shard_stamps(factory)]
        if self.is_joined:
            return [" ".join([*stamps, file_stamp(storage.as_path(self.factory.join_index))])]
        return stamps

    def announce(self, index: int) -> None:
        if not self.is_joined:
            self._reader.announce(index)

    def fetch(self, index: int) -> StoredSample | None:
        """The sample's stored bytes, or None if it is joined. Threads may call this side by side."""
        return None if self.is_joined else self._reader.fetch(index)

    def fetch_in_order(self, indexes: Sequence[int]) -> Iterator[bytes]:
        """The stored bytes of some rising indexes of one shard."""
        return map(self._joined_bytes, indexes) if self.is_joined else self._reader.fetch_in_order(indexes)

    def parts(self, index: int, data: StoredSample | None = None) -> Parts | None:
        """The undecoded parts, or None if split.yaml excludes the sample. `data` is what `fetch` gave."""
        if not self.is_joined:
            return self._reader[index] if data is None else self._reader.parse(index, data)
        raw = self._joined.dataset.restore_sample(restore_key(index))
        return raw.data[0] and {**raw.data[0], "__joined__": raw}

    def load(self, parts: Parts) -> Sample:
        try:
            return self.factory.load_sample(parts.get("__joined__", parts))
        except FieldAccessError as error:
            place = place_of(parts["__shard__"], parts["__key__"])
            raise DataError("missing_part", f"{place}: {error!s:.100}") from None

    def _joined_bytes(self, index: int) -> bytes:
        """A joined sample is no stretch of one tar, so its parts stand for its content."""
        sides = self._joined.dataset.restore_sample(restore_key(index)).data
        return b"".join(part for side in sides if side for part in side.values() if isinstance(part, bytes))

    @cached_property
    def _subset(self) -> range:
        return subset_range(self.factory, len(self.shards[0].indexes) if self.is_joined else None)[
            : self.limit
        ]

    @property
    def _tar_factories(self) -> list[BaseWebdatasetFactory]:
        return self.factory.inner_datasets if self.is_joined else [self.factory]

    @cached_property
    def _reader(self) -> ShardReader:
        return ShardReader(self.factory, self.factory.part_filter)

    @cached_property
    def _joined(self) -> SavableDataset:
        return self.factory.build()


def file_stamp(path: storage.AnyPath) -> str:
    if not isinstance(path, Path):
        return storage.file_info(path).stamp
    return _local_stamp(str(path))


def _local_stamp(path: str) -> str:
    """Unlike the time of modification, the time of the last change can't be set back by a copying tool."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return "missing"  # reading it will say so
    return f"{status.st_size} bytes, {status.st_mtime_ns}, {status.st_ctime_ns}, {path}"


def _shard_stamps(factory: BaseWebdatasetFactory) -> list[str]:
    folder = storage.as_path(factory.path)
    if isinstance(folder, Path):
        return [_local_stamp(os.path.join(folder, shard.name)) for shard in factory.shards]
    # Only the shards' own folders are listed, since millions of media files may lie in others.
    parents = list({posixpath.dirname(shard.name) for shard in factory.shards})
    listings = dict(
        zip(parents, storage.in_flight(lambda name: storage.list_files(folder / name), parents), strict=True)
    )
    found = (listings[parent].get(name) for parent, name in (posixpath.split(s.name) for s in factory.shards))
    return [info.stamp if info else "missing" for info in found]
