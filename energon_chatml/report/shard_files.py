"""Checking that a dataset's tar files and their indexes agree, without reading the samples."""

import posixpath
from collections.abc import Iterator

import numpy as np

from .. import storage
from .._energon.datasets import Dataset
from .._energon.names import get_info_shard_files
from .._energon.tar_index import decode_offsets
from ..convert.growth import SHARD_NAME, has_unfinished_append
from ..convert.meta_files import META
from ..errors import DataError
from ..sources.walking import Tree
from ..storage import AnyPath

_REINDEX = "Run `energon-chatml prepare` on the dataset."
_LONGEST_PADDING = 1 << 20


def check_shards(dataset: Dataset) -> list[tuple[DataError | None, int]]:
    """For each shard, what is wrong with it, if anything, and how many of its first samples can be read."""
    counts = {dataset.path / shard.name: len(shard.indexes) for shard in dataset.shards}
    paths = [dataset.path / shard.name for shard in dataset.shards]
    return list(storage.for_each_file(lambda path: _check_shard(path, counts[path]), paths))


def _check_shard(path: AnyPath, count: int) -> tuple[DataError | None, int]:
    try:
        size = storage.file_info(path).size
    except FileNotFoundError:
        return DataError("missing_shard", "the file is listed, but isn't there. Copy it again."), 0
    try:
        index = path.with_name(f"{path.name}.idx").read_bytes()
    except FileNotFoundError:
        index = b""
    offsets = decode_offsets(index)
    if len(offsets) != count + 1 or offsets.nbytes != len(index):
        found = f"its .idx has {len(offsets) - 1:,}" if index else "it has no .idx"
        return DataError("stale_index", f"it should have {count:,} samples, but {found}. {_REINDEX}"), 0

    end = int(offsets[-1])
    tail = storage.read_range(path, end if end <= size else max(size - 1024, 0), _LONGEST_PADDING)
    if size < end and (size % 512 or any(tail) or not size):  # a whole tar ends in blocks of zeros
        whole = int(np.searchsorted(offsets[1:], size, side="right"))
        message = f"it has {size:,} of {end:,} bytes, so {count - whole:,} samples are lost. Copy it again."
        return DataError("cut_shard", message), whole
    if size < end or any(tail):
        return DataError("stale_index", f"the tar has changed since it was indexed. {_REINDEX}"), 0
    return None, count


def unlisted_shards(dataset: Dataset) -> Iterator[tuple[str, DataError]]:
    """The tars in a dataset's folder that its index doesn't know, and so are never trained on."""
    listed = set(get_info_shard_files(dataset.factory.path))
    is_growing = has_unfinished_append(dataset.path)
    for parent, folders, names in Tree(dataset.path).walk():
        below = str(parent)[len(str(dataset.path)) :].lstrip("/")
        if below and META in folders:  # another dataset
            folders.clear()
            continue
        for name in (
            posixpath.join(below, name) for name in names if name.endswith(".tar") and name[0] != "."
        ):
            if name not in listed and not (is_growing and SHARD_NAME.fullmatch(name)):
                yield (
                    name,
                    DataError("stale_index", f"the tar was added after the dataset was indexed. {_REINDEX}"),
                )
