"""Comparing a fast family with the processor that it stands in for, on made-up media."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
import torch

from ....errors import DataError
from ....media.audio import Recording
from ....media.images import Picture
from ..example import MediaItem, Video
from ..templates.template import ChatTemplate
from . import processors
from .base import media_type_of
from .tuned import TunedFamily

if TYPE_CHECKING:
    from transformers import BatchFeature

_TOLERANCE = 1e-5


def find_difference(family: TunedFamily, template: ChatTemplate) -> str | None:
    """The first difference between the family's results and its processor's, in words, or None."""
    kinds = family.probe_kinds()
    for item in _small_media(family.takes_soundtracks):
        if media_type_of(item) in kinds:
            expected = _call(family, item, processors.content_of(family.processor, item))
            if name := _differing_tensor(_our_tensors(family, template, item), expected):
                return f"{name} differs for a made-up {media_type_of(item).value}"
    for item in _large_media():
        if media_type_of(item) in kinds and not _has_same_ids(family, template, item):
            return f"a large {media_type_of(item).value} gets other tokens"
    return None


def _small_media(with_soundtrack: bool) -> list[MediaItem]:
    rng = np.random.default_rng(0)

    def picture(height: int, width: int) -> Picture:
        return Picture.open(rng.integers(0, 256, (height, width, 3), np.uint8))

    clip = Recording(rng.uniform(-0.5, 0.5, (52_037, 1)).astype(np.float32), 16_000, 52_037)
    video = Video([picture(70, 101) for _ in range(5)], [1.25 * frame for frame in range(5)])
    media: list[MediaItem] = [picture(301, 457), picture(97, 40), video, clip]
    return [*media, dataclasses.replace(video, soundtrack=clip)] if with_soundtrack else media


def _large_media() -> list[MediaItem]:
    """These have a size and no pixels. They show whether the upper end of the pixel budget agrees."""
    return [Picture(b"", 5000, 4000), Video([Picture(b"", 1920, 1080)] * 8, list(range(8)))]


def _call(family: TunedFamily, item: MediaItem, content: processors.Content) -> "BatchFeature":
    prompt, arguments = family.probe_call(item)
    return processors.call_processor(family.processor, prompt, [item], [content], **arguments)


def _our_ids(family: TunedFamily, template: ChatTemplate, item: MediaItem) -> np.ndarray:
    expansion = family.expand(family.probe_call(item)[0], [item])
    ids = template.tokenizer.encode(expansion.text).astype(np.int64)
    repeats = np.ones(len(ids), np.int64)
    repeats[family.is_placeholder(ids)] = expansion.repeats
    return ids.repeat(repeats)[None]


def _our_tensors(
    family: TunedFamily, template: ChatTemplate, item: MediaItem
) -> dict[str, np.ndarray | torch.Tensor]:
    ids = _our_ids(family, template, item)
    tensors = family.collate([family.decode([item], "")])
    family.finish(tensors)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), **family.token_types(ids), **tensors}


def _has_same_ids(family: TunedFamily, template: ChatTemplate, item: MediaItem) -> bool:
    try:
        expected = _call(family, item, processors.blank_of(family.processor, item, shape_only=True))
    except DataError:  # this processor needs real pixels
        expected = _call(family, item, processors.blank_of(family.processor, item))
    return np.array_equal(_our_ids(family, template, item), expected["input_ids"])


def _differing_tensor(ours: dict[str, np.ndarray | torch.Tensor], expected: "BatchFeature") -> str | None:
    for name, value in expected.items():
        value = np.asarray(value)
        if name not in ours:
            if value.any():  # some tokenizers add token types that are all zero
                return name
            continue
        own = np.asarray(ours[name])
        if own.shape != value.shape:
            return name
        if not (np.array_equal(own, value) or np.allclose(own, value, rtol=0, atol=_TOLERANCE)):
            return name
    return None
