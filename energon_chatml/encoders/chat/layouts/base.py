"""What a layout decides."""

from typing import Any

from ..sequences import TokenSequence
from .rows import Geometry, Rows


class Layout:
    """The form of one trainer's batches. It owns its shift, its width and its packing rules."""

    name: str
    #: 1 where the trainer takes labels that are shifted already, and 0 where the model shifts them.
    shift = 1
    always_packs = False
    takes_media = True
    #: Whether the batch must carry the model's own positions, even when it isn't packed.
    needs_positions = False
    #: Whether an unpacked batch is only as wide as its longest row.
    pads_to_longest = False

    def arrange(
        self, rows: list[list[TokenSequence]], geometry: Geometry, packed: bool
    ) -> tuple[list[list[TokenSequence]], int]:
        """The rows of the batch's arrays, and their width. Most trainers expect one shape at every step."""
        return rows, geometry.seq_length

    def batch(self, rows: Rows, packed: bool) -> Any:
        raise NotImplementedError
