"""Opening a split for `check` and `preview`, and finding a sample by its key."""

import sqlite3
from contextlib import closing

from .._energon.blends import DataSource, open_blend
from .._energon.datasets import Dataset
from ..errors import UserError
from ..flavors import register_flavors
from ..flavors.parts import HeaderDecoder
from ..storage import local_copy


def open_split(path: DataSource, split: str) -> list[Dataset]:
    """A dataset, or each dataset of a metadataset. Other projects' factories become ours."""
    if str(path).endswith(".jsonl"):
        raise UserError(f"{path} is a source file, not a dataset. Run `energon-chatml convert` on it first.")
    register_flavors()
    return open_blend(path, split, HeaderDecoder()).datasets


def find_key(dataset: Dataset, key: str) -> int | None:
    """The index of the sample with this key, from Energon's database or else by reading on."""
    candidates = map(int, dataset.indexes)
    with local_copy(dataset.path / ".nv-meta/index.sqlite") as database:
        if database and not dataset.is_joined:
            with closing(sqlite3.connect(f"{database.as_uri()}?mode=ro&immutable=1", uri=True)) as connection:
                query = "SELECT sample_index FROM samples WHERE sample_key = ?"
                places = [place for (place,) in connection.execute(query, (key,))]
            shards = dataset.shards
            candidates = map(
                int, (s.indexes[place] for place in places for s in shards if place < len(s.indexes))
            )
    return next((index for index in candidates if (dataset.parts(index) or {}).get("__key__") == key), None)
