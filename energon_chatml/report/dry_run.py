"""A pass through the real encoder and loader that counts tokens and decodes nothing."""

import io
import itertools
import os
from collections import Counter
from collections.abc import Collection
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from megatron.energon import LimitDataset
from tqdm import tqdm

from ..encoders.chat.encoder import ChatMLTaskEncoder
from ..encoders.chat.sequences import Sequence
from ..errors import DataError, UserError
from ..loading.loader import build_data_loader
from ..loading.plan import AllSkippedError

_FIRST_PACKS = 6
_KEPT = ("truncated", "partly_rendered")  # the counts of samples that are still trained on


@dataclass(frozen=True)
class Segment:
    key: str
    tokens: int
    media_tokens: int
    trained_tokens: int


class Bin(NamedTuple):
    first: int
    last: int
    count: int  # type: ignore[assignment]


class CountingEncoder(ChatMLTaskEncoder):
    """Its batches are lists of packs, and a pack is a list of `Segment`s."""

    #: Samples that `check` found not to decode, by dataset, shard and key.
    undecodable: Collection[tuple[str, str | None, str | None]] = ()
    limit: int | None = None

    def __init__(self, processor: Any, **settings: Any) -> None:
        super().__init__(processor, **settings)
        self._start_counting(quiet=True)

    def measure(self, sample: Any) -> list[Sequence]:
        source = sample.__sources__[0]
        is_damaged = (str(source.dataset_path), source.shard_name, sample.__key__) in self.undecodable
        # Only the damaged keep their media, so they fail to decode after packing, just as in training.
        try:
            sequences = super().measure(sample)
        except UserError as error:  # one that would stop training is reported here like a skip
            raise (
                error if isinstance(error, DataError) else DataError("unusable_tokenizer", str(error))
            ) from None
        return sequences if is_damaged else [replace(sequence, media=[]) for sequence in sequences]

    def collate(self, items: list[Any]) -> list[list[Segment]]:
        return [[self.segment(sequence) for sequence in pack.sequences] for pack in items]

    def segment(self, sequence: Sequence) -> Segment:
        inputs = sequence.ids[:-1]
        return Segment(
            sequence.__key__, len(inputs), int(self.is_media(inputs).sum()), int(sequence.trained[1:].sum())
        )

    def is_media(self, ids: np.ndarray) -> np.ndarray:
        return np.isin(ids, list(self.template.media_tokens.values()))

    def build_encode_sample(self, dataset: Any, *, worker_config: Any) -> Any:
        if self.limit is not None:
            dataset = LimitDataset(dataset, length=self.limit, worker_config=worker_config)
        return super().build_encode_sample(dataset, worker_config=worker_config)


@dataclass
class DryRun:
    seq_length: int
    packs: int = 0
    tokens: int = 0
    media_tokens: int = 0
    trained_tokens: int = 0
    lengths: Counter[int] = field(default_factory=Counter)
    #: Truncations and skips, by reason.
    counts: dict[str, int] = field(default_factory=dict)
    first_packs: list[list[Segment]] = field(default_factory=list)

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

    @property
    def skipped(self) -> dict[str, int]:
        return {reason: count for reason, count in self.counts.items() if reason not in _KEPT}

    def as_json(self) -> dict[str, Any]:
        return {
            "seq_length": self.seq_length,
            "sequences": self.lengths.total(),
            "text_tokens": self.tokens - self.media_tokens,
            "media_tokens": self.media_tokens,
            "trained_tokens": self.trained_tokens,
            "packs": self.packs,
            "fill": self.fill,
            "changed": {reason: count for reason, count in self.counts.items() if reason in _KEPT},
            "skipped": self.skipped,
            "histogram": [one._asdict() for one in self.histogram()],
        }


def dry_run(path: str | os.PathLike[str], encoder: CountingEncoder, *, split: str, workers: int) -> DryRun:
    """One packed pass, as `build_data_loader(..., pack=True, one_pass=True)` makes it with `workers`."""
    result = DryRun(encoder.geometry.seq_length)
    loader = build_data_loader(
        path,
        encoder,
        batch_size=16,
        split=split,
        pack=True,
        one_pass=True,
        num_workers=workers,
        rank=0,
        world_size=1,
    )
    # Energon draws a bar for its packing buffer on stderr, terminal or not.
    with (
        suppress(AllSkippedError),
        tqdm(unit=" packs", disable=None, leave=False) as bar,
        redirect_stderr(io.StringIO()),
    ):
        for packs in loader:
            bar.update(len(packs))
            result.packs += len(packs)
            result.first_packs += packs[: _FIRST_PACKS - len(result.first_packs)]
            for segment in itertools.chain(*packs):
                result.tokens += segment.tokens
                result.media_tokens += segment.media_tokens
                result.trained_tokens += segment.trained_tokens
                result.lengths[segment.tokens] += 1
    result.counts = encoder.counts
    return result
