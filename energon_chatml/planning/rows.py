"""Planned rows, as arrays."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class PlannedRows:
    """The first four arrays have an element for each item, row after row."""

    #: Records of the table of lengths.
    sizes: np.ndarray
    members: np.ndarray
    #: The item's number among its member's draws.
    draws: np.ndarray
    epochs: np.ndarray
    #: Where each row starts, and where the last one ends. A row may be empty.
    bounds: np.ndarray

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @classmethod
    def join(cls, parts: Sequence["PlannedRows"]) -> "PlannedRows":
        if len(parts) == 1:
            return parts[0]
        return cls(
            np.concatenate([part.sizes for part in parts]),
            np.concatenate([part.members for part in parts]),
            np.concatenate([part.draws for part in parts]),
            np.concatenate([part.epochs for part in parts]),
            bounds_of(np.concatenate([np.diff(part.bounds) for part in parts])),
        )

    def select(self, rows: np.ndarray) -> "PlannedRows":
        counts = self.bounds[rows + 1] - self.bounds[rows]
        bounds = bounds_of(counts)
        items = np.arange(bounds[-1]) + (self.bounds[rows] - bounds[:-1]).repeat(counts)
        return self._with(items, bounds)

    def between(self, start: int, stop: int) -> "PlannedRows":
        bounds = self.bounds[start : stop + 1]
        return self._with(slice(bounds[0], bounds[-1]), bounds - bounds[0])

    def before_epoch(self, epoch: int) -> "PlannedRows":
        kept = self.epochs < epoch
        return self if kept.all() else self._with(kept, bounds_of(kept)[self.bounds])

    def totals(self, values: np.ndarray) -> np.ndarray:
        """The sum over each row of `values`, which has one for each item."""
        return np.bincount(np.arange(len(self)).repeat(np.diff(self.bounds)), values, len(self))

    def row_ranges(self) -> list[range]:
        bounds = self.bounds.tolist()
        return list(map(range, bounds, bounds[1:]))

    def _with(self, items: slice | np.ndarray, bounds: np.ndarray) -> "PlannedRows":
        return PlannedRows(
            self.sizes[items], self.members[items], self.draws[items], self.epochs[items], bounds
        )


def bounds_of(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], counts.cumsum()])
