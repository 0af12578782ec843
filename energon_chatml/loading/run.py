"""A planned run over real datasets: what `loader.plan` is, and what `plan` and `preview --step` show."""

import dataclasses

import numpy as np

from .._energon.datasets import Dataset
from ..encoders.batches import PlannedSample
from ..encoders.packing import PackingEncoder
from ..errors import UserError
from ..planning.blends import Share, window_maker
from ..planning.cost import Cost, CostModel
from ..planning.plan import Plan
from ..planning.rows import PlannedRows
from ..planning.steps import Steps, StepShape
from .blend import MeasuredBlend
from .fingerprints import fingerprint

#: Names the planner's algorithm. A change to the order of rows must raise it, and still serve the old order.
ORDER_VERSION = 1


class RunPlan:
    """What each step of a run holds."""

    def __init__(
        self, blend: MeasuredBlend, plan: Plan, shape: StepShape, cost: Cost | None, group_by_cost: bool
    ) -> None:
        pads_to_longest = blend.encoder.pads_to_longest and not blend.settings.pack
        self.blend, self.schedule = blend, Steps(plan, shape, cost, pads_to_longest, group_by_cost)

    @property
    def rows(self) -> int | None:
        """The rows of the whole run, or None if it is endless."""
        return self.schedule.plan.row_count

    @property
    def steps(self) -> int | None:
        return self.schedule.count()

    def step(self, number: int) -> list[list[PlannedSample]]:
        """The rows of an optimizer step, counted from 0, over all ranks and micro-batches."""
        rows = self.step_rows(number)
        samples = self.blend.samples_of(rows)
        return [samples[row.start : row.stop] for row in rows.row_ranges() if row]

    def step_rows(self, number: int) -> PlannedRows:
        if number < 0 or (self.steps is not None and number >= self.steps):
            last = "" if self.steps is None else f" to {self.steps - 1:,}"
            raise UserError(f"There is no step {number:,}: this run's are numbered from 0{last}.")
        return self.schedule.rows(number)


def plan_of(blend: MeasuredBlend, epochs: int | None, batch_size: int = 1) -> Plan:
    """The sequence of rows, which starts from the cache's index and keeps that up to date."""
    settings, encoder, cache = blend.settings, blend.encoder, blend.cache
    shares = [
        Share(
            totals.items,
            totals.counts.used,
            **{name: totals.sums[name] for name in ("width", "tokens", "trained_tokens")},
            weight=_weight(blend, member.dataset),
            repetitions=member.dataset.repetitions,
        )
        for member, totals in zip(blend.members, blend.totals, strict=True)
    ]
    capacity = encoder.capacity if settings.pack and isinstance(encoder, PackingEncoder) else None
    kinds = {kind for totals in blend.totals for kind in totals.kinds}
    one_kind_in = batch_size if len(kinds) > 1 else None
    maker = window_maker(
        blend.lengths,
        shares,
        seed=None if settings.one_pass else settings.seed % 2**63,
        blend_by=settings.blend_by or "samples",
        capacity=capacity,
        least_packed_items=settings.packing_buffer_size,
        one_kind_in=one_kind_in,
    )
    digests = [totals.token_digest for totals in blend.totals]
    key = fingerprint(ORDER_VERSION, digests, shares, dataclasses.astuple(settings), capacity, one_kind_in)

    def save_index(index: np.ndarray) -> None:
        if len(cache.read("plans", key, bytes) or b"") < index.nbytes:  # another process may be further on
            cache.write("plans", key, index.astype("<i8").tobytes())

    stored = cache.read("plans", key, bytes)
    index = np.frombuffer(stored, "<i8").reshape(-1, 2 + 2 * len(shares)) if stored else None
    return Plan(maker, epochs=epochs, first_epoch=settings.first_epoch, index=index, save_index=save_index)


def _weight(blend: MeasuredBlend, dataset: Dataset) -> float | None:
    if dataset.weight is None or len(dataset.shares_with) < 2:
        return dataset.weight
    sizes = {
        member.dataset: member.dataset.repetitions
        * totals.sums.get(blend.settings.blend_by or "", totals.counts.used)
        for member, totals in zip(blend.members, blend.totals, strict=True)
        if member.dataset in dataset.shares_with
    }
    return dataset.weight * sizes[dataset] / sum(sizes.values())


def model_cost(blend: MeasuredBlend) -> Cost | None:
    """None for images and clips of one size, which all cost the same."""
    if isinstance(blend.encoder, PackingEncoder):
        return CostModel.from_config(blend.encoder.model_config())
    return None
