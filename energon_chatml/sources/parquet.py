"""Parquet, a few rows at a time, however large its row groups are."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow.parquet

from ..storage import ReadablePath, file_info
from .arrow import MAX_ROWS_IN_BATCH, naming_damage, rows_of
from .batches import BATCH_BYTES, RowBatch, already_parsed


def read_parquet(path: ReadablePath) -> Iterator[RowBatch]:
    size, done = file_info(path).size, 0
    # Columns are read in turns, so in a bucket each has a long buffer of its own and the file a short one.
    source, buffer_size = (
        (path, BATCH_BYTES) if isinstance(path, Path) else (path.open("rb", 1 << 16), 8 << 20)
    )
    with (
        naming_damage(path, "Parquet"),
        pyarrow.parquet.ParquetFile(source, buffer_size=buffer_size, pre_buffer=False) as file,
    ):
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            count = min(1 + BATCH_BYTES * group.num_rows // (group.total_byte_size + 1), MAX_ROWS_IN_BATCH)
            for table in file.iter_batches(count, row_groups=[index], use_threads=False):
                lines = range(done + 1, done + 1 + len(table))
                done += len(table)
                position = size * done // max(file.metadata.num_rows, 1)
                yield RowBatch(path, lines, table.nbytes, position, partial(rows_of, table), already_parsed)
