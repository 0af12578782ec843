"""Grouping lengths into packs that are as full as they can be."""

from collections.abc import Sequence

_MAX_CANDIDATES = 256


def pack(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Groups of indexes into `lengths`, each summing to at most `capacity`. Every index is used once.

    A pack starts with the longest item left, and the rest is a subset sum over the next items that fit, in
    order of arrival. That fills packs where best-fit leaves gaps (items of like size), and keeps them mixed.
    The sums that can be reached are the bits of one integer, so an item costs a shift and an or.
    """
    waiting = dict(enumerate(lengths))
    packs = []
    for first in sorted(waiting, key=lambda index: -lengths[index]):
        if first in waiting:
            room = capacity - waiting.pop(first)
            others = _best_subset(waiting, room)
            for index in others:
                del waiting[index]
            packs.append([first, *others])
    packs.sort()  # by the arrival of the first item, so that training doesn't see long packs first
    return packs


def _best_subset(waiting: dict[int, int], room: int) -> list[int]:
    within_room = (2 << room) - 1
    reachable = 1
    tried: list[tuple[int, int, int]] = []
    total = spare_candidates = 0
    for index, length in waiting.items():
        if reachable >> room or spare_candidates == _MAX_CANDIDATES:
            break
        if length <= room:
            tried.append((index, length, reachable))
            reachable |= (reachable << length) & within_room
            total += length
            spare_candidates += total > room

    subset = []
    remaining = reachable.bit_length() - 1
    for index, length, reachable_without in reversed(tried):
        if not reachable_without >> remaining & 1:
            subset.append(index)
            remaining -= length
    return subset[::-1]
