"""What encoders make of samples: the items that are planned, packed and decoded."""

import os
from dataclasses import dataclass
from typing import NamedTuple

from megatron.energon import Sample

from .._energon.names import Tags, tags_of
from ..errors import place_of


class Origin(NamedTuple):
    """Where a sample comes from."""

    #: The name of the dataset's folder.
    dataset: str = ""
    shard: str = "sample"
    key: str = ""
    #: The `subflavors` (Energon 8: `tags`) that a blend gives to the dataset.
    tags: Tags = {}  # noqa: RUF012
    #: The dataset's name in messages, which is longer where two folders of a blend have the same name.
    label: str = ""

    @classmethod
    def of(cls, sample: Sample, label: str = "") -> "Origin":
        if not sample.__sources__:
            return cls(key=sample.__key__, tags=tags_of(sample))
        source = sample.__sources__[0]
        dataset = os.path.basename(str(source.dataset_path).rstrip("/"))
        return cls(dataset, source.shard_name, sample.__key__, tags_of(sample), label or dataset)

    @property
    def place(self) -> str:
        place = place_of(self.shard, self.key)
        return f"{self.label}/{place}" if self.label else place


_UNKNOWN = Origin()


class Size(NamedTuple):
    """All that the planner knows of an item."""

    #: The cells that it takes in a packed row, padding included. Unpacked, the length of its longest row.
    width: int = 1
    tokens: int = 0
    trained_tokens: int = 0
    media_tokens: int = 0
    #: The sum of the squared lengths of its sequences, which is what attention costs.
    squared_tokens: float = 0
    #: The patches that the vision tower sees, and the sum of their squared counts in each image.
    patches: int = 0
    squared_patches: float = 0
    #: Items of different kinds never share a batch.
    kind: int = 0


@dataclass(kw_only=True, slots=True)
class Item:
    """The unit that is planned and packed. It is never parted. A sample gives one or several."""

    #: Energon saves an item in a checkpoint by these two.
    __key__: str = ""
    __restore_key__: object = ()
    origin: Origin = _UNKNOWN
    #: How the sample was changed but kept, as pairs of a reason and a message. They are counted.
    notes: tuple[tuple[str, str], ...] = ()

    @property
    def media_bytes(self) -> int:
        """The size of the encoded media that it holds."""
        return 0
