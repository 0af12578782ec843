"""Making a rank's batches from the plan: read, encode, check against the plan, decode and collate."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from .._energon.tar_files import StoredSample
from ..encoders.batches import PlannedSample, SampleBatch
from ..encoders.items import Item
from ..errors import DataError, UserError
from ..planning.rows import PlannedRows
from ..planning.shuffling import hashed
from .run import RunPlan
from .samples import SampleEncoder, checksum, fetched_ahead

_BYTES_ENCODED_AHEAD = 1 << 20


class _Slot(NamedTuple):
    """An item's place in a batch."""

    samples: SampleEncoder
    sample: int
    piece: int
    is_frozen: bool
    checksum: int
    #: Its planned width, tokens and trained tokens.
    lengths: tuple[int, int, int]
    seed: int | None


class _PlannedBatch(NamedTuple):
    rows: list[list[_Slot]]
    step_trained_tokens: int


class BatchMaker:
    def __init__(self, run: RunPlan, rank: int) -> None:
        self._run, self._rank, self._encoder = run, rank, run.blend.encoder
        settings = run.blend.settings
        self._seed = settings.seed % 2**63 if settings.split == "train" and not settings.one_pass else None

    def batches(self, first: int, stride: int) -> Iterator[SampleBatch]:
        """This rank's batch number `first`, counted from step 0, and every `stride`-th after it."""
        planned, ahead = itertools.tee(self._planned(first, stride))
        wanted = (
            None if slot.is_frozen else (slot.samples.dataset, slot.sample)
            for batch in ahead
            for row in batch.rows
            for slot in row
        )
        stored = fetched_ahead(wanted, [member.dataset for member in self._run.blend.members])
        for batch in planned:
            yield self._make(batch, stored)

    def _planned(self, first: int, stride: int) -> Iterator[_PlannedBatch]:
        steps = self._run.schedule
        micro_batches, step_count = steps.shape.micro_batches, steps.count()
        numbers = (
            itertools.count(first, stride)
            if step_count is None
            else range(first, step_count * micro_batches, stride)
        )
        for step, in_step in itertools.groupby(numbers, lambda number: number // micro_batches):
            rows = steps.rows(step)
            own, trained = steps.batches(rows)[self._rank], int(rows.sizes["trained_tokens"].sum(dtype=int))
            for number in in_step:
                yield _PlannedBatch(self._slots(rows.select(own[number % micro_batches])), trained)

    def _slots(self, rows: PlannedRows) -> list[list[_Slot]]:
        members = [self._run.blend.members[member] for member in rows.members.tolist()]
        seeds = (
            [None] * len(members)
            if self._seed is None
            else hashed(self._seed, rows.members, rows.draws).tolist()
        )
        places = (rows.sizes[name].tolist() for name in ("sample", "piece", "is_frozen", "checksum"))
        lengths = zip(
            *(rows.sizes[name].tolist() for name in ("width", "tokens", "trained_tokens")), strict=True
        )
        slots = list(map(_Slot, members, *places, lengths, seeds))
        return [slots[row.start : row.stop] for row in rows.row_ranges()]

    def _make(self, planned: _PlannedBatch, stored: Iterator[StoredSample | None]) -> SampleBatch:
        items = self._items([slot for slots in planned.rows for slot in slots], stored)
        rows: list[list[Item]] = [[] for _ in range(self._run.schedule.shape.batch_size)]
        samples = []
        for row, slots in zip(rows, planned.rows, strict=False):
            for slot, item in zip(slots, items, strict=False):
                if (decoded := self._encoder.decoded(item, slot.seed)) is not None:
                    row.append(decoded)
                    samples.append(PlannedSample(slot.samples.dataset.name, item.__key__, *slot.lengths[1:]))
        batch = self._encoder.collate(rows, packed=self._run.blend.settings.pack)
        batch.samples, batch.step_trained_tokens = samples, planned.step_trained_tokens
        return batch

    def _items(self, slots: list[_Slot], stored: Iterator[StoredSample | None]) -> Iterator[Item]:
        """Encodes several samples before any is decoded, since pixels push the tokenizer out of the cache.

        Large samples go one by one instead, so that each can use the memory of the one before.
        """
        encoded, size = [], 0
        for slot, data in zip(slots, stored, strict=False):
            encoded.append(self._planned_item(slot, data))
            size += len(data or b"")
            if size > _BYTES_ENCODED_AHEAD:
                yield from encoded
                encoded, size = [], 0
        yield from encoded

    def _planned_item(self, slot: _Slot, data: StoredSample | None) -> Item:
        item = slot.samples.thaw(slot.sample, slot.piece) if slot.is_frozen else None
        if item is None:
            try:
                items = slot.samples.items(slot.samples.sample(slot.sample, data))
            except DataError as error:
                raise self._not_as_planned(slot, f"is now unusable ({error})") from None
            if slot.piece >= len(items):
                raise self._not_as_planned(slot, f"now gives {len(items)} sequences")
            slot.samples.freeze(slot.sample, items)
            item = items[slot.piece]
        if (size := self._encoder.size_of(item))[:3] != slot.lengths:
            now = f"now has {size.tokens:,}, {size.trained_tokens:,} of them trained"
            raise self._not_as_planned(slot, f"({item.origin.place}) {now}")
        if data is not None and checksum(data) != slot.checksum:
            raise self._not_as_planned(slot, f"({item.origin.place}) now has other content")
        return item

    def _not_as_planned(self, slot: _Slot, difference: str) -> UserError:
        _, tokens, trained_tokens = slot.lengths
        return UserError(
            f"Sample {slot.sample + 1:,} of {slot.samples.dataset.path} was planned with {tokens:,} tokens, "
            f"{trained_tokens:,} of them trained, but {difference}. The dataset has changed since the run "
            "was planned, or a transform doesn't give the same result each time. Put the data back, or start "
            f"a new run. If neither is so, delete the cache, {self._run.blend.cache.folder}."
        )
