"""Sharing work among ranks so that they finish together."""

import heapq

import numpy as np


def deal(costs: np.ndarray, ranks: int) -> np.ndarray:
    """The indexes of `costs` as [ranks, as many for each], in rising order for each rank.

    The heaviest go first, each to the rank with the least so far. Then the slowest rank exchanges with
    others for as long as that helps.
    """
    hand_size = len(costs) // ranks
    if ranks == 1 or hand_size == 1:
        return np.arange(len(costs)).reshape(ranks, hand_size)
    hands: list[list[int]] = [[] for _ in range(ranks)]
    with_room = [(0.0, rank) for rank in range(ranks)]
    heaviest_first = np.argsort(-costs, kind="stable")
    for index, cost in zip(heaviest_first.tolist(), costs[heaviest_first].tolist(), strict=True):
        load, rank = heapq.heappop(with_room)
        hands[rank].append(index)
        if len(hands[rank]) < hand_size:
            heapq.heappush(with_room, (load + cost, rank))
    dealt = np.array(hands)
    if 2 < hand_size <= 16:  # two are paired as well as can be, and many even out by themselves
        _relieve_slowest(dealt, costs)
    return np.sort(dealt, axis=1)


def _relieve_slowest(hands: np.ndarray, costs: np.ndarray) -> None:
    held = costs[hands]
    loads = held.sum(axis=1)
    for _ in range(len(hands)):
        slowest = loads.argmax()
        # By the slowest rank's row, the other rank, and the other's row.
        moved = held[slowest][:, None, None] - held
        afterwards = np.maximum(loads[slowest] - moved, loads[:, None] + moved)
        best = mine, other, theirs = np.unravel_index(afterwards.argmin(), afterwards.shape)
        if afterwards[best] >= loads[slowest]:
            return
        loads[slowest] -= moved[best]
        loads[other] += moved[best]
        for array in (hands, held):
            array[slowest, mine], array[other, theirs] = array[other, theirs], array[slowest, mine]
