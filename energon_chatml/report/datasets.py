"""Opening a split for `check` and `preview`, and finding a sample by its key."""

import sqlite3
from contextlib import closing
from pathlib import Path

from .._energon.datasets import Dataset, DataSource, open_blend
from ..errors import UserError
from ..flavors import register_flavors
from ..flavors.parts import HeaderDecoder


def open_split(path: DataSource, split: str) -> list[Dataset]:
    """A dataset, or each dataset of a metadataset. Other projects' factories become ours."""
    if str(path).endswith(".jsonl"):
        raise UserError(f"{path} is a source file, not a dataset. Run `energon-chatml convert` on it first.")
    register_flavors()
    return open_blend(path, split, HeaderDecoder()).datasets


def find_key(dataset: Dataset, key: str) -> int | None:
    """The index of the sample with this key, from Energon's database or else by reading on."""
    database = dataset.path / ".nv-meta/index.sqlite"
    candidates = map(int, dataset.indexes)
    if isinstance(database, Path) and database.exists() and not dataset.is_joined:
        with closing(sqlite3.connect(f"{database.as_uri()}?mode=ro&immutable=1", uri=True)) as connection:
            query = "SELECT sample_index FROM samples WHERE sample_key = ?"
            places = [place for (place,) in connection.execute(query, (key,))]
        found = (
            shard.indexes[place] for place in places for shard in dataset.shards if place < len(shard.indexes)
        )
        candidates = map(int, found)
    return next((index for index in candidates if (dataset.parts(index) or {}).get("__key__") == key), None)
