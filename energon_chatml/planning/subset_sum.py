"""Choosing the items that fill a row's remaining room most fully."""

from collections.abc import Iterable

_MAX_SPARE_CANDIDATES = 256


def fullest_subset(candidates: Iterable[tuple[int, int]], room: int, *, slack: int = 0) -> list[int]:
    """The numbers of those `candidates`, pairs of a number and a width, whose widths come closest to `room`.

    It looks at candidates in order, and stops as soon as some of them leave at most `slack` unused. The sums
    that can be reached are the bits of one integer, so a candidate costs a shift and an or.
    """
    within_room, full = (2 << room) - 1, max(room - slack, 0)
    reachable = 1
    tried: list[tuple[int, int, int]] = []
    total = spare_candidates = 0
    for number, width in candidates:
        if reachable.bit_length() > full or spare_candidates == _MAX_SPARE_CANDIDATES:
            break
        if width <= room:
            tried.append((number, width, reachable))
            reachable |= (reachable << width) & within_room
            total += width
            spare_candidates += total > room

    subset = []
    remaining = reachable.bit_length() - 1
    for number, width, reachable_without in reversed(tried):
        if not reachable_without >> remaining & 1:
            subset.append(number)
            remaining -= width
    return subset[::-1]
