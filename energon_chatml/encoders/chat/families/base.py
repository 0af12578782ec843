"""What the chat encoder needs to know about a model's media, and the answers for a model without any."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch

from ....conversation import Media
from ....errors import DataError
from ....media.images import Picture
from ..example import MediaItem, Video


class Expansion(NamedTuple):
    #: The rendered text, with what the processor puts in place of each placeholder.
    text: str
    #: How many times each placeholder token that is left in `text` stands in the ids. Empty for once.
    repeats: tuple[int, ...] = ()
    #: Whatever `decode` needs to know of the text.
    context: str = ""


class ModelFamily:
    #: The token that the template renders for each kind of media that the model takes.
    placeholders: dict[Media, str]
    #: Whether the model has three position axes (M-RoPE).
    has_mrope = False
    #: Whether it has such positions, but only the model itself can compute them.
    needs_own_positions = False

    def __init__(self) -> None:
        self.placeholders = {}

    def length_settings(self) -> dict[str, Any]:
        """All that decides the media's tokens, by the names that users know."""
        return {}

    def patch_counts(self, media: list[MediaItem]) -> list[int]:
        """The patches of each image or group of frames that the vision tower attends over, for its cost."""
        return []

    def expand(self, text: str, media: list[MediaItem]) -> Expansion:
        """Work out the media's tokens from their headers."""
        raise NotImplementedError

    def decode(self, media: list[MediaItem], context: str) -> Any:
        raise NotImplementedError

    def positions(self, ids: np.ndarray, media: list[MediaItem]) -> np.ndarray:
        """[3, len(ids)], if `has_mrope`."""
        raise NotImplementedError

    def collate(self, decoded: list[Any]) -> dict[str, torch.Tensor]:
        """The media tensors of a batch. Every name is there, with no rows for a kind that is absent."""
        return {}

    def token_types(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        """The processor's other outputs that have a value for each token."""
        return {}

    def finish(self, tensors: dict[str, Any]) -> None:
        """Replace uint8 pixels by the processor's floats, on whichever device they are."""

    def is_placeholder(self, ids: np.ndarray) -> np.ndarray:
        """Which ids `Expansion.repeats` are for."""
        raise NotImplementedError

    def check_kinds(self, media: list[MediaItem]) -> None:
        for kind in map(kind_of, media):
            if kind not in self.placeholders:
                raise DataError(
                    "unsupported_media",
                    f"the sample has {kind.value} input, which this processor or its template lacks. "
                    "Pass the processor of a model that takes it, and not only its tokenizer.",
                )

    def check_placeholders(self, text: str, media: list[MediaItem]) -> None:
        for kind, count in Counter(map(kind_of, media)).items():
            if (rendered := text.count(self.placeholders[kind])) != count:
                raise DataError(
                    "template_refused",
                    f"the template renders {rendered} of the sample's {count} {kind.value}s. "
                    "Move them to a user turn.",
                )


def kind_of(item: MediaItem) -> Media:
    return (
        Media.IMAGE if isinstance(item, Picture) else Media.VIDEO if isinstance(item, Video) else Media.AUDIO
    )
