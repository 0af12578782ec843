"""The layout of Energon's .tar.idx: the offset of each sample in the tar, and that of the end of the last."""

import struct
from collections.abc import Sequence

import numpy as np

_OFFSET = np.dtype("<u8")
_TWO_OFFSETS = struct.Struct("<2Q")


def encode_offsets(offsets: Sequence[int]) -> bytes:
    return np.array(offsets, _OFFSET).tobytes()


def decode_offsets(index: bytes) -> np.ndarray:
    return np.frombuffer(index, _OFFSET, len(index) // _OFFSET.itemsize)


def entries_of(first: int, count: int) -> tuple[int, int]:
    """The start and the size of the stretch of an index that locates `count` samples from `first` on."""
    return first * _OFFSET.itemsize, (count + 1) * _OFFSET.itemsize


def bounds_in(entries: bytes, place: int = 0) -> tuple[int, int]:
    """Where a sample starts and ends in the tar. `place` counts from the first sample of `entries`."""
    try:
        start, end = _TWO_OFFSETS.unpack_from(entries, place * _OFFSET.itemsize)
    except struct.error:
        raise ValueError("its index ends too soon") from None
    if start >= end:
        raise ValueError(f"its index points to bytes {start:,} to {end:,}")
    return start, end
