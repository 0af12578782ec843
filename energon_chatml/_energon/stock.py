"""What our factories change in the datasets that stock Energon builds from them."""

import math
from typing import Protocol

from megatron.energon import BaseWebdatasetFactory, SavableDataset

from .names import IS_ENERGON_8, restore_key
from .shard_reader import Parts, ShardReader

_GOLDEN_SECTION = (math.sqrt(5) - 1) / 2
_LONGEST_RUN, _LEAST_RUNS = 32, 1 << 14


class Reader(Protocol):
    """What Energon's sampler asks of the reader of a dataset's shards."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> Parts | None: ...
    def close(self) -> None: ...


def improve_reading(factory: BaseWebdatasetFactory, dataset: SavableDataset, *, interleave: bool) -> None:
    """Give `dataset`, which `factory.build` returned, our quicker reader of local shards."""
    sampler = dataset.dataset
    reader = sampler.reader if IS_ENERGON_8 else sampler.join_readers[0]
    if factory.path.is_local():  # Energon's own streams a remote run of samples in one request
        if hasattr(reader, "filter_view"):
            reader.inner = ShardReader(factory, reader.inner.part_filter)
        else:
            reader = ShardReader(factory, reader.part_filter)
    if interleave:
        reader = InterleavedReader(reader, subset_range(factory))
    if IS_ENERGON_8:
        sampler.reader = reader
    else:
        sampler.join_readers = [reader]


def subset_range(factory: BaseWebdatasetFactory, count: int | None = None) -> range:
    """The samples of a factory that its metadataset's `subset` leaves."""
    subset, count = getattr(factory, "subset", None), len(factory) if count is None else count
    return range(count) if subset is None else range(*subset.compute_subset(count))


class InterleavedReader:
    """Renumbers the samples of `used`, so that any stretch of numbers is spread evenly over all of them.

    Energon gives each worker one stretch, and takes batches from the workers in turn. A worker whose stretch
    held only short samples would pack, and so repeat, many more of them than the others. Here, consecutive
    runs of samples lie a golden section of the dataset apart, which leaves the most even gaps.
    """

    def __init__(self, reader: Reader, used: range) -> None:
        self._reader, self._first = reader, used.start
        self._run = min(max(len(used) // _LEAST_RUNS, 1), _LONGEST_RUN)
        self._runs = len(used) // self._run
        self._stride = max(round(self._runs * _GOLDEN_SECTION), 1)
        while math.gcd(self._stride, self._runs) > 1 and self._runs:
            self._stride += 1

    def __len__(self) -> int:
        return len(self._reader)

    def __getitem__(self, index: int) -> Parts | None:
        run, place = divmod(index - self._first, self._run)
        if 0 <= run < self._runs:
            run = run * self._stride % self._runs
        parts = self._reader[self._first + run * self._run + place]
        return parts and {**parts, "__restore_key__": restore_key(index)}

    def close(self) -> None:
        self._reader.close()

    def worker_close(self) -> None:
        if hasattr(self._reader, "worker_close"):
            self._reader.worker_close()


def decoded_fields(factory: BaseWebdatasetFactory, parts: Parts) -> Parts:
    """A sample's fields, from the factory's decoder and then its sample loader."""
    return factory._sample_loader(factory._decoder(parts))
