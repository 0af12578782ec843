"""Parquet, a few rows at a time, however large its row groups are."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from ..errors import DataError, UserError
from .batches import BATCH_BYTES, Batch, already_parsed

_MAX_ROWS_IN_BATCH = 2048


def read_parquet(path: Path) -> Iterator[Batch]:
    size, done = path.stat().st_size, 0
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=BATCH_BYTES, pre_buffer=False) as file:
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                count = min(
                    1 + BATCH_BYTES * group.num_rows // (group.total_byte_size + 1), _MAX_ROWS_IN_BATCH
                )
                for table in file.iter_batches(count, row_groups=[index], use_threads=False):
                    lines = range(done + 1, done + 1 + len(table))
                    done += len(table)
                    position = size * done // max(file.metadata.num_rows, 1)
                    yield Batch(path, lines, table.nbytes, position, partial(_rows, table), already_parsed)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} can't be read as Parquet ({str(error).strip()}). Fetch it again.") from None


def _rows(table: Any) -> list[Any]:
    try:
        return table.to_pylist()
    except (ValueError, OverflowError) as error:  # text that isn't UTF-8, a date past the year 9999
        if len(table) == 1:
            return [DataError("malformed_row", f"a value can't be read ({error}). Mend or remove the row.")]
        return [row for index in range(len(table)) for row in _rows(table.slice(index, 1))]
