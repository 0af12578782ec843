"""Packing under stock Energon, whose workers each choose packs from a buffer of their own."""

from collections.abc import Sequence
from dataclasses import dataclass

from megatron.energon import MapDataset, SavableDataset, WorkerConfig, stateless

from .._energon.names import SkipSample
from ..planning.subset_sum import fullest_subset
from .base import BaseEncoder
from .batches import SampleBatch
from .items import Item

# Larger media leave the packing buffer and are read again when needed, which costs little beside decoding.
_MAX_BUFFERED_MEDIA_BYTES = 96 << 10


@dataclass(kw_only=True, slots=True)
class _Pack(Item):
    items: list[Item]


@dataclass(kw_only=True, slots=True)
class _SetAside(Item):
    """Holds the place of an item with large media."""

    width: int
    item_key: object


class PackingEncoder(BaseEncoder):
    """An encoder whose items are token sequences, of which several can share a row."""

    #: The cells of a row that items may take. Every item's width is a multiple of `width_step`.
    capacity: int
    width_step = 1

    def check_can_pack(self) -> None:
        """Raise a `UserError` if packing would be wrong."""

    def build_encode_sample(self, dataset: SavableDataset, *, worker_config: WorkerConfig) -> SavableDataset:
        self._encoded = super().build_encode_sample(dataset, worker_config=worker_config)
        if not self._packing:
            return self._encoded
        return MapDataset(self._encoded, self._set_aside, stateless_map_fn=True, worker_config=worker_config)

    def select_samples_to_pack(self, samples: list[Item]) -> list[list[Item]]:
        widths = [item.width if isinstance(item, _SetAside) else self.size_of(item).width for item in samples]
        packs = pack([width // self.width_step for width in widths], self.capacity // self.width_step)
        return [[samples[index] for index in indexes] for indexes in packs]

    @stateless
    def postencode_sample(self, item: Item) -> Item:
        if isinstance(item, _SetAside):
            place_holder, item = item, self._encoded.restore_sample(item.item_key)
            item.__restore_key__ = place_holder.__restore_key__
        return super().postencode_sample(item)

    @stateless
    def pack_selected_samples(self, samples: list[Item]) -> Item:
        if not samples:  # each failed to decode, and has been counted
            raise SkipSample
        return _Pack(items=samples)

    @stateless
    def batch(self, items: list[Item]) -> SampleBatch:
        rows = [list(item.items) if isinstance(item, _Pack) else [item] for item in items]
        return self._stock_batch(rows, packed=self._packing or any(isinstance(item, _Pack) for item in items))

    def _set_aside(self, item: Item) -> Item:
        if item.media_bytes <= _MAX_BUFFERED_MEDIA_BYTES:
            return item
        key = item.__restore_key__
        return _SetAside(
            __key__=item.__key__, __restore_key__=key, width=self.size_of(item).width, item_key=key
        )


def pack(widths: Sequence[int], capacity: int) -> list[list[int]]:
    """Groups of indexes into `widths`, each summing to at most `capacity`. Every index is used once.

    A pack starts with the longest item left, and the rest is a subset sum over the next items that fit, in
    order of arrival. That fills packs where best-fit leaves gaps (items of like size), and keeps them mixed.
    """
    waiting = dict(enumerate(widths))
    packs = []
    for first in sorted(waiting, key=lambda index: -widths[index]):
        if first in waiting:
            room = capacity - waiting.pop(first)
            others = fullest_subset(waiting.items(), room)
            for index in others:
                del waiting[index]
            packs.append([first, *others])
    packs.sort()  # by the arrival of the first item, so that training doesn't see long packs first
    return packs
