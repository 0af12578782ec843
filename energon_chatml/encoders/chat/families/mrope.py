"""M-RoPE positions, which have three axes: time, row and column.

Text counts up on all three. A block of visual tokens counts its time, rows and columns from where the text
got to, and the text then goes on from the largest position of the block's last token. For two tokens of
text, an image of 2 × 2 tokens and one more token:

    time    0 1  2 2 2 2  4
    row     0 1  2 2 3 3  4
    column  0 1  2 3 2 3  4
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np


class Block(Protocol):
    @property
    def lead(self) -> int:
        """How many of the block's tokens stand before its first visual one."""

    def positions(self, start: float) -> np.ndarray:
        """[3, tokens], for a block whose first token would have the position `start` as text."""


@dataclass(frozen=True)
class GridBlock:
    """An image, or some steps of a video, in tokens."""

    rows: int
    columns: int
    #: Each step's distance from the first on the time axis.
    times: np.ndarray | tuple[int, ...] = (0,)
    lead = 0

    def positions(self, start: float) -> np.ndarray:
        block = np.empty((3, len(self.times), self.rows, self.columns), np.float32)
        block[0] = np.reshape(self.times, (-1, 1, 1))
        block[1] = np.arange(self.rows)[:, None]
        block[2] = np.arange(self.columns)
        return block.reshape(3, -1) + np.float32(start)


def mrope_positions(is_visual: np.ndarray, blocks: Iterable[Block], dtype: type[np.generic]) -> np.ndarray:
    """[3, len(is_visual)] for a sequence whose visual tokens belong to `blocks`, in order."""
    positions = np.empty((3, len(is_visual)), dtype)
    visual = np.flatnonzero(is_visual)
    index, position = 0, 0.0
    for block in blocks:
        first = int(visual[visual.searchsorted(index)]) - block.lead
        positions[:, index:first] = position + np.arange(first - index)
        values = block.positions(position + first - index)
        index = first + values.shape[1]
        positions[:, first:index] = values
        position = float(values[:, -1].max()) + 1
    positions[:, index:] = position + np.arange(len(is_visual) - index)
    return positions
