"""Turning the next stretch of the order into rows.

Each window is made from its position alone, so any one of them can be made again without the others.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .cost import CostModel
from .lengths import Lengths
from .order import Draws, Order
from .packing import pack_in_order, pack_longest_first, releases
from .rows import PlannedRows, bounds_of
from .shuffling import hashed

_UNPACKED_ITEMS = 8192
# A window's last row is part empty, which costs little among this many. More would blur a blend's shares.
_ROWS = 512
_MAX_ITEMS = 1 << 16
_WELL_FILLED = 0.997


@dataclass(frozen=True)
class Packing:
    capacity: int
    #: The mean width of a draw.
    mean_width: float
    least_items: int

    @property
    def window_width(self) -> int:
        """A little under a whole number of rows, so that a window of few long rows doesn't spill over."""
        in_row = self.capacity / self.mean_width
        rows = max(min(_ROWS, _MAX_ITEMS / in_row), self.least_items / in_row, 1)
        margin = min(self.mean_width + 32, self.capacity / 400)
        return int(round(rows) * (self.capacity - margin))


class Window(NamedTuple):
    rows: PlannedRows
    next_position: np.ndarray
    next_epoch: int


@dataclass(frozen=True)
class WindowMaker:
    lengths: Lengths
    order: Order
    packing: Packing | None
    #: The batch size, where the items are of several kinds and each batch must keep to one.
    one_kind_in: int | None = None

    def make(self, position: np.ndarray) -> Window:
        draws, sizes, next_epoch = self._draw(position)
        if self.packing:
            rows = self._pack(draws, sizes, self.packing.capacity)
        else:
            rows = _by_kind(sizes["kind"], self.one_kind_in) if self.one_kind_in else np.arange(len(sizes))
        multiple = self.one_kind_in or 1
        bounds = bounds_of(np.bincount(rows, minlength=(rows.max() // multiple + 1) * multiple))
        by_row = np.argsort(rows, kind="stable")
        placed = draws.select(by_row)
        planned = PlannedRows(sizes.take(by_row), placed.members, placed.numbers, placed.epochs, bounds)
        return Window(planned, self.order.after(position, draws), next_epoch)

    def _draw(self, position: np.ndarray) -> tuple[Draws, np.ndarray, int]:
        """The window's draws, their records, and the epoch of the draw that follows."""
        packing, count = self.packing, _UNPACKED_ITEMS
        ample = int(1.1 * packing.window_width / packing.mean_width) + 16 if packing else count + 1
        while True:
            draws = self.order.draw(position, ample)
            sizes = self.lengths.take(draws.items)
            if packing:
                count = max(
                    int(np.searchsorted(sizes["width"].cumsum(dtype=np.int64), packing.window_width)), 1
                )
            if count < ample:
                return draws.select(slice(count)), sizes[:count], int(draws.epochs[count])
            ample *= 2

    def _pack(self, draws: Draws, sizes: np.ndarray, capacity: int) -> np.ndarray:
        widths = sizes["width"].astype(np.int64)
        in_member, in_epoch = releases(draws.members, draws.laps), releases(0 * draws.members, draws.epochs)
        released_at = np.maximum(in_member, in_epoch)
        if self.order.seed is None:
            return pack_in_order(widths, 0 * widths, released_at, capacity)
        rows = None if released_at.any() else _pack_wide_items(widths, capacity)
        if rows is None:
            # The default model, since the order of rows must not depend on which model is trained.
            loads = (CostModel().vision(sizes) / 1e9).astype(np.int64)
            rows = pack_in_order(widths, loads, released_at, capacity)
        has_several_laps = np.bincount(draws.members, released_at) > 0
        runs = _runs(rows, released_at, is_bound=has_several_laps[draws.members] | in_epoch.any())
        rows, runs = _repack_loose_runs(rows, runs, widths, capacity)
        keys = hashed(self.order.seed, draws.members[0], draws.numbers[0], np.arange(len(runs)))
        return _shuffled_places(keys, runs)[rows]


def _pack_wide_items(widths: np.ndarray, capacity: int) -> np.ndarray | None:
    """With two or three items in a row, packing in order is slow, and packing longest first often enough."""
    in_row = capacity / widths.mean()
    if in_row > 3.2:
        return None
    rows = pack_longest_first(widths, capacity)
    return rows if in_row < 2.4 or widths.sum() >= _WELL_FILLED * capacity * (rows.max() + 1) else None


def _runs(rows: np.ndarray, released_at: np.ndarray, is_bound: np.ndarray) -> np.ndarray:
    """For each row, the number of its run: the rows between two ends of laps, which may be mixed freely.

    A row with no bound item has nothing to do with those laps. It gets the run 0, and may go anywhere.
    """
    ending_rows = np.maximum.accumulate(rows)[np.unique(released_at[released_at > 0]) - 1]
    starts_run = np.zeros(rows.max() + 2, bool)
    starts_run[0] = starts_run[ending_rows] = starts_run[ending_rows + 1] = True
    return starts_run[:-1].cumsum() * (np.bincount(rows, is_bound) > 0)


def _repack_loose_runs(
    rows: np.ndarray, runs: np.ndarray, widths: np.ndarray, capacity: int
) -> tuple[np.ndarray, np.ndarray]:
    """Pack each run again, longest first, if that saves a row. Returns the items' rows and the rows' runs."""
    run_of_item, row_counts = runs[rows], np.bincount(runs)
    needed = np.ceil(np.bincount(run_of_item, widths, len(row_counts)) / (capacity * _WELL_FILLED))
    for run in np.flatnonzero(row_counts > needed).tolist():
        items = np.flatnonzero(run_of_item == run)
        repacked = pack_longest_first(widths[items], capacity)
        if repacked.max() + 1 < row_counts[run]:
            rows[items] = np.flatnonzero(runs == run)[repacked]
    is_used = np.bincount(rows, minlength=len(runs)) > 0
    return (is_used.cumsum() - 1)[rows], runs[is_used]


def _shuffled_places(keys: np.ndarray, runs: np.ndarray) -> np.ndarray:
    """A random place for each row, except that the runs from 1 on keep their order."""
    order = np.argsort(keys, kind="stable")
    bound_places = runs[order] > 0
    bound = order[bound_places]
    order[bound_places] = bound[np.argsort(runs[bound], kind="stable")]
    return np.argsort(order)


def _by_kind(kinds: np.ndarray, batch_size: int) -> np.ndarray:
    """A row for each item, such that each batch has one kind. Each kind's last batch may be short."""
    places, first_items = np.empty((2, len(kinds)), np.int64)
    for kind in np.unique(kinds):
        items = np.flatnonzero(kinds == kind)
        places[items] = np.arange(len(items)) % batch_size
        first_items[items] = items[np.arange(len(items)) - places[items]]
    return np.unique(first_items, return_inverse=True)[1] * batch_size + places
