"""Checking that a dataset's tar files and their indexes agree, without reading the samples."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._energon.names import get_info_shard_files
from ..errors import DataError

_REINDEX = "Run `energon-chatml prepare` on the dataset."
_LONGEST_PADDING = 1 << 20


def check_shard(shard: Any) -> tuple[DataError | None, int]:
    """What is wrong with a shard, if anything, and how many of its first samples can still be read."""
    if not shard.path.is_file():
        return DataError("missing_shard", "the file is listed, but isn't there. Copy it again."), 0
    index_path = shard.path.with_suffix(".tar.idx")
    index = index_path.read_bytes() if index_path.is_file() else b""
    if len(index) != 8 * (shard.count + 1):
        found = f"its .idx has {len(index) // 8 - 1:,}" if index else "it has no .idx"
        return DataError("stale_index", f"it should have {shard.count:,} samples, but {found}. {_REINDEX}"), 0

    offsets, size = np.frombuffer(index, "<u8"), shard.path.size()
    end = int(offsets[-1])
    with shard.path.open("rb") as tar:
        tar.seek(end if end <= size else max(size - 1024, 0))
        tail = tar.read(_LONGEST_PADDING)
    if size < end and (size % 512 or any(tail) or not size):  # a whole tar ends in blocks of zeros
        whole = int(np.searchsorted(offsets[1:], size, side="right"))
        message = (
            f"it has {size:,} of {end:,} bytes, so {shard.count - whole:,} samples are lost. Copy it again."
        )
        return DataError("cut_shard", message), whole
    if size < end or any(tail):
        return DataError("stale_index", f"the tar has changed since it was indexed. {_REINDEX}"), 0
    return None, shard.count


def unlisted_shards(factory: Any) -> Iterator[tuple[str, DataError]]:
    """The tars in a local dataset's folder that its index doesn't know, and so are never trained on."""
    folder, listed = Path(str(factory.path)), set(get_info_shard_files(factory.path))
    for path in sorted(folder.rglob("*.tar")):
        name = path.relative_to(folder).as_posix()
        in_other_dataset = any(
            (parent / ".nv-meta").exists() for parent in path.parents if folder in parent.parents
        )
        if name not in listed and not in_other_dataset and "/." not in f"/{name}":
            yield (
                name,
                DataError("stale_index", f"the tar was added after the dataset was indexed. {_REINDEX}"),
            )
