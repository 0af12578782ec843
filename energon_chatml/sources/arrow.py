"""Arrow files: the streams that `datasets` saves, and the random-access form that Feather files have."""

import contextlib
import mmap
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

import pyarrow

from ..errors import DataError, UserError
from ..storage import ReadablePath, StorageError, file_info
from .arrow_padding import without_padding
from .batches import BATCH_BYTES, RowBatch, already_parsed
from .class_labels import class_names_in_schema, with_class_names
from .opening import open_to_read_through

MAX_ROWS_IN_BATCH = 2048
_RANDOM_ACCESS = b"ARROW1"

#: Finds one record batch again, given the whole file.
_Finder = Callable[[pyarrow.NativeFile], pyarrow.RecordBatch]
#: A record batch, a way to find it again if that costs nothing, and the share of the file read so far.
_Found = tuple[pyarrow.RecordBatch, _Finder | None, float]


def read_arrow(path: ReadablePath) -> Iterator[RowBatch]:
    """Where it can, a batch holds only its place in the file, so no media passes between processes."""
    size, done, position = file_info(path).size, 0, 0
    with naming_damage(path, "Arrow"):
        for records, find, end in _record_batches(path):
            for start, piece in pieces_of(records):
                load = partial(_mapped_rows, str(path), find, start, len(piece)) if find else carried(piece)
                lines = range(done + start + 1, done + start + 1 + len(piece))
                reached = position + (int(end * size) - position) * (start + len(piece)) // len(records)
                yield RowBatch(path, lines, piece.nbytes, reached, load, already_parsed)
            done, position = done + len(records), int(end * size)


@contextlib.contextmanager
def naming_damage(path: ReadablePath, file_format: str) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except (pyarrow.ArrowException, OSError) as error:
        cause = str(error).strip()
        raise UserError(f"{path} can't be read as {file_format} ({cause}). Fetch it again.") from None


def pieces_of(records: pyarrow.RecordBatch) -> Iterator[tuple[int, pyarrow.RecordBatch]]:
    """Slices of about `BATCH_BYTES`, each with the number of its first row."""
    count = min(1 + BATCH_BYTES * len(records) // (records.nbytes + 1), MAX_ROWS_IN_BATCH)
    return ((start, records.slice(start, count)) for start in range(0, len(records), count))


def carried(piece: pyarrow.RecordBatch) -> Callable[[], list[object]]:
    """A batch's `load` that holds these rows. Pickling a slice would take along all that it is cut from."""
    sink = pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, piece.schema) as writer:
        writer.write(piece)
    return partial(_carried_rows, sink.getvalue().to_pybytes())


def rows_of(records: pyarrow.RecordBatch) -> list[object]:
    try:
        rows = records.to_pylist()
    except (ValueError, OverflowError) as error:  # text that isn't UTF-8, a date past the year 9999
        if len(records) == 1:
            return [DataError("malformed_row", f"a value can't be read ({error}). Mend or remove the row.")]
        return [row for index in range(len(records)) for row in rows_of(records.slice(index, 1))]
    if names := class_names_in_schema((records.schema.metadata or {}).get(b"huggingface", b"")):
        rows = [with_class_names(row, names) for row in rows]
    return without_padding(rows, records.schema)


def _record_batches(path: ReadablePath) -> Iterator[_Found]:
    size = file_info(path).size
    with open_to_read_through(path) as stored:
        is_random_access = stored.read(len(_RANDOM_ACCESS)) == _RANDOM_ACCESS
        stored.seek(0)
        if not (isinstance(path, Path) and size):
            yield from ((records, None, share) for records, _, share in _read(stored, size, is_random_access))
            return
        mapped = mmap.mmap(stored.fileno(), 0, access=mmap.ACCESS_READ)
        for records, find, share in _read(pyarrow.BufferReader(mapped), size, is_random_access):
            # A buffer that can be changed was decompressed, which would be done again for each slice.
            buffers = (buffer for column in records.columns for buffer in column.buffers() if buffer)
            yield records, None if any(buffer.is_mutable for buffer in buffers) else find, share
            mapped.madvise(mmap.MADV_DONTNEED)  # or the pages that we have passed would stay with us


def _read(file: BinaryIO, size: int, is_random_access: bool) -> Iterator[_Found]:
    if is_random_access:
        reader = pyarrow.ipc.open_file(file)
        for index in range(reader.num_record_batches):
            yield (
                reader.get_batch(index),
                partial(_batch_number, index),
                (index + 1) / reader.num_record_batches,
            )
        return
    reader = pyarrow.ipc.open_stream(file)
    start = file.tell()
    for records in reader:
        find = None if reader.stats.num_dictionary_batches else partial(_batch_at, start)
        start = file.tell()
        yield records, find, start / size


def _batch_number(index: int, file: pyarrow.NativeFile) -> pyarrow.RecordBatch:
    return pyarrow.ipc.open_file(file).get_batch(index)


def _batch_at(start: int, file: pyarrow.NativeFile) -> pyarrow.RecordBatch:
    schema = pyarrow.ipc.read_schema(file)
    file.seek(start)
    return pyarrow.ipc.read_record_batch(pyarrow.ipc.read_message(file), schema)


def _mapped_rows(path: str, find: _Finder, start: int, count: int) -> list[object]:
    with pyarrow.memory_map(path) as file:
        return rows_of(find(file).slice(start, count))


def _carried_rows(stream: bytes) -> list[object]:
    return rows_of(pyarrow.ipc.open_stream(stream).read_next_batch())
