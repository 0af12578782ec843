"""Rows that a program hands over: a `datasets.Dataset`, a data frame, or any iterable of dicts.

A job reads its input more than once, and a rerun must know whether that has changed. A Dataset allows both.
Any other iterable is first copied to a temporary file, and hashed on the way.
"""

import io
import os
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import msgspec
import numpy as np
import xxhash

from ..errors import DataError
from .batches import RowBatch, already_parsed, batches_of
from .class_labels import class_names, with_class_names

if TYPE_CHECKING:
    import datasets
    from PIL import Image

_SIZE_BYTES = 8
_REFUSED = b"\xc1"  # starts no MessagePack value; the reason follows it
_ROWS_AT_ONCE = 100
_HUB_DATASETS = ("Dataset", "IterableDataset")


class GivenRows(Protocol):
    #: What `RowBatch.position` counts up to.
    size: int
    stamp: str

    def batches(self, path: Path) -> Iterator[RowBatch]: ...


def is_instance_from_datasets(value: object, *classes: str) -> bool:
    """Without importing `datasets`: whoever holds one of its objects has done that."""
    module = sys.modules.get("datasets")
    return module is not None and isinstance(value, tuple(getattr(module, name) for name in classes))


def given_rows(rows: Iterable[object]) -> GivenRows:
    if is_instance_from_datasets(rows, "Dataset") and rows.format["type"] != "custom":  # type: ignore[attr-defined]
        return _DatasetRows(rows)
    if is_instance_from_datasets(rows, "IterableDataset") and rows.features:  # type: ignore[attr-defined]
        names = class_names(rows.features.to_dict())  # type: ignore[attr-defined]
        return _CopiedRows(with_class_names(row, names) for row in rows.decode(False))  # type: ignore[attr-defined]
    # pandas, Polars and pyarrow iterate over columns. A `Dataset`'s stream leaves out its transform.
    if hasattr(rows, "__arrow_c_stream__") and not is_instance_from_datasets(rows, *_HUB_DATASETS):
        import pyarrow

        from .arrow import rows_of

        stream = pyarrow.RecordBatchReader.from_stream(rows)
        return _CopiedRows(row for records in stream for row in rows_of(records))
    return _CopiedRows(rows)


class _DatasetRows:
    """Read as Arrow, so that images and audio stay the user's own bytes and are never decoded."""

    def __init__(self, dataset: "datasets.Dataset") -> None:
        self.size = len(dataset)
        self.stamp = f"{len(dataset)} rows, fingerprint {dataset._fingerprint}"
        self._dataset = dataset.with_format("arrow", columns=dataset.format["columns"])

    def batches(self, path: Path) -> Iterator[RowBatch]:
        from .arrow import MAX_ROWS_IN_BATCH, carried, pieces_of

        done, count = 0, _ROWS_AT_ONCE
        while done < self.size:
            table = self._dataset[done : done + count].combine_chunks()
            for records in table.to_batches():
                for _, piece in pieces_of(records):
                    lines = range(done + 1, (done := done + len(piece)) + 1)
                    yield RowBatch(path, lines, piece.nbytes, done, carried(piece), already_parsed)
            count = min(max(len(table) * (4 << 20) // (table.nbytes + 1), 1), MAX_ROWS_IN_BATCH)


class _CopiedRows:
    def __init__(self, rows: Iterable[object]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        digest = xxhash.xxh3_128()
        for row in rows:
            encoded = _encode(row)
            digest.update(encoded)
            self._file.write(len(encoded).to_bytes(_SIZE_BYTES, "little") + encoded)
        self.size, self.stamp = self._file.tell(), f"content {digest.hexdigest()}"

    def batches(self, path: Path) -> Iterator[RowBatch]:
        position = 0

        def items() -> Iterator[tuple[int, int, bytes]]:
            nonlocal position
            number = 0
            while position < self.size:
                self._file.seek(position)
                size = int.from_bytes(self._file.read(_SIZE_BYTES), "little")
                number, position = number + 1, position + _SIZE_BYTES + size
                yield number, size, self._file.read(size)

        return batches_of(path, items(), position=lambda: position, parse=_decode)


def _encode(row: object) -> bytes:
    try:
        if isinstance(row, DataError):
            raise row
        try:
            return msgspec.msgpack.encode(row)
        except TypeError:
            return msgspec.msgpack.encode(_plain(row))
    except (TypeError, ValueError, OverflowError, OSError, RuntimeError) as error:
        return _REFUSED + str(error).encode(errors="backslashreplace")


def _decode(encoded: bytes) -> object:
    if encoded.startswith(_REFUSED):
        raise DataError(
            "malformed_row",
            f"the row can't be stored ({encoded[1:].decode()}). Its values must be those of JSON, bytes, "
            "paths, PIL images or arrays.",
        )
    return msgspec.msgpack.decode(encoded)


def _plain(value: object) -> object:
    """`value` with each picture and waveform as embedded bytes, the way that `datasets` stores them."""
    from PIL import Image

    if isinstance(value, Mapping):
        if "array" in value and "sampling_rate" in value:
            return {"bytes": _wave_bytes(np.asarray(value["array"]), value["sampling_rate"])}
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, Image.Image):
        return {"bytes": _picture_bytes(value)}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return _plain(value.tolist()) if hasattr(value, "tolist") else value


def _picture_bytes(picture: "Image.Image") -> bytes:
    """The file's own bytes if the picture was opened and never touched, or else a lossless copy."""
    if getattr(picture, "tile", None) and getattr(picture, "filename", None) and not picture.tell():
        return Path(picture.filename).read_bytes()  # type: ignore[attr-defined]
    save = partial(picture.save, file := io.BytesIO(), exif=picture.getexif())
    if picture.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"):
        save("PNG", compress_level=1)
    else:
        save("TIFF")
    return file.getvalue()


def _wave_bytes(samples: np.ndarray, rate: int) -> bytes:
    import soundfile

    by_frame = samples.T if samples.ndim == 2 and len(samples) < samples.shape[1] else samples
    if by_frame.dtype.kind == "i" and by_frame.dtype.itemsize <= 4:
        soundfile.write(
            file := io.BytesIO(), by_frame, rate, f"PCM_{8 * by_frame.dtype.itemsize}", format="WAV"
        )
    else:  # libsndfile's float WAV holds the time of writing, so two runs would differ
        soundfile.write(file := io.BytesIO(), by_frame.astype(np.float64), rate, "PCM_32", format="WAV")
    return file.getvalue()
