"""What one packed pass over a split would hold, from the planner that training uses."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

import numpy as np

from .._energon.blends import DataSource
from ..encoders.chat.encoder import ChatMLTaskEncoder
from ..loading.blend import MeasuredBlend, OrderSettings
from ..loading.cache import Cache
from ..loading.run import plan_of
from ..loading.table import Measurers
from ..planning.rows import PlannedRows

_FIRST_PACKS = 6


class Segment(NamedTuple):
    key: str
    tokens: int
    media_tokens: int
    trained_tokens: int


class Bin(NamedTuple):
    first: int
    last: int
    count: int  # type: ignore[assignment]


class DryRunFigures(TypedDict):
    seq_length: int
    sequences: int
    text_tokens: int
    media_tokens: int
    trained_tokens: int
    packs: int
    fill: float
    changed: dict[str, int]
    skipped: dict[str, int]
    histogram: list[dict[str, int]]


@dataclass
class DryRun:
    seq_length: int
    packs: int = 0
    tokens: int = 0
    media_tokens: int = 0
    trained_tokens: int = 0
    lengths: Counter[int] = field(default_factory=Counter)
    #: Samples that are skipped, and samples that are changed but kept, by reason.
    skipped: Counter[str] = field(default_factory=Counter)
    changed: Counter[str] = field(default_factory=Counter)
    first_packs: list[list[Segment]] = field(default_factory=list)
    #: A message for each dataset of which so much is skipped that training would stop.
    problems: list[str] = field(default_factory=list)

    @property
    def counts(self) -> Counter[str]:
        return self.changed + self.skipped

    @property
    def fill(self) -> float:
        return self.tokens / max(self.packs * self.seq_length, 1)

    def histogram(self, most_bins: int = 12) -> list[Bin]:
        """Bins of a round width, from the shortest sequence to the longest."""
        if not self.lengths:
            return []
        shortest, longest = min(self.lengths), max(self.lengths)
        widths = (step * 10**power for power in range(9) for step in (1, 2, 5))
        width = next(width for width in widths if longest // width - shortest // width < most_bins)
        counts: Counter[int] = Counter()
        for length, count in self.lengths.items():
            counts[length // width] += count
        return [Bin(n * width, (n + 1) * width - 1, counts[n]) for n in range(min(counts), max(counts) + 1)]

    def as_json(self) -> DryRunFigures:
        return {
            "seq_length": self.seq_length,
            "sequences": self.lengths.total(),
            "text_tokens": self.tokens - self.media_tokens,
            "media_tokens": self.media_tokens,
            "trained_tokens": self.trained_tokens,
            "packs": self.packs,
            "fill": self.fill,
            "changed": dict(self.changed),
            "skipped": dict(self.skipped),
            "histogram": [one._asdict() for one in self.histogram()],
        }


def dry_run(
    path: DataSource,
    encoder: ChatMLTaskEncoder,
    *,
    split: str,
    workers: int,
    limit: int | None = None,
    undecodable: Mapping[str, Mapping[int, str]] | None = None,
) -> DryRun:
    """As `build_data_loader(..., pack=True, one_pass=True)` would make it, but with nothing decoded.

    `undecodable` has the reason for each sample that fails to decode, by its dataset's path and its index.
    """
    settings = OrderSettings(split, pack=True, one_pass=True)
    blend = MeasuredBlend(path, encoder, settings, Cache(), Measurers(workers), limit)
    result = DryRun(encoder.geometry.seq_length, problems=list(blend.skip_problems()))
    for totals in blend.totals:
        result.skipped.update(totals.counts.skipped)
        result.changed.update(totals.counts.changed)
    if not len(blend.lengths):
        return result
    damaged = [(undecodable or {}).get(str(member.dataset.path), {}) for member in blend.members]
    plan = plan_of(blend, epochs=1)
    result.packs, result.first_packs = plan.rows_in(1), segments_of(blend, plan.rows(0, _FIRST_PACKS))
    for rows in plan.stretches(0, result.packs):
        decodes = np.ones(len(rows.sizes), bool)
        for member, reasons in enumerate(damaged):
            if reasons:
                fails = (rows.members == member) & np.isin(rows.sizes["sample"], list(reasons))
                result.skipped.update(map(reasons.__getitem__, rows.sizes["sample"][fails].tolist()))
                decodes &= ~fails
        sizes = rows.sizes[decodes]
        result.tokens += int(sizes["tokens"].sum(dtype=int))
        result.media_tokens += int(sizes["media_tokens"].sum(dtype=int))
        result.trained_tokens += int(sizes["trained_tokens"].sum(dtype=int))
        result.lengths.update(sizes["tokens"].tolist())
    return result


def segments_of(blend: MeasuredBlend, rows: PlannedRows) -> list[list[Segment]]:
    segments = [
        Segment(sample.key, sample.tokens, media_tokens, sample.trained_tokens)
        for sample, media_tokens in zip(
            blend.samples_of(rows), rows.sizes["media_tokens"].tolist(), strict=True
        )
    ]
    return [segments[row.start : row.stop] for row in rows.row_ranges()]
