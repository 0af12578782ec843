"""What the chat encoder makes of a sample: token sequences, alone or as a preference pair."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np
import xxhash

from ..items import Item
from .example import MediaItem, encoded_bytes, sources_of


@dataclass(kw_only=True, slots=True)
class TokenSequence(Item):
    """The one encoded form, which every layout starts from. Nothing in it is shifted yet."""

    ids: np.ndarray
    #: Which of the ids are targets.
    trained: np.ndarray
    #: How much each target counts, as float32. None if each counts 1.
    weights: np.ndarray | None = None
    media: list[MediaItem] = field(default_factory=list)
    #: What the family's `decode` needs beside the media. A document has one entry for each of its media.
    media_context: str | list[str] = ""
    #: What each call of `decode` gave, once the sequence has its place in a batch.
    decoded: Sequence[object] = ()
    #: Whether the answer is a good or chosen one. None under task="sft".
    label: bool | None = None
    #: The item's `stable_id`, once it is decoded. It stays -1 under task="sft".
    pair_id: int = -1
    #: A judged answer as it was before truncation. More of it may fit after another prompt, for KTO.
    uncut: "TokenSequence | None" = None

    @property
    def sequences(self) -> tuple["TokenSequence", ...]:
        return (self,)

    @property
    def media_bytes(self) -> int:
        return encoded_bytes(self.media)

    def cut(self, length: int) -> None:
        self.ids, self.trained = self.ids[:length], self.trained[:length]
        if self.weights is not None:
            self.weights = self.weights[:length]

    def to_bytes(self) -> bytes:
        """The sequence for the cache. It must have no media and no label, since those are not stored."""
        weights = None if self.weights is None else self.weights.tobytes()
        trained = np.packbits(self.trained).tobytes()
        return msgspec.msgpack.encode([self.ids.tobytes(), trained, weights, self.notes])

    @classmethod
    def from_bytes(cls, data: bytes) -> "TokenSequence":
        ids, trained, weights, notes = msgspec.msgpack.decode(data)
        ids = np.frombuffer(ids, np.uint32)
        return cls(
            ids=ids,
            trained=np.unpackbits(np.frombuffer(trained, np.uint8), count=len(ids)).view(bool),
            weights=None if weights is None else np.frombuffer(weights, np.float32),
            notes=tuple(map(tuple, notes)),
        )


@dataclass(kw_only=True, slots=True)
class Pair(Item):
    """Two answers to one prompt, with the same media. They always share a batch."""

    chosen: TokenSequence
    rejected: TokenSequence

    @property
    def sequences(self) -> tuple[TokenSequence, ...]:
        return self.chosen, self.rejected

    @property
    def media_bytes(self) -> int:
        return self.chosen.media_bytes


ChatItem = TokenSequence | Pair


def stable_id(item: ChatItem) -> int:
    """A 63-bit hash of the item's tokens and stored media, under which a reference score can be kept."""
    digest = xxhash.xxh3_64()
    for sequence in item.sequences:
        digest.update(sequence.ids.tobytes() + sequence.trained.tobytes())
    for source in sources_of(item.sequences[0].media):
        digest.update(source if isinstance(source, bytes) else source.tobytes())
    return digest.intdigest() >> 1
