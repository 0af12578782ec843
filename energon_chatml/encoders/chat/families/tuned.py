"""The base of the fast families, which give a processor's results without calling it."""

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import torch

from ....conversation import Media
from ....errors import DataError
from ....media.audio import Recording
from ....media.images import Picture, PixelBudget
from ....media.nested import map_items
from ..example import MediaItem, Video
from ..templates.probing import any_of
from ..templates.template import ChatTemplate
from ..templates.token_sets import TokenSet
from . import processors
from .audio import AudioFeatures
from .base import Expansion, FamilyOptions, ModelFamily, media_type_of
from .mrope import Block, mrope_positions

if TYPE_CHECKING:
    from transformers import ProcessorMixin

_CACHED_SIZES = 1 << 14


class MediaTokens(NamedTuple):
    """What one image, video or clip becomes."""

    #: The text that replaces the placeholder. Each run of feature tokens is written as one token in it.
    text: str
    #: The length of each of those runs.
    runs: Sequence[int]
    #: The size of each group of patches that the tower attends over.
    patches: Sequence[int]
    #: Its blocks of M-RoPE positions.
    blocks: Sequence[Block] = ()


#: An image or a video, with the frames that `decode_pixels` made of it.
DecodedPixels = tuple[Picture | Video, list[np.ndarray]]
Visual = TypeVar("Visual", bound=Picture | Video)


class DecodedMedia(NamedTuple):
    """All the media of one sample."""

    pixels: list[DecodedPixels]
    audio_features: dict[str, torch.Tensor]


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

    def __init__(self, processor: "ProcessorMixin", template: ChatTemplate, options: FamilyOptions) -> None:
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
        self._image_tokens: dict[tuple[int, int, PixelBudget | None], MediaTokens] = {}

    def placeholder_of(self, kind: Media) -> str | None:
        return getattr(self.processor, f"{kind.value}_token", None)

    def feature_tokens(self) -> list[str]:
        """The tokens whose embeddings the model replaces by those of the media."""
        return [token for kind in Media if (token := self.placeholder_of(kind))]

    def image_tokens(self, picture: Picture) -> MediaTokens:
        """The result is cached by the picture's size and budget, so it may depend on nothing else."""
        raise NotImplementedError

    def video_tokens(self, video: Video) -> MediaTokens:
        raise NotImplementedError

    def audio_tokens(self, recording: Recording) -> MediaTokens:
        raise NotImplementedError

    def decode_pixels(self, item: Picture | Video) -> list[np.ndarray]:
        raise NotImplementedError

    def collate_pixels(self, decoded: list[DecodedPixels]) -> dict[str, torch.Tensor]:
        raise NotImplementedError

    def probe_kinds(self) -> list[Media]:
        """The kinds of media on which to compare the family with the processor."""
        return list(self.placeholders)

    def probe_call(self, item: MediaItem) -> tuple[str, dict[str, object]]:
        """The prompt and the further arguments with which to ask the processor about one item."""
        return self.placeholders[media_type_of(item)], {}

    def tokens(self, media: list[MediaItem]) -> list[MediaTokens]:
        return list(map(self._tokens, media))

    def length_settings(self) -> dict[str, object]:
        return {**super().length_settings(), **processors.describe(self.processor, self.parts)}

    def patch_counts(self, media: list[MediaItem]) -> list[int]:
        return [count for tokens in self.tokens(media) for count in tokens.patches]

    def expand(self, text: str, media: list[MediaItem]) -> Expansion:
        kinds = list(map(media_type_of, media))
        pieces = self._pattern.split(text)  # every second one is a placeholder
        rendered = list(map(self._kinds.get, pieces[1::2]))
        tokens = self.tokens(media)
        if rendered != kinds:
            if self.needs_media_order or len(rendered) != len(kinds):
                raise DataError(
                    "template_refused",
                    "the template renders the media in another order than the chat has them. Reorder them.",
                )
            # The template has grouped the media by kind. Those of one kind are still in their order.
            queues: dict[Media | None, list[MediaTokens]] = {kind: [] for kind in kinds}
            for kind, item_tokens in zip(kinds, tokens, strict=True):
                queues[kind].append(item_tokens)
            tokens = [queues[kind].pop(0) for kind in rendered]
        pieces[1::2] = [item.text for item in tokens]
        return Expansion("".join(pieces), tuple([run for item in tokens for run in item.runs]))

    def is_placeholder(self, ids: np.ndarray) -> np.ndarray:
        return self._is_feature(ids)

    def decode(self, media: list[MediaItem], context: str) -> DecodedMedia:
        def pixels_of(item: MediaItem) -> DecodedPixels | None:
            return None if isinstance(item, Recording) else (item, self.decode_pixels(item))

        pixels = [entry for entry in map_items(pixels_of, media, "media item") if entry]
        clips = self.recordings(media)
        return DecodedMedia(pixels, self.audio.extract(clips) if self.audio and clips else {})

    def collate(self, decoded: list[DecodedMedia]) -> dict[str, torch.Tensor]:
        tensors = self.collate_pixels([entry for sample in decoded for entry in sample.pixels])
        if self.audio:
            features = [sample.audio_features for sample in decoded if sample.audio_features]
            tensors.update(self.audio.collate(features))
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


def of_type(decoded: list[DecodedPixels], item_type: type[Visual]) -> tuple[list[Visual], list[np.ndarray]]:
    """The items of one type, and all their frames."""
    entries = [(item, frames) for item, frames in decoded if isinstance(item, item_type)]
    return [item for item, _ in entries], [frame for _, frames in entries for frame in frames]


def frames_of(item: Picture | Video) -> list[Picture]:
    return item.frames if isinstance(item, Video) else [item]


def decode_frames(item: Picture | Video, decode: Callable[[Picture], np.ndarray]) -> list[np.ndarray]:
    return map_items(decode, item.frames, "frame") if isinstance(item, Video) else [decode(item)]


def in_whole_steps(frames: list[np.ndarray], step_frames: int) -> list[np.ndarray]:
    """The frames, with the last one repeated until their number is a multiple of `step_frames`."""
    return frames + frames[-1:] * (-len(frames) % step_frames)


def unfit(picture: Picture, error: Exception) -> DataError:
    """The error for an image whose size the processor's own rule refuses."""
    return DataError(
        "too_narrow",
        f"the image is {picture.width}×{picture.height}, which the model can't take ({error}). Crop it.",
    )


def _renders(template: ChatTemplate, kind: Media, token: str) -> bool:
    """Without a template only documents hold media, and they may hold any kind."""
    return not template.has_chats or token in processors.render_placeholder(template, kind)
