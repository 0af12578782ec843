"""The run's one sequence of rows, of which any stretch can be had quickly.

Only an index is kept: each window's first row, its first epoch and its position in the order. A window is
made again when its rows are asked for, which takes milliseconds. A run of some epochs is the beginning of the
endless run.
"""

import bisect
import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from .rows import PlannedRows
from .windows import WindowMaker

_KEPT_WINDOWS = 3
_WINDOWS_BETWEEN_SAVES = 16
_WINDOWS_BEFORE_MAPPING = 40


class Plan:
    """`index` is what an earlier plan with the same `maker` and `first_epoch` gave to `save_index`."""

    def __init__(
        self,
        maker: WindowMaker,
        *,
        epochs: int | None = None,
        first_epoch: int = 0,
        index: np.ndarray | None = None,
        save_index: Callable[[np.ndarray], None] = lambda index: None,
    ) -> None:
        self.maker, self.epochs, self._first_epoch, self._save_index = maker, epochs, first_epoch, save_index
        if index is None:
            index = np.array([[0, first_epoch, *maker.order.start_of(first_epoch).ravel()]])
        self._first_rows: list[int] = index[:, 0].tolist()
        self._first_epochs: list[int] = index[:, 1].tolist()
        self._positions = list(index[:, 2:].reshape(len(index), 2, -1))
        self._saved = len(index)
        self._windows: dict[int, PlannedRows] = {}

    @cached_property
    def row_count(self) -> int | None:
        """None if the run is endless. Otherwise all of it is planned to find out."""
        return None if self.epochs is None else self.rows_in(self.epochs)

    def rows_in(self, epochs: int) -> int:
        """How many of the first rows hold that many epochs. The last may begin the next epoch too."""
        end = self._first_epoch + epochs
        self._plan_until(lambda: self._first_epochs[-1] >= end)
        number = bisect.bisect_left(self._first_epochs, end) - 1
        window = self._window(number)
        last_item = np.flatnonzero(window.epochs < end).max(initial=0)
        return self._first_rows[number] + int(np.searchsorted(window.bounds, last_item, "right"))

    def reach(self, row: int) -> None:
        self._plan_until(lambda: self._first_rows[-1] > row)

    def rows(self, start: int, stop: int) -> PlannedRows:
        """The rows from `start` to `stop`. There are fewer, or none, past the end of the run."""
        return PlannedRows.join(list(self.stretches(start, stop)) or [self._window(0).between(0, 0)])

    def stretches(self, start: int, stop: int) -> Iterator[PlannedRows]:
        """The same rows, a window's at a time."""
        stop = stop if self.row_count is None else min(stop, self.row_count)
        while start < stop:
            self.reach(start)
            number = bisect.bisect_right(self._first_rows, start) - 1
            first = self._first_rows[number]
            rows = self._window(number).between(start - first, stop - first)
            yield rows if self.epochs is None else rows.before_epoch(self._first_epoch + self.epochs)
            start = self._first_rows[number + 1]

    def _window(self, number: int) -> PlannedRows:
        if number not in self._windows:
            self._keep(number, self.maker.make(self._positions[number]).rows)
        return self._windows[number]

    def _keep(self, number: int, window: PlannedRows) -> None:
        if len(self._windows) == _KEPT_WINDOWS:
            del self._windows[next(iter(self._windows))]
        self._windows[number] = window

    def _plan_until(self, is_enough: Callable[[], bool]) -> None:
        known = len(self._positions)
        with contextlib.ExitStack() as stack:
            while not is_enough():
                if len(self._positions) == known + _WINDOWS_BEFORE_MAPPING:
                    stack.enter_context(self.maker.lengths.mapped())
                window = self.maker.make(self._positions[-1])
                self._keep(len(self._positions) - 1, window.rows)
                self._first_rows.append(self._first_rows[-1] + len(window.rows))
                self._first_epochs.append(window.next_epoch)
                self._positions.append(window.next_position)
        count = len(self._positions)
        if count > known + 1 or count >= 1.02 * self._saved + _WINDOWS_BETWEEN_SAVES:
            positions = np.reshape(self._positions, (count, -1))
            self._save_index(np.column_stack([self._first_rows, self._first_epochs, positions]))
            self._saved = count
