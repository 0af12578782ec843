"""A split's datasets with the lengths of all their samples, and the rule for how many may be skipped."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from .._energon.blends import DataSource, open_blend
from .._energon.datasets import Dataset
from .._energon.names import Tags
from ..encoders.base import BaseEncoder, require_choice
from ..encoders.batches import PlannedSample
from ..encoders.packing import PackingEncoder
from ..errors import AllSkippedError, UserError
from ..flavors.parts import HeaderDecoder
from ..planning.blends import BLEND_UNITS
from ..planning.rows import PlannedRows
from .cache import Cache
from .fingerprints import fingerprint
from .samples import SampleEncoder
from .table import Measurers, table_of

MAX_UNUSABLE = 0.05
_ALWAYS_ALLOWED_SKIPS = 20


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
    """Building one measures whatever isn't cached. `limit` takes only so many of the first samples."""

    def __init__(
        self,
        source: DataSource,
        encoder: BaseEncoder,
        settings: OrderSettings,
        cache: Cache,
        measurers: Measurers,
        limit: int | None = None,
    ) -> None:
        datasets, weight_unit = open_blend(source, settings.split, HeaderDecoder())
        blend_by, pack = settings.blend_by or weight_unit, settings.pack or encoder.always_packs
        require_choice("blend_by", blend_by, BLEND_UNITS)
        if blend_by != "samples" and not isinstance(encoder, PackingEncoder):
            raise UserError(f"blend_by is {blend_by!r}, but {type(encoder).__name__} can count only samples.")
        self.source, self.cache = source, cache
        self.settings = dataclasses.replace(settings, blend_by=blend_by, pack=pack)
        self.encoder = encoder.for_rows(packed=pack)

        #: For each set of tags in the blend, the encoder's settings as short texts or digests.
        self.encoder_settings: dict[str, dict[str, str]] = {}
        self.members: list[SampleEncoder] = []
        for dataset in filter(self._is_drawn, datasets):
            dataset.limit = limit
            limit = limit and limit - len(dataset.indexes)
            if (tags := fingerprint(dataset.tags)) not in self.encoder_settings:
                self.encoder_settings[tags] = _described(self.encoder, dataset.tags)
            settings_key = fingerprint(self.encoder_settings[tags])
            self.members.append(SampleEncoder(dataset, self.encoder, cache, settings_key))
        if not self.members:
            raise UserError(f"{source} gives every dataset a weight of 0. Raise one.")
        self.lengths, self.totals = table_of(self.members, cache, measurers)

    def skip_problems(self, max_unusable: float = MAX_UNUSABLE) -> Iterator[str]:
        """A message for each dataset of which too much can't be used."""
        for member, totals in zip(self.members, self.totals, strict=True):
            skipped = totals.counts.skipped
            unusable = {
                reason: skipped[reason] for reason in sorted(skipped.keys() - self.encoder.wanted_drops)
            }
            count, samples = sum(unusable.values()), totals.counts.used + sum(skipped.values())
            if count > max(_ALWAYS_ALLOWED_SKIPS, max_unusable * samples):
                reasons = ", ".join(f"{number:,} {reason}" for reason, number in unusable.items())
                example = totals.counts.examples[max(unusable, key=unusable.__getitem__)]
                yield (
                    f"{member.dataset.name}: {count:,} of {samples:,} samples can't be used ({reasons}), "
                    f"which is over {max_unusable:.0%}. For example, {example}"
                )

    def require_usable(self, max_unusable: float) -> None:
        for member, totals in zip(self.members, self.totals, strict=True):
            has_weight = member.dataset.weight is not None and not self.settings.one_pass
            if not totals.items and (has_weight or not len(self.lengths)):
                example = next(iter(totals.counts.examples.values()), "its subset is empty.")
                raise AllSkippedError(
                    f"{member.dataset.name}: every sample of the split {self.settings.split!r} was skipped: "
                    f"{totals.counts.skipped}. For example, {example}"
                )
        if problems := list(self.skip_problems(max_unusable)):
            remedy = (
                "Mend the data or the settings. To train on the rest, pass a larger share as max_unusable "
                "(or --max-unusable), up to 1."
            )
            raise UserError("\n".join([*problems, remedy]))

    def samples_of(self, rows: PlannedRows) -> list[PlannedSample]:
        """The cache has no keys, so these are read from the shards."""
        samples = []
        for member, size in zip(rows.members.tolist(), rows.sizes, strict=True):
            dataset = self.members[member].dataset
            key = (dataset.parts(int(size["sample"])) or {}).get("__key__", "")
            samples.append(PlannedSample(dataset.name, key, int(size["tokens"]), int(size["trained_tokens"])))
        return samples

    def _is_drawn(self, dataset: Dataset) -> bool:
        if min(dataset.weight or 0, dataset.repetitions) < 0:
            raise UserError(f"{dataset.name} has a negative weight or repetitions. Give 0 or more.")
        if dataset.is_crude:
            raise UserError(f"{dataset.path} has crude samples. Name a sample type in its dataset.yaml.")
        return self.settings.one_pass or 0 not in (dataset.weight, dataset.repetitions)


def _described(encoder: BaseEncoder, tags: Tags) -> dict[str, str]:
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
        return bool(value) and all(isinstance(part, int | float | None) for part in value)
    return isinstance(value, int | float | None) or (isinstance(value, str) and len(value) < 40)
