"""Faster `add_item`, `add_document` and `finalize` for Megatron's `IndexedDatasetBuilder`.

The buffer sits behind `data_file`, to which every method of the builder writes, so tokens keep their order
whichever methods are mixed, including those that a later megatron-core adds.
"""

import array
import contextlib
import io
import struct
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..errors import UserError
from ..jobs.files import whole_file
from .index import write_index

_BUFFER_BYTES = 1 << 18
_INDEX_PIECE = 1 << 15  # sequences; their offsets stay in the CPU's cache
_MAX_PACKERS = 1 << 14


def patch_builder() -> bool:
    """Patch the class in place, for builders old and new. False if megatron-core can't be imported."""
    try:
        from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
    except ImportError:
        return False
    for name in ("_packers", "add_item", "add_document", "finalize"):
        setattr(IndexedDatasetBuilder, name, vars(_FastBuilder)[name])
    return True


class _Column(array.array):
    """A list of integers, as the builder's other methods expect, at 1 to 8 bytes for each."""

    def __iadd__(self, values: Iterable[int]) -> "_Column":  # type: ignore[override, misc]
        self.extend(values)
        return self


class _Packers(dict[int, Callable[..., bytes]]):
    """For each length, a function from that many ids to their bytes.

    `struct` is more than twice as fast as numpy at this, and checks each id's range as it goes.
    """

    def __init__(self, dtype: Any) -> None:
        self.code = np.dtype(dtype).char

    def __missing__(self, length: int) -> Callable[..., bytes]:
        if len(self) >= _MAX_PACKERS:
            self.clear()
        pack = self[length] = struct.Struct(f"{length}{self.code}").pack
        return pack


class _FastBuilder:
    """Holds the replacements. `self` is always one of Megatron's builders."""

    data_file: Any
    dtype: Any
    multimodal: bool
    sequence_lengths: Any
    sequence_modes: Any
    document_indices: Any

    @cached_property
    def _packers(self) -> _Packers:
        """Every replacement asks for this first, which takes over a builder however it was made."""
        self.sequence_lengths = _Column("i", self.sequence_lengths)
        self.document_indices = _Column("q", self.document_indices)
        if self.multimodal:
            self.sequence_modes = _Column("b", self.sequence_modes)
        if not self.data_file.closed:
            self.data_file = io.BufferedWriter(self.data_file, _BUFFER_BYTES)
        return _Packers(self.dtype)

    def add_item(self, tensor: Any, mode: int = 0) -> None:
        """Add one sequence, given as a list, a numpy array or a tensor."""
        packers = self._packers
        # Written out here and in add_document: one more call would slow short items by a tenth.
        try:
            data = packers[length := len(tensor)](*tensor) if type(tensor) is list else None
        except struct.error:
            data = None
        if data is None:
            data = _checked_array(tensor, self.dtype)
            length = data.size
        if self.multimodal:
            self.sequence_modes.append(mode)
        self.data_file.write(data)
        self.sequence_lengths.append(length)

    def add_document(self, tensor: Any, lengths: Iterable[int], modes: Iterable[int] | None = None) -> None:
        """Add one document, made of sequences of the given lengths."""
        packers = self._packers
        try:
            data = packers[len(tensor)](*tensor) if type(tensor) is list else None
        except struct.error:
            data = None
        if data is None:
            data = _checked_array(tensor, self.dtype)
        if type(lengths) is not list:
            lengths = list(lengths)
        if self.multimodal:
            modes = array.array("b", [0] * len(lengths) if modes is None else modes)
        self.sequence_lengths.fromlist(lengths)  # all or nothing, and the last step that can refuse
        if self.multimodal:
            self.sequence_modes.extend(modes)
        self.document_indices.append(len(self.sequence_lengths))
        self.data_file.write(data)

    def finalize(self, idx_path: str) -> None:
        """Close the .bin file and write the .idx file, which appears only if all goes well."""
        _ = self._packers
        with _index_file(str(idx_path)) as file:
            self.data_file.close()
            write_index(
                file,
                dtype=self.dtype,
                lengths=partial(_in_pieces, self.sequence_lengths, np.int32),
                boundaries=partial(_in_pieces, self.document_indices, np.int64),
                modes=np.asarray(self.sequence_modes, np.int8) if self.multimodal else None,
            )


def _checked_array(tokens: Any, dtype: Any) -> np.ndarray:
    """`tokens` as a flat array of `dtype`, refusing what the stock builder would silently wrap around."""
    given = np.asarray(tokens.numpy() if hasattr(tokens, "numpy") else tokens).ravel()
    if given.dtype == dtype:
        return given
    with contextlib.suppress(OverflowError), np.errstate(invalid="ignore"):
        stored = given.astype(dtype)
        if stored.dtype.kind == "f" or (stored == given).all():
            return stored
    limits = np.iinfo(dtype)
    misfit = next(value for value in given.tolist() if not limits.min <= value <= limits.max or value % 1)
    raise UserError(
        f"The token id {misfit} doesn't fit this dataset's dtype, {limits.dtype}, which holds whole numbers "
        f"from {limits.min} to {limits.max}. Nothing was added. Make the builder with a wider dtype."
    )


def _in_pieces(column: Any, dtype: Any) -> Iterator[np.ndarray]:
    values = np.asarray(column, dtype)
    return (values[start : start + _INDEX_PIECE] for start in range(0, len(values), _INDEX_PIECE))


@contextlib.contextmanager
def _index_file(path: str) -> Iterator[BinaryIO]:
    if "://" in path:
        # Object stores upload whatever was written on closing, even after an error.
        from megatron.core.msc_utils import MultiStorageClientFeature

        yield (whole := io.BytesIO())
        with MultiStorageClientFeature.import_package().open(path, "wb") as remote:
            remote.write(whole.getvalue())
        return
    local = Path(path)
    local.parent.mkdir(parents=True, exist_ok=True)
    local.unlink(missing_ok=True)  # an older index would pass for that of the new .bin
    with whole_file(local) as file:
        yield file
