"""Reading any one sample of a dataset through its real factory."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, NoReturn

from ..errors import DataError, UserError
from ..flavors import register_flavors
from ..flavors.parts import HeaderDecoder
from ..loading.plan import open_factories, used_indexes


class SplitReader:
    """One split of one dataset, by the index of a sample. Media are read up to their headers."""

    def __init__(self, factory: Any, split: str) -> None:
        self.factory, self.split = factory, split
        self.path = str(factory.paths[0])
        self.indexes = used_indexes(factory)

    def __len__(self) -> int:
        return len(self.indexes)

    def shards(self) -> Iterator[tuple[Any, range]]:
        """Each shard, with the indexes of its samples. A joined dataset has no shards of its own."""
        shards = getattr(self.factory, "shards", ())
        for shard, end in zip(shards, accumulate(shard.count for shard in shards), strict=True):
            yield shard, range(end - shard.count, end)

    def raw(self, index: int) -> Any:
        """The undecoded parts, in `.data[0]`, which is None if split.yaml excludes the sample."""
        return self._dataset.dataset.restore_sample(("Webdataset", index))

    def load(self, raw: Any) -> Any:
        return self._dataset.map_fn(raw)

    def find(self, key: str) -> int | None:
        """The index of the sample with this key, from Energon's database or else by reading on."""
        database = Path(self.path, ".nv-meta/index.sqlite")
        if not (database.exists() and hasattr(self.factory, "shards")):
            found = (index for index in self.indexes if self._key_at(index) == key)
            return next(found, None)
        with closing(sqlite3.connect(f"{database.as_uri()}?mode=ro&immutable=1", uri=True)) as connection:
            rows = connection.execute(
                "SELECT sample_index FROM samples WHERE sample_key = ?", (key,)
            ).fetchall()
        places = (indexes[row] for (row,) in rows for _, indexes in self.shards() if row < len(indexes))
        return next((index for index in places if self._key_at(index) == key), None)

    def _key_at(self, index: int) -> str | None:
        parts = self.raw(index).data[0]
        return parts and parts["__key__"]

    @cached_property
    def _dataset(self) -> Any:
        return self.factory.build()


def open_split(path: str | os.PathLike[str], split: str) -> list[SplitReader]:
    """A reader for a dataset, or for each dataset of a metadataset. Other projects' factories become ours."""
    if os.fspath(path).endswith(".jsonl"):
        raise UserError(f"{path} is a source file, not a dataset. Run `energon-chatml convert` on it first.")
    register_flavors()
    return [
        SplitReader(factory, split) for factory in open_factories(path, split, decoder=HeaderDecoder(_raise))
    ]


def _raise(error: DataError) -> NoReturn:
    raise error
