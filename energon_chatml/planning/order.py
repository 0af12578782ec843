"""The endless order in which a blend's items are drawn, before they are packed.

Each member goes through its items in laps, and each lap has a random order of its own. A member also has a
clock, which each draw advances by the draw's amount (one, or its tokens) over the member's pace. The draws of
all members are merged by those times, so every stretch of the order has the shares that were asked for. An
epoch is one unit of that time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .shuffling import fractions, hashed, permuted

_DRAWS_AT_ONCE = 1 << 16


class Member(NamedTuple):
    #: Its items' numbers in the table of lengths.
    items: range
    #: How many of them an epoch draws. For a weighted member this is a mean, and needn't be a whole number.
    draws_in_epoch: float
    #: The amount of its draws in an epoch.
    pace: float


class Draws(NamedTuple):
    """A stretch of the order, as arrays with an element for each draw."""

    items: np.ndarray
    members: np.ndarray
    #: How many draws its member had made before. With the member, this names a draw for the whole run.
    numbers: np.ndarray
    laps: np.ndarray
    epochs: np.ndarray
    amounts: np.ndarray

    def select(self, which: slice | np.ndarray) -> "Draws":
        return Draws(*(array[which] for array in self))


@dataclass(frozen=True)
class Order:
    """A position in the order is an array [2, members]: each one's draws so far, and their amounts."""

    members: Sequence[Member]
    #: None keeps the members and their items in their stored order.
    seed: int | None
    #: Whether the members' laps start again with each epoch. Those of a weighted blend run on.
    exact_epochs: bool = True
    #: Gives the amounts of some items, where a blend counts tokens.
    amounts: Callable[[np.ndarray], np.ndarray] | None = None

    def start_of(self, epoch: int) -> np.ndarray:
        position = np.array([[member.draws_in_epoch for member in self.members]] * 2, np.int64) * epoch
        if self.exact_epochs or not epoch:
            return position
        position[:] = 0
        while True:
            draws = self.draw(position, _DRAWS_AT_ONCE)
            position = self.after(position, draws.select(draws.epochs < epoch))
            if draws.epochs[-1] >= epoch:
                return position

    def after(self, position: np.ndarray, draws: Draws) -> np.ndarray:
        count = len(self.members)
        moves = [np.bincount(draws.members, weights, count) for weights in (None, draws.amounts)]
        return position + np.array(moves, np.int64)

    def draw(self, position: np.ndarray, count: int) -> Draws:
        """The next `count` draws. It takes time in proportion to `count`."""
        rates = np.array([member.draws_in_epoch for member in self.members])
        candidates = np.ceil(count * rates / rates.sum()).astype(np.int64)
        candidates += 2 + (candidates // 4 if self.amounts else 0)
        candidates[rates == 0] = 0
        while True:
            draws, times = self._next_of_each(position, candidates)
            merged = np.argsort(times, kind="stable")[:count]
            # A member whose every candidate was taken might have had a further one before the last.
            ran_out = (np.bincount(draws.members[merged], minlength=len(rates)) == candidates) & (rates > 0)
            if not ran_out.any():
                return draws.select(merged)
            candidates[ran_out] *= 2

    def _next_of_each(self, position: np.ndarray, counts: np.ndarray) -> tuple[Draws, np.ndarray]:
        """Each member's next draws, member by member, and their times."""
        members = np.arange(len(counts)).repeat(counts)
        firsts = (counts.cumsum() - counts).repeat(counts)
        numbers = position[0][members] + np.arange(len(members)) - firsts
        shapes = [(member.items.start, len(member.items), member.draws_in_epoch) for member in self.members]
        starts, sizes, per_epoch = np.array(shapes, np.int64).T.repeat(counts, axis=1)
        if self.exact_epochs:  # with 1.5 repetitions, an epoch is a whole lap and half of another
            epochs, in_epoch = np.divmod(numbers, per_epoch)
            laps, places = np.divmod(in_epoch, sizes)
            laps += epochs * -(-per_epoch // sizes)
        else:
            laps, places = np.divmod(numbers, sizes)
        if self.seed is not None:
            places = permuted(places, sizes, hashed(self.seed, members, laps))
        items = starts + places

        amounts = self.amounts(items).astype(np.int64).clip(1) if self.amounts else np.ones_like(items)
        before = amounts.cumsum() - amounts
        before += position[1][members] - before[firsts]
        if self.seed is None:
            times = laps + members / len(self.members)
        else:  # a random moment within the draw keeps the members from taking turns in a fixed pattern
            times = before + amounts * fractions(self.seed, members, numbers)
            times /= np.array([member.pace for member in self.members])[members]
        return Draws(items, members, numbers, laps, times.astype(np.int64), amounts), times
