"""Energon's index.sqlite, which says where each sample and part of a dataset lies."""

import contextlib
import errno
import os
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError
from ..storage import AnyPath, local_copy
from ..storage.files import unfinished_name

# Energon's tables. The rows arrive in the indexes' order, so making those first spares a sort.
_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE samples (tar_file_id INTEGER NOT NULL, sample_key TEXT NOT NULL UNIQUE,
    sample_index INTEGER NOT NULL, byte_offset INTEGER, byte_size INTEGER);
CREATE TABLE sample_parts (tar_file_id INTEGER, sample_index INTEGER, part_name TEXT,
    content_byte_offset INTEGER, content_byte_size INTEGER);
CREATE INDEX idx_samples_by_tar_and_idx ON samples(tar_file_id, sample_index);
CREATE INDEX idx_sample_parts_seq ON sample_parts(tar_file_id, sample_index, content_byte_offset);
CREATE INDEX idx_sample_parts_full
    ON sample_parts(tar_file_id, sample_index, part_name, content_byte_offset, content_byte_size);
"""
# A statement with many rows takes less than half the time of one for each. Old SQLite allows it 999 values.
_ROWS_IN_STATEMENT = 199


class ShardIndex(NamedTuple):
    """One shard's rows of the two tables, in the order of their columns."""

    samples: list[tuple[int, str, int, int, int]]
    parts: list[tuple[int, int, str, int, int]]


def write_sample_index(
    path: AnyPath, shards: Iterable[ShardIndex], *, scratch: AnyPath, kept_shards: int = 0
) -> list[int]:
    """Returns the number of samples in each of `shards`.

    Of an index that is there, the first `kept_shards` shards stay, and so do tables that other tools added.
    """
    counts = []
    with (
        _building(path, scratch) as unfinished,
        local_copy(path) as earlier,
        # No one else knows this file, and cluster file systems often have no locks.
        contextlib.closing(sqlite3.connect(f"{unfinished.as_uri()}?nolock=1", uri=True)) as database,
    ):
        database.executescript(_SCHEMA)
        if earlier:
            _copy_from(earlier, database, kept_shards)
        for shard in shards:
            _insert(database, shard)
            counts.append(len(shard.samples))
        database.commit()
    return counts


def largest_key(path: AnyPath) -> int:
    """Of the keys that start with a number, as ours do."""
    with local_copy(path) as local:
        assert local is not None
        try:
            with contextlib.closing(sqlite3.connect(f"{local.as_uri()}?immutable=1", uri=True)) as database:
                return database.execute("SELECT max(CAST(sample_key AS INTEGER)) FROM samples").fetchone()[0]
        except sqlite3.DatabaseError as error:
            raise UserError(f"{path} is damaged ({error}). Run `energon-chatml prepare` first.") from None


@contextlib.contextmanager
def _building(path: AnyPath, scratch: AnyPath) -> Iterator[Path]:
    """Like `whole_file`, for SQLite, which needs a local file with a name."""
    unfinished = unfinished_name(scratch if isinstance(scratch, Path) else Path(tempfile.gettempdir()))
    try:
        yield unfinished
        if isinstance(path, Path):
            os.replace(unfinished, path)
        else:
            with open(unfinished, "rb") as file:
                path.upload(file)
    except sqlite3.OperationalError as error:
        raise OSError(errno.ENOSPC if "full" in str(error) else errno.EIO, str(error), str(path)) from None
    finally:
        unfinished.unlink(missing_ok=True)


def _insert(database: sqlite3.Connection, shard: ShardIndex) -> None:
    before = database.total_changes
    try:
        _add_rows(database, "samples", shard.samples)
    except sqlite3.IntegrityError:
        key = shard.samples[database.total_changes - before][1]
        raise UserError(
            f'two samples have the key "{key}", and Energon needs each to be unique. If they are in '
            "different shards, `energon prepare --fix-duplicates` renames them."
        ) from None
    _add_rows(database, "sample_parts", shard.parts)


def _add_rows(database: sqlite3.Connection, table: str, rows: Sequence[Sequence[int | str]]) -> None:
    """If a row is refused, those before it stay, so that their count tells which one it was."""
    for start in range(0, len(rows), _ROWS_IN_STATEMENT):
        some = rows[start : start + _ROWS_IN_STATEMENT]
        places = ", ".join(["(?, ?, ?, ?, ?)"] * len(some))
        database.execute(f"INSERT OR FAIL INTO {table} VALUES {places}", list(chain.from_iterable(some)))


def _copy_from(earlier: Path, database: sqlite3.Connection, kept_shards: int) -> None:
    """`energon prepare-media` stores what it measured in the same file."""
    query = "SELECT name, sql FROM earlier.sqlite_master WHERE name IN ('media_metadata', 'media_filters')"
    try:
        database.execute("ATTACH ? AS earlier", (f"{earlier.as_uri()}?immutable=1",))
        tables = database.execute(query).fetchall()
    except sqlite3.DatabaseError:  # a damaged index is what the user is replacing
        if kept_shards:
            raise
        return
    for name in ("samples", "sample_parts") if kept_shards else ():
        kept = f"SELECT * FROM earlier.{name} WHERE tar_file_id < ? ORDER BY rowid"
        database.execute(f"INSERT INTO main.{name} {kept}", (kept_shards,))
    for name, definition in tables:
        database.execute(definition)
        database.execute(f"INSERT INTO main.{name} SELECT * FROM earlier.{name}")
    database.commit()
