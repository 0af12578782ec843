"""The .idx format, written without Megatron, so that `tokenize` needn't import it (and torch with it)."""

import struct
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, document boundaries
_DTYPE_CODES = {
    "uint8": 1,
    "int8": 2,
    "int16": 3,
    "int32": 4,
    "int64": 5,
    "float64": 6,
    "float32": 7,
    "uint16": 8,
}


def write_index(
    file: BinaryIO,
    *,
    dtype: "DTypeLike",
    lengths: Callable[[], Iterable[np.ndarray]],
    boundaries: Callable[[], Iterable[np.ndarray]],
    modes: np.ndarray | None = None,
) -> None:
    """Write the index of a .bin file, holding one piece of it in memory at a time.

    `lengths()` yields the token count of every sequence, in pieces, as int32. `boundaries()` yields 0 and
    then the number of sequences so far at the end of each document, as int64. `modes` is int8.
    """
    dtype = np.dtype(dtype)
    counts = (sum(map(len, pieces())) for pieces in (lengths, boundaries))
    file.write(_HEADER.pack(b"MMIDIDX\0\0", 1, _DTYPE_CODES[dtype.name], *counts))
    file.writelines(piece.data for piece in lengths())
    position = 0
    for piece in filter(len, lengths()):
        sizes = np.multiply(piece, dtype.itemsize, dtype=np.int64)
        offsets = np.cumsum(sizes)
        offsets += position
        position = int(offsets[-1])
        offsets -= sizes
        file.write(offsets.data)
    file.writelines(piece.data for piece in boundaries())
    if modes is not None:
        file.write(modes.data)


def token_dtype(vocabulary_size: int) -> np.dtype:
    """Megatron's choice of dtype for a vocabulary, added tokens included."""
    return np.dtype(np.uint16 if vocabulary_size < 65500 else np.int32)
