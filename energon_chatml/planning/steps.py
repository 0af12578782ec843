"""Cutting a plan into optimizer steps, and each step into the ranks' batches."""

import dataclasses
import heapq
import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ..errors import UserError
from .cost import Cost, CostModel
from .dealing import deal
from .plan import Plan
from .rows import PlannedRows
from .shuffling import hashed

_SORTED_STEPS, _SORTED_ROWS = 64, 1 << 15


@dataclass(frozen=True)
class StepShape:
    global_batch_size: int
    batch_size: int
    world_size: int

    def __post_init__(self) -> None:
        at_once = self.batch_size * self.world_size
        if self.global_batch_size < 1 or self.global_batch_size % at_once:
            raise UserError(
                f"global_batch_size is {self.global_batch_size}, but it must be a multiple of {at_once}, "
                f"which is batch_size ({self.batch_size}) times the data-parallel ranks ({self.world_size})."
            )

    @property
    def micro_batches(self) -> int:
        """On each rank."""
        return self.global_batch_size // (self.batch_size * self.world_size)


@dataclass
class Steps:
    plan: Plan
    shape: StepShape
    #: None where rows cost alike, and the ranks simply take turns.
    cost: Cost | None = None
    #: Whether a batch is as wide as its longest row, so that rows of like length should share one.
    pads_to_longest: bool = False
    #: Whether rows of like cost share a step. Neighbouring steps then exchange rows.
    group_by_cost: bool = False
    #: The first row of step 0. It isn't 0 after the global batch size has changed.
    origin: int = 0

    def __post_init__(self) -> None:
        self._sorted_span: tuple[int, PlannedRows] | None = None

    @property
    def cost_name(self) -> str:
        """What a checkpoint remembers of `cost`."""
        return repr(self.cost) if isinstance(self.cost, CostModel | None) else "a function"

    def count(self) -> int | None:
        rows = self.plan.row_count
        return None if rows is None else max(-(-(rows - self.origin) // self.shape.global_batch_size), 0)

    def first_row(self, step: int) -> int:
        return self.origin + step * self.shape.global_batch_size

    def rows(self, step: int) -> PlannedRows:
        """A step's rows. The last step of a run may have fewer, and a step after it has none."""
        size, start = self.shape.global_batch_size, self.first_row(step)
        rows = self._grouped_rows(step) if self.group_by_cost else self.plan.rows(start, start + size)
        return _spread(rows, size) if self.plan.maker.packing and len(rows) < size else rows

    def batches(self, rows: PlannedRows) -> list[list[np.ndarray]]:
        """For each rank and each of its micro-batches, the indexes of its rows among the step's."""
        shape = self.shape
        count = shape.world_size * shape.micro_batches
        if self.cost and not self.pads_to_longest and len(rows) == shape.global_batch_size:
            hands = deal(self.costs(rows), shape.world_size)
            return [list(hand.reshape(-1, shape.batch_size)) for hand in hands]
        if self.plan.maker.one_kind_in:
            batches = np.split(np.arange(len(rows)), np.arange(1, count) * shape.batch_size)
        elif self.pads_to_longest:
            by_width = np.argsort(rows.totals(rows.sizes["width"]), kind="stable")
            batches = [np.sort(batch) for batch in np.array_split(by_width, count)]
            batches.sort(key=lambda batch: batch[0] if len(batch) else len(rows))
        else:
            batches = np.array_split(np.arange(len(rows)), count)
        if not self.cost:
            return [batches[rank :: shape.world_size] for rank in range(shape.world_size)]
        hands = deal(self.batch_costs(rows, batches), shape.world_size)
        return [[batches[index] for index in hand] for hand in hands.tolist()]

    def costs(self, rows: PlannedRows) -> np.ndarray:
        return rows.totals(self.cost(rows.sizes) if self.cost else np.ones(len(rows.sizes)))

    def batch_costs(self, rows: PlannedRows, batches: list[np.ndarray]) -> np.ndarray:
        costs = self.costs(rows)
        if self.pads_to_longest:  # padding is computed too, and makes each row about as dear as the dearest
            return np.array([costs[batch].max(initial=0) * len(batch) for batch in batches])
        return np.array([costs[batch].sum() for batch in batches])

    def busy_share(self, steps: Iterable[int]) -> float:
        """The mean rank's cost over the slowest rank's, each summed over `steps`."""
        mean = slowest = 0.0
        for rows in map(self.rows, steps):
            batches = list(itertools.chain(*self.batches(rows)))
            loads = self.batch_costs(rows, batches).reshape(self.shape.world_size, -1).sum(axis=1)
            mean, slowest = mean + loads.mean(), slowest + loads.max()
        return mean / slowest

    def _grouped_rows(self, step: int) -> PlannedRows:
        """Sort the rows of some steps by cost, cut them into steps again, and shuffle those."""
        size = self.shape.global_batch_size
        span_steps = max(min(_SORTED_STEPS, _SORTED_ROWS // size), 8)
        span, place = divmod(step, span_steps)
        if self._sorted_span is None or self._sorted_span[0] != span:
            rows = self.plan.rows(self.first_row(span * span_steps), self.first_row((span + 1) * span_steps))
            whole_steps = len(rows) // size
            by_cost = np.argsort(self.costs(rows)[: whole_steps * size], kind="stable").reshape(-1, size)
            keys = hashed(self.plan.maker.order.seed or 0, span, np.arange(whole_steps))
            order = [np.sort(by_cost[keys.argsort()]).ravel(), np.arange(whole_steps * size, len(rows))]
            self._sorted_span = span, rows.select(np.concatenate(order))
        rows = self._sorted_span[1]
        return rows.between(min(place * size, len(rows)), (place + 1) * size)


def _spread(rows: PlannedRows, count: int) -> PlannedRows:
    """Halve the rows with the most items until there are `count`, so that no rank needs a filler."""
    by_size = [(-len(row), row.start) for row in rows.row_ranges()]
    heapq.heapify(by_size)
    while by_size and len(by_size) < count and by_size[0][0] < -1:
        negative_size, start = heapq.heappop(by_size)
        half = -negative_size // 2
        heapq.heappush(by_size, (-half, start))
        heapq.heappush(by_size, (negative_size + half, start + half))
    return dataclasses.replace(
        rows, bounds=np.array([*sorted(start for _, start in by_size), len(rows.sizes)])
    )
