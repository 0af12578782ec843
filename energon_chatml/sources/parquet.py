"""Parquet, a few rows at a time, however large its row groups are."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow
import pyarrow.parquet

from ..errors import UserError
from .arrow import rows_of
from .arrow_padding import without_padding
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


def _rows(records: pyarrow.RecordBatch) -> list[object]:
    return without_padding(rows_of(records), records.schema)
