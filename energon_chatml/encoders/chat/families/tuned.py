"""The base of the fast families, which give a processor's results without calling it."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ....conversation import Media
from ....errors import DataError, UserError
from ....media.audio import Recording
from ....media.images import Picture
from ....media.nested import map_items
from ..example import MediaItem, Video
from ..templates.probing import any_of
from ..templates.template import ChatTemplate
from ..templates.token_sets import TokenSet
from . import processors
from .audio import AudioFeatures
from .base import Expansion, FamilyOptions, ModelFamily, kind_of
from .mrope import Block, mrope_positions

_CACHED_SIZES = 1 << 14


class MediaTokens(NamedTuple):
    """What one image, video or clip becomes."""

    #: Takes the place of the placeholder. Each run of feature tokens is written as one token.
    text: str
    #: The length of each of those runs.
    runs: Sequence[int]
    #: The size of each group of patches that the tower attends over.
    patches: Sequence[int]
    #: Its blocks of M-RoPE positions.
    blocks: Sequence[Block] = ()


#: An image or a video, with what `decode_pixels` made of it.
Decoded = tuple[Any, list[np.ndarray]]


class TunedFamily(ModelFamily):
    """A subclass says what tokens an item becomes, how it is decoded, and how the pixels are laid out.

    Its results are compared with the processor's when the encoder is built.
    """

    #: The processor classes that it serves, with their subclasses. They are named, as not every release of
    #: transformers has them.
    processor_names: tuple[str, ...] = ()
    #: Tokens around media that the processor has no attribute for.
    marker_tokens: tuple[str, ...] = ()
    #: Whether the tensors or positions are wrong if the template moves one kind of media before another.
    needs_media_order = True
    audio: AudioFeatures | None = None

    def __init__(self, processor: Any, template: ChatTemplate, options: FamilyOptions) -> None:
        super().__init__(processor, template, options)
        known = {kind: token for kind in Media if (token := self.placeholder_of(kind))}
        #: The image and the video processor, with the settings that are in effect.
        self.parts = processors.configured_parts(processor, known)
        self.placeholders = {
            kind: token
            for kind, token in known.items()
            if (kind in self.parts or kind is Media.AUDIO) and _renders(template, kind, token)
        }
        self._kinds = {token: kind for kind, token in self.placeholders.items()}
        self._pattern = re.compile(f"({any_of(known.values()).pattern})")
        self._is_feature = TokenSet(self.ids_of(*self.feature_tokens()))
        visual_tokens = [token for kind, token in self.placeholders.items() if kind is not Media.AUDIO]
        self._is_visual = TokenSet(self.ids_of(*visual_tokens))
        self._image_tokens: dict[Any, MediaTokens] = {}

    def placeholder_of(self, kind: Media) -> str | None:
        return getattr(self.processor, f"{kind.value}_token", None)

    def feature_tokens(self) -> list[str]:
        """The tokens whose embeddings the model replaces by those of the media."""
        return [token for kind in Media if (token := self.placeholder_of(kind))]

    def image_tokens(self, picture: Picture) -> MediaTokens:
        """It may depend only on the picture's size and budget."""
        raise NotImplementedError

    def video_tokens(self, video: Video) -> MediaTokens:
        raise NotImplementedError

    def audio_tokens(self, recording: Recording) -> MediaTokens:
        raise NotImplementedError

    def decode_pixels(self, item: Picture | Video) -> list[np.ndarray]:
        raise NotImplementedError

    def collate_pixels(self, decoded: list[Decoded]) -> dict[str, torch.Tensor]:
        raise NotImplementedError

    def probe_kinds(self) -> list[Media]:
        """The kinds of media on which to compare the family with the processor."""
        return list(self.placeholders)

    def probe_call(self, item: MediaItem) -> tuple[str, dict[str, Any]]:
        """The prompt and the further arguments with which to ask the processor about one item."""
        return self.placeholders[kind_of(item)], {}

    def tokens(self, media: list[MediaItem]) -> list[MediaTokens]:
        return list(map(self._tokens, media))

    def length_settings(self) -> dict[str, Any]:
        return {**super().length_settings(), **processors.describe(self.processor, self.parts)}

    def patch_counts(self, media: list[MediaItem]) -> list[int]:
        return [count for tokens in self.tokens(media) for count in tokens.patches]

    def expand(self, text: str, media: list[MediaItem]) -> Expansion:
        kinds = list(map(kind_of, media))
        pieces = self._pattern.split(text)  # every second one is a placeholder
        rendered = list(map(self._kinds.get, pieces[1::2]))
        tokens = self.tokens(media)
        if rendered != kinds:
            if self.needs_media_order or len(rendered) != len(kinds):
                raise DataError(
                    "template_refused",
                    "the template renders the media in another order than the chat has them. Reorder them.",
                )
            queues = {kind: [n for n in range(len(kinds)) if kinds[n] is kind] for kind in set(kinds)}
            tokens = [tokens[queues[kind].pop(0)] for kind in rendered if kind]
        pieces[1::2] = [item.text for item in tokens]
        return Expansion("".join(pieces), tuple([run for item in tokens for run in item.runs]))

    def is_placeholder(self, ids: np.ndarray) -> np.ndarray:
        return self._is_feature(ids)

    def decode(self, media: list[MediaItem], context: str) -> tuple[list[Decoded], dict[str, torch.Tensor]]:
        def decoded(item: MediaItem) -> Decoded:
            return item, [] if isinstance(item, Recording) else self.decode_pixels(item)

        pixels = [entry for entry in map_items(decoded, media, "media item") if entry[1]]
        clips = self.recordings(media)
        return pixels, self.audio.extract(clips) if self.audio and clips else {}

    def collate(self, decoded: list[Any]) -> dict[str, torch.Tensor]:
        tensors = self.collate_pixels([entry for pixels, _ in decoded for entry in pixels])
        if self.audio:
            tensors.update(self.audio.collate([features for _, features in decoded if features]))
        return tensors

    def positions(self, ids: np.ndarray, media: list[MediaItem]) -> np.ndarray:
        blocks = [block for tokens in self.tokens(media) for block in tokens.blocks]
        return mrope_positions(self._is_visual(ids), blocks, self.position_dtype)

    def recordings(self, media: list[MediaItem]) -> list[Recording]:
        """The clips that the model hears, in the order of their tokens."""
        clips = (
            item.soundtrack if isinstance(item, Video) and self.takes_soundtracks else item for item in media
        )
        return [clip for clip in clips if isinstance(clip, Recording)]

    def ids_of(self, *tokens: str) -> list[int]:
        return self.processor.tokenizer.convert_tokens_to_ids(list(tokens))

    def _tokens(self, item: MediaItem) -> MediaTokens:
        if isinstance(item, Video):
            return self.video_tokens(item)
        if isinstance(item, Recording):
            return self.audio_tokens(item)
        key = item.width, item.height, item.budget
        if (tokens := self._image_tokens.get(key)) is None:
            if len(self._image_tokens) == _CACHED_SIZES:
                self._image_tokens.clear()
            tokens = self._image_tokens[key] = self.image_tokens(item)
        return tokens


def of_type(decoded: list[Decoded], item_type: type) -> tuple[list[Any], list[np.ndarray]]:
    """The items of one type, and all their frames."""
    entries = [entry for entry in decoded if isinstance(entry[0], item_type)]
    return [item for item, _ in entries], [frame for _, frames in entries for frame in frames]


def frames_of(item: Picture | Video) -> list[Picture]:
    return item.frames if isinstance(item, Video) else [item]


def decode_frames(item: Picture | Video, decode: Callable[[Picture], np.ndarray]) -> list[np.ndarray]:
    return map_items(decode, item.frames, "frame") if isinstance(item, Video) else [decode(item)]


def unfit(picture: Picture, error: Exception) -> DataError:
    """For a size that the processor's own rule has no answer to."""
    return DataError(
        "too_narrow",
        f"the image is {picture.width}×{picture.height}, which the model can't take ({error}). Crop it.",
    )


def _renders(template: ChatTemplate, kind: Media, token: str) -> bool:
    try:
        return token in processors.render_placeholder(template, kind)
    except UserError:  # there is no template, so only documents can hold media
        return True
