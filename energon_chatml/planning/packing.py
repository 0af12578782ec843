"""Packing a window of draws into full rows, without breaking the order of laps.

A row starts with the oldest item that is waiting, and takes the next ones while there is ample room. It is
then closed by an item from further on whose width is just what is missing. With a row of 1,000 and the items
300, 250, 600, 90, 450, it takes 300 and 250, and then looks up the oldest item of width 450. Where no one or
two items close a row, a subset sum chooses its last few.

Images cost more than text of the same length. A row takes no more of that work than twice the mean, so that
the heaviest row and the lightest together cost about as much as any other two.
"""

import bisect
from collections.abc import Iterator

import numpy as np

from .subset_sum import fullest_subset

_MAX_MISSES = 24  # the waiting items that a row tries before it turns to the subset sum
_MAX_RECONSIDERED = 12  # the row's last items that the subset sum may choose again
_MAX_LOOKAHEAD = 1024
_MAX_LOAD = 2.0  # as a multiple of the mean row's


def releases(groups: np.ndarray, laps: np.ndarray) -> np.ndarray:
    """For each draw, how many of the first draws must have their rows before it may have one.

    That is every draw up to the last of its group's previous lap.
    """
    by_group = np.argsort(groups, kind="stable")
    same_group = np.diff(groups[by_group], prepend=-1) == 0
    starts_lap = ~same_group | (np.diff(laps[by_group], prepend=-1) != 0)
    at_starts = np.where(same_group, np.roll(by_group, 1) + 1, 0)[starts_lap]
    result = np.empty_like(by_group)
    result[by_group] = at_starts[starts_lap.cumsum() - 1]
    return result


def pack_in_order(
    widths: np.ndarray, loads: np.ndarray, released_at: np.ndarray, capacity: int
) -> np.ndarray:
    """The row of each item, numbered as they are made. `loads` are the items' work for the vision tower."""
    return _Packer(widths, loads, released_at, capacity).run()


def pack_longest_first(widths: np.ndarray, capacity: int) -> np.ndarray:
    """The row of each item, by best-fit decreasing. It does better where many items take over half a row."""
    rows = np.empty(len(widths), np.int64)
    rooms: list[tuple[int, int]] = []
    by_width = np.argsort(-widths, kind="stable")
    for item, width in zip(by_width.tolist(), widths[by_width].tolist(), strict=True):
        tightest = bisect.bisect_left(rooms, (width, 0))
        room, row = rooms.pop(tightest) if tightest < len(rooms) else (capacity, len(rooms))
        rows[item] = row
        bisect.insort(rooms, (room - width, row))
    return rows


class _Packer:
    def __init__(self, widths: np.ndarray, loads: np.ndarray, released_at: np.ndarray, capacity: int) -> None:
        self.count, self.capacity = len(widths), capacity
        # Widths are looked up in classes of this size, which bounds what a closed row leaves unused.
        self.grain = min(max(capacity // 2048, 1), 16)
        self.ample = 2 * int(np.median(widths))
        classes = -(-widths // self.grain)
        by_class = np.argsort(classes, kind="stable")
        is_first = np.diff(classes[by_class], prepend=-1) != 0
        oldest = np.full(classes.max() + 1, self.count)
        oldest[classes[by_class[is_first]]] = by_class[is_first]
        following = np.empty_like(by_class)
        following[by_class] = np.where(np.roll(is_first, -1), self.count, np.roll(by_class, -1))
        # Each list ends in an item that is never packed, so that the loops need no bounds.
        self.oldest_in_class: list[int] = oldest.tolist()
        self.next_in_class: list[int] = following.tolist()
        self.widths: list[int] = [*widths.tolist(), capacity + 1]
        self.loads: list[int] = [*loads.tolist(), 0]
        self.max_load = int(_MAX_LOAD * int(loads.sum()) * capacity / int(widths.sum()))
        self.released_at: list[int] = [*released_at.tolist(), self.count + 1]
        #: Each item's row, counted from 1. It is 0 while the item waits.
        self.rows = [0] * (self.count + 1)

    def run(self) -> np.ndarray:
        head = row = 0
        while head < self.count:
            row += 1
            self._fill(row, head)
            head = self._oldest_from(head)
        return np.array(self.rows[:-1]) - 1

    def _fill(self, row: int, head: int) -> None:
        """`head` is the oldest waiting item. This is the planner's inner loop, hence the local names."""
        rows, widths, loads, released_at = self.rows, self.widths, self.loads, self.released_at
        oldest, following, grain, ample = self.oldest_in_class, self.next_in_class, self.grain, self.ample
        classes, room, allowance, misses = len(oldest), self.capacity, self.max_load, 0
        taken: list[int] = []
        for item in range(head, self.count):
            if rows[item]:
                head += item == head
                continue
            rest, load = room - widths[item], loads[item]
            if rest >= 0 and released_at[item] <= head and (load <= allowance or allowance == self.max_load):
                rest_allowed = allowance - load if load < allowance else 0
                rows[item] = row
                if rest < grain:
                    return
                if (wanted := rest // grain) < classes:
                    closer = oldest[wanted]
                    while rows[closer]:
                        closer = following[closer]
                    if released_at[closer] <= head and loads[closer] <= rest_allowed:
                        rows[closer], oldest[wanted] = row, following[closer]
                        return
                if rest >= ample or not taken:
                    taken.append(item)
                    room, allowance = rest, rest_allowed
                    head += item == head
                    continue
                rows[item] = 0
            misses += 1
            if misses == _MAX_MISSES:
                break
        self._close_by_subset_sum(row, taken, room)

    def _close_by_subset_sum(self, row: int, taken: list[int], room: int) -> None:
        kept = max(len(taken) - _MAX_RECONSIDERED, 1)
        for item in taken[kept:]:
            self.rows[item] = 0
            room += self.widths[item]
        head, slack = self._oldest_from(taken[0]), 2 * self.grain - 1
        while True:
            for item in fullest_subset(self._waiting(head), room, slack=slack):
                self.rows[item] = row
                room -= self.widths[item]
            # If that ended a lap, the next lap's items may fit into what is left.
            earlier_head, head = head, self._oldest_from(head)
            if room <= slack or self.released_at[head] <= earlier_head or head == self.count:
                return

    def _oldest_from(self, item: int) -> int:
        while self.rows[item]:
            item += 1
        return item

    def _waiting(self, head: int) -> Iterator[tuple[int, int]]:
        rows, widths, released_at = self.rows, self.widths, self.released_at
        for item in range(head, min(head + _MAX_LOOKAHEAD, self.count)):
            if not rows[item] and released_at[item] <= head:
                yield item, widths[item]
