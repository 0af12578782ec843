"""The second half of the chat encoder's work: decoding an item's media, and laying out a batch."""

import dataclasses
from typing import cast

import numpy as np

from ...conversation import Media
from ...errors import UserError
from ...media.images import Picture
from ..batches import SampleBatch
from .chats import ChatTokenizer
from .families import ModelFamily
from .layouts import Layout
from .layouts.answers import collate_answers
from .layouts.rows import Geometry, Rows
from .sequences import ChatItem, Pair, TokenSequence, stable_id
from .transforms import Augment, augmented

_DUMMY_SHAPE = (56, 56, 3)


@dataclasses.dataclass
class Collator:
    family: ModelFamily
    layout: Layout
    geometry: Geometry
    task: str
    augment: Augment | None
    #: The sequence that is added to a batch without an image, under `dummy_image=True`.
    dummy: TokenSequence | None = None

    @property
    def capacity(self) -> int:
        """The cells of a row that samples may take. Every row keeps room for the dummy."""
        return self.geometry.seq_length - (self.geometry.padded_length(self.dummy) if self.dummy else 0)

    def add_dummy_image(self, chats: ChatTokenizer) -> None:
        if Media.IMAGE not in self.family.placeholders:
            raise UserError("dummy_image needs a processor that takes images.")
        self.dummy = chats.untrained_image(Picture.open(np.zeros(_DUMMY_SHAPE, np.uint8)))
        self.dummy.decoded = self._decode_media(self.dummy, None)

    def decode(self, item: ChatItem, seed: int | None) -> ChatItem:
        """A copy of the item with its media decoded. The two answers of a pair share them."""
        first = item.sequences[0]
        if not first.media and first.label is None:
            return item
        decoded = self._decode_media(first, seed)
        pair_id = first.pair_id if first.label is None else stable_id(item)
        sequences = [dataclasses.replace(one, decoded=decoded, pair_id=pair_id) for one in item.sequences]
        if isinstance(item, Pair):
            return dataclasses.replace(item, chosen=sequences[0], rejected=sequences[1])
        return sequences[0]

    def collate(self, rows: list[list[ChatItem]], *, packed: bool) -> SampleBatch:
        def arranged(rows: list[list[TokenSequence]]) -> Rows:
            if self.dummy and not _has_image(rows):
                rows = [[*rows[0], self.dummy], *rows[1:]]
            return Rows(*self.layout.arrange(rows, self.geometry, packed), self.geometry, self.family)

        batch: SampleBatch
        if self.task == "sft":  # which makes no pairs
            batch = self.layout.batch(arranged(cast(list[list[TokenSequence]], rows)), packed)
        else:
            max_tokens = self.capacity + self.geometry.shift
            batch = collate_answers(rows, arranged, self.layout, max_tokens, self.task, packed=packed)
        batch.sample_keys = [item.__key__ for row in rows for item in row]
        return batch

    def _decode_media(self, sequence: TokenSequence, seed: int | None) -> list[object]:
        media, context = sequence.media, sequence.media_context
        if not media:
            return []
        if self.augment and seed is not None:
            media = augmented(media, self.augment, seed)
        if isinstance(context, str):
            return [self.family.decode(media, context)]
        # A document's media were measured one at a time, so they must be decoded so too: some processors
        # give each of several images fewer tokens than one alone.
        return [self.family.decode([item], own) for item, own in zip(media, context, strict=True)]


def _has_image(rows: list[list[TokenSequence]]) -> bool:
    return any(isinstance(item, Picture) for row in rows for sequence in row for item in sequence.media)
