"""Faster `add_item`, `add_document` and `finalize` for Megatron's `IndexedDatasetBuilder`.

The buffer sits behind `data_file`, to which every method of the builder writes, so tokens keep their order
whichever methods are mixed, including those that a later megatron-core adds.
"""

import array
import contextlib
import io
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Protocol

import numpy as np

from ..errors import UserError
from ..storage import whole_file
from .index import write_index

if TYPE_CHECKING:
    import torch

    Tokens = list[int] | np.ndarray | torch.Tensor

_BUFFER_BYTES = 1 << 18
_INDEX_PIECE = 1 << 15  # sequences; their offsets stay in the CPU's cache


def patch_builder() -> bool:
    """Patch the class in place, for builders old and new. False if megatron-core can't be imported."""
    try:
        from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
    except ImportError:
        return False
    for method in (add_item, add_document, finalize):
        setattr(IndexedDatasetBuilder, method.__name__, method)
    return True


class _Column(array.array):
    """A list of integers, as the builder's other methods expect, at 1 to 8 bytes for each."""

    def __iadd__(self, values: Iterable[int]) -> "_Column":  # type: ignore[misc]
        self.extend(values)
        return self


class _Builder(Protocol):
    """What we use of an `IndexedDatasetBuilder`. Its lists become columns when we take it over."""

    #: The builder's own file at first, and then our `_BufferedFile`.
    data_file: Any
    dtype: type[np.number]
    multimodal: bool
    sequence_lengths: _Column
    document_indices: _Column
    sequence_modes: _Column


def _after_draining(name: str) -> Callable[..., object]:
    def method(self: "_BufferedFile", *arguments: object) -> object:
        self.drain()
        return getattr(self._file, name)(*arguments)

    return method


class _BufferedFile:
    """Stands in for `data_file`. Any use but appending to `waiting` first writes that out."""

    __slots__ = ("_code", "_file", "itemsize", "packers", "short", "waiting")

    def __init__(self, file: BinaryIO, dtype: np.dtype) -> None:
        self._file, self._code, self.itemsize = file, dtype.char, dtype.itemsize
        # For each length up to that at which `pack` is as fast, a function from so many ids to their bytes.
        self.short = 96 if dtype == np.int32 else 2048
        self.packers = [struct.Struct(f"{length}{dtype.char}").pack for length in range(self.short)]
        self.waiting = bytearray()

    # Named one by one, because a __getattr__ would slow down every attribute of the class.
    write, writelines, flush, close = map(_after_draining, ("write", "writelines", "flush", "close"))
    seek, tell, truncate, fileno = map(_after_draining, ("seek", "tell", "truncate", "fileno"))
    name = property(lambda self: self._file.name)
    closed = property(lambda self: self._file.closed)

    def __del__(self) -> None:
        try:  # noqa: SIM105 (at exit, modules such as contextlib may be gone already)
            self.drain()
        except (OSError, ValueError):
            pass

    def drain(self) -> None:
        if self.waiting:
            self._file.write(self.waiting)
            self.waiting = bytearray()

    def pack(self, tokens: "Tokens") -> bytes:
        """On a list, `struct` and `array` are much faster than numpy, and check each id's range too."""
        if type(tokens) is list:
            try:
                if len(tokens) < self.short:
                    return self.packers[len(tokens)](*tokens)
                if self._code != "i":
                    return struct.Struct(f"{len(tokens)}{self._code}").pack(*tokens)
                # Only the unsigned type has a quick path, so the sign bits are looked at afterwards.
                unsigned = array.array("I")
                unsigned.fromlist(tokens)
                if (data := unsigned.tobytes())[3::4].isascii():
                    return data
            except (struct.error, OverflowError, TypeError):
                pass
        return _checked_array(tokens, np.dtype(self._code)).tobytes()


def _take_over(builder: _Builder) -> _BufferedFile:
    """Give a builder its buffer and compact bookkeeping on first use, however and whenever it was made."""
    builder.sequence_lengths = _Column("I", builder.sequence_lengths)
    builder.document_indices = _Column("Q", builder.document_indices)
    if builder.multimodal:
        builder.sequence_modes = _Column("b", builder.sequence_modes)
    builder.data_file = _BufferedFile(builder.data_file, np.dtype(builder.dtype))
    return builder.data_file


def add_item(self: _Builder, tensor: "Tokens", mode: int = 0) -> None:
    """Add one sequence, given as a list, a numpy array or a tensor."""
    file = self.data_file
    if type(file) is not _BufferedFile:
        file = _take_over(self)
    # Short lists are packed right here, since the cost of a call is a fifth of theirs.
    if type(tensor) is list and (length := len(tensor)) < file.short:
        try:
            data = file.packers[length](*tensor)
        except struct.error:
            data = file.pack(tensor)
            length = len(data) // file.itemsize
    else:
        data = file.pack(tensor)
        length = len(data) // file.itemsize
    if self.multimodal:
        self.sequence_modes.append(mode)
    self.sequence_lengths.append(length)
    waiting = file.waiting
    waiting += data
    if len(waiting) >= _BUFFER_BYTES:
        file.drain()


def add_document(
    self: _Builder, tensor: "Tokens", lengths: Iterable[int], modes: Iterable[int] | None = None
) -> None:
    """Add one document, made of sequences of the given lengths."""
    file = self.data_file if type(self.data_file) is _BufferedFile else _take_over(self)
    data, lengths = file.pack(tensor), list(lengths)
    if self.multimodal:
        checked_modes = array.array("b", [0] * len(lengths) if modes is None else modes)
    self.sequence_lengths.fromlist(lengths)  # all or nothing, and the last step that can refuse
    if self.multimodal:
        self.sequence_modes.extend(checked_modes)
    self.document_indices.append(len(self.sequence_lengths))
    file.waiting += data
    if len(file.waiting) >= _BUFFER_BYTES:
        file.drain()


def finalize(self: _Builder, idx_path: str) -> None:
    """Close the .bin file and write the .idx file, which appears only if all goes well."""
    with _index_file(str(idx_path)) as file:
        self.data_file.close()
        if self.document_indices[-1] != len(self.sequence_lengths):  # the last end_document is missing
            self.document_indices.append(len(self.sequence_lengths))
        write_index(
            file,
            dtype=self.dtype,
            lengths=partial(_in_pieces, self.sequence_lengths, np.int32),
            boundaries=partial(_in_pieces, self.document_indices, np.int64),
            modes=np.asarray(self.sequence_modes, np.int8) if self.multimodal else None,
        )


def _checked_array(tokens: "Tokens", dtype: np.dtype) -> np.ndarray:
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


def _in_pieces(column: Sequence[int], dtype: type[np.integer]) -> Iterator[np.ndarray]:
    for start in range(0, len(column), _INDEX_PIECE):
        values = np.asarray(column[start : start + _INDEX_PIECE])
        if (largest := values.max()) > np.iinfo(dtype).max:
            raise UserError(f"A sequence has {largest:,} tokens, more than an index can state. Split it.")
        yield values.astype(dtype)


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
