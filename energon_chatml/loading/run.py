"""A planned run over real datasets: what `loader.plan` is, and what `plan`, `check` and `preview` show."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .._energon.datasets import DataSource, open_blend
from ..encoders.base import BaseEncoder, require_choice
from ..encoders.batches import PlannedSample
from ..encoders.packing import PackingEncoder
from ..errors import AllSkippedError, UserError
from ..flavors.parts import HeaderDecoder
from ..planning.blends import BLEND_UNITS, Share, window_maker
from ..planning.cost import Cost, CostModel
from ..planning.plan import Plan
from ..planning.rows import PlannedRows
from ..planning.steps import Steps, StepShape
from .cache import Cache
from .fingerprints import fingerprint
from .samples import SampleEncoder
from .table import Measurers, Totals, table_of

#: Names the planner's algorithm. A change to the order of rows must raise it, and still serve the old order.
ORDER_VERSION = 1
MAX_UNUSABLE, _ALWAYS_ALLOWED_SKIPS = 0.05, 20


@dataclass(frozen=True)
class OrderSettings:
    """With the lengths, these alone decide the sequence of rows."""

    split: str = "train"
    pack: bool = False
    one_pass: bool = False
    seed: int = 0
    blend_by: str | None = None
    packing_buffer_size: int = 2000
    first_epoch: int = 0


class MeasuredBlend:
    """A split's datasets, with the lengths of all their samples. `limit` takes only the first so many."""

    def __init__(
        self,
        source: DataSource,
        encoder: BaseEncoder,
        settings: OrderSettings,
        cache: Cache,
        measurers: Measurers,
        limit: int | None = None,
    ) -> None:
        blend = open_blend(source, settings.split, HeaderDecoder())
        blend_by = settings.blend_by or blend.weight_unit
        require_choice("blend_by", blend_by, BLEND_UNITS)
        if blend_by != "samples" and not isinstance(encoder, PackingEncoder):
            raise UserError(f"blend_by is {blend_by!r}, but {type(encoder).__name__} can count only samples.")
        self.settings = settings = dataclasses.replace(
            settings, blend_by=blend_by, pack=settings.pack or encoder.always_packs
        )
        self.encoder = encoder = encoder.for_rows(packed=settings.pack)
        self.source, self.cache = source, cache

        datasets = [
            one for one in blend.datasets if settings.one_pass or (one.weight != 0 and one.repetitions)
        ]
        for dataset in datasets:
            if min(dataset.weight or 0, dataset.repetitions) < 0:
                raise UserError(f"{dataset.name} has a negative weight or repetitions. Give 0 or more.")
            if dataset.is_crude:
                raise UserError(f"{dataset.path} has crude samples. Name a sample type in its dataset.yaml.")
            dataset.limit = limit
            limit = limit and limit - len(dataset.indexes)
        #: For each set of tags, the encoder's settings as short texts or digests.
        self.encoder_settings = {
            tags: _described(encoder, dataset.tags)
            for tags, dataset in {fingerprint(dataset.tags): dataset for dataset in datasets}.items()
        }
        self.members = [
            SampleEncoder(
                dataset, encoder, cache, fingerprint(self.encoder_settings[fingerprint(dataset.tags)])
            )
            for dataset in datasets
        ]
        self.lengths, self.totals = table_of(self.members, cache, measurers)

    def skip_problems(self, max_unusable: float = MAX_UNUSABLE) -> Iterator[str]:
        """A message for each dataset of which too much can't be used."""
        for member, totals in zip(self.members, self.totals, strict=True):
            counts = totals.counts
            unusable = {why: n for why, n in counts.skipped.items() if why not in self.encoder.wanted_drops}
            if problem := too_many_skips(
                member.dataset.name, unusable, counts.used + sum(counts.skipped.values()), max_unusable
            ):
                yield f"{problem} For example, {counts.examples[max(unusable, key=unusable.__getitem__)]}"

    def require_usable(self, max_unusable: float) -> None:
        for member, totals in zip(self.members, self.totals, strict=True):
            is_needed = member.dataset.weight is not None and not self.settings.one_pass
            if not totals.items and (is_needed or not len(self.lengths)):
                example = next(iter(totals.counts.examples.values()), "its subset is empty.")
                raise AllSkippedError(
                    f"{member.dataset.name}: every sample of the split {self.settings.split!r} was skipped: "
                    f"{totals.counts.skipped}. For example, {example}"
                )
        if not self.members:
            raise UserError(f"{self.source} gives every dataset a weight of 0. Raise one.")
        if problems := list(self.skip_problems(max_unusable)):
            raise UserError(
                "\n".join(problems)
                + "\nMend the data or the settings. To train on the rest, pass a larger share as "
                "max_unusable (or --max-unusable), up to 1."
            )

    def plan(self, epochs: int | None, batch_size: int = 1) -> Plan:
        settings, encoder = self.settings, self.encoder
        shares = [_share(totals, member) for member, totals in zip(self.members, self.totals, strict=True)]
        capacity = encoder.capacity if settings.pack and isinstance(encoder, PackingEncoder) else None
        one_kind_in = batch_size if len(set().union(*(totals.kinds for totals in self.totals))) > 1 else None
        maker = window_maker(
            self.lengths,
            shares,
            seed=None if settings.one_pass else settings.seed % 2**63,
            blend_by=settings.blend_by or "samples",
            capacity=capacity,
            least_packed_items=settings.packing_buffer_size,
            one_kind_in=one_kind_in,
        )
        digests = [totals.token_digest for totals in self.totals]
        key = fingerprint(
            ORDER_VERSION, digests, shares, dataclasses.astuple(settings), capacity, one_kind_in
        )

        def save_index(index: np.ndarray) -> None:
            path = self.cache.path("plans", key)
            if not path.exists() or path.stat().st_size < index.nbytes or stored is None:
                self.cache.write("plans", key, index.astype("<i8").tobytes())

        stored = self.cache.read("plans", key, bytes)
        index = np.frombuffer(stored, "<i8").reshape(-1, 2 + 2 * len(shares)) if stored else None
        return Plan(
            maker, epochs=epochs, first_epoch=settings.first_epoch, index=index, save_index=save_index
        )

    def run(self, plan: Plan, shape: StepShape, cost: Cost | None, group_by_cost: bool) -> "RunPlan":
        pads_to_longest = self.encoder.pads_to_longest and not self.settings.pack
        return RunPlan(self, Steps(plan, shape, cost, pads_to_longest, group_by_cost))

    def samples_of(self, rows: PlannedRows) -> list[PlannedSample]:
        samples = []
        for member, size in zip(rows.members.tolist(), rows.sizes, strict=True):
            dataset = self.members[member].dataset
            key = (dataset.parts(int(size["sample"])) or {}).get("__key__", "")
            samples.append(PlannedSample(dataset.name, key, int(size["tokens"]), int(size["trained_tokens"])))
        return samples

    def model_cost(self) -> Cost | None:
        return (
            CostModel.from_config(self.encoder.model_config())
            if isinstance(self.encoder, PackingEncoder)
            else None
        )


class RunPlan:
    """What each step of a run holds. Asking reads no more than the samples' keys."""

    def __init__(self, blend: MeasuredBlend, steps: Steps) -> None:
        self.blend, self.schedule = blend, steps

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


def too_many_skips(
    name: str, skipped: dict[str, int], samples: int, max_unusable: float = MAX_UNUSABLE
) -> str | None:
    count = sum(skipped.values())
    if count <= max(_ALWAYS_ALLOWED_SKIPS, max_unusable * samples):
        return None
    reasons = ", ".join(f"{number:,} {reason}" for reason, number in skipped.items())
    return f"{name}: {count:,} of {samples:,} samples can't be used ({reasons}), which is over {max_unusable:.0%}."


def _share(totals: Totals, member: SampleEncoder) -> Share:
    sums = {name: totals.sums[name] for name in ("width", "tokens", "trained_tokens")}
    return Share(
        totals.items,
        totals.counts.used,
        **sums,
        weight=member.dataset.weight,
        repetitions=member.dataset.repetitions,
    )


def _described(encoder: BaseEncoder, tags: object) -> dict[str, str]:
    """A short value stands as it is, so that a message can show it. A digest starts with #."""
    import tokenizers
    import transformers

    settings = encoder.length_settings(tags) | {
        "encoder class": [type(encoder)],
        "version of transformers or tokenizers": [transformers, tokenizers],
    }
    return {
        name: repr(value) if _is_short(value) else f"#{fingerprint(value)[:16]}"
        for name, value in settings.items()
    }


def _is_short(value: object) -> bool:
    if isinstance(value, tuple):
        return all(isinstance(part, int | float | None) for part in value)
    return isinstance(value, int | float | None) or (isinstance(value, str) and len(value) < 40)
