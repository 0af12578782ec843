"""The task encoder for CLIP-style training and retrieval."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from megatron.energon import CaptioningSample, Sample
from PIL import Image

from .._energon.names import Tags
from ..conversation.values import as_text
from ..errors import DataError, UserError
from ..flavors import CaptionedImageSample
from ..media.images import MAX_PIXELS, Picture
from ..media.specs import as_picture
from .base import BaseEncoder, require_choice, require_positive
from .batches import Batch
from .items import Item, Origin, Size
from .pixels import PixelSettings
from .pretrained import pretrained
from .transport import allocate, outbound

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, PreTrainedTokenizerBase


@dataclass(kw_only=True, slots=True)
class _Pair(Item):
    picture: Picture
    caption: str | None
    id: object


@dataclass(kw_only=True, slots=True)
class _DecodedPair(Item):
    #: uint8 [H, W, 3]. The tuned path has resized and cropped it already.
    pixels: np.ndarray
    caption: str | None
    id: object


class CaptionedImageTaskEncoder(BaseEncoder[_Pair, _DecodedPair]):
    """Makes batches of `input_ids`, `attention_mask`, `pixel_values` [B, 3, H, W] and the samples' `ids`.

    An image-only corpus gives pixels and ids alone.

    Args:
        tokenizer: A Hugging Face name, folder or tokenizer. May be None for an image-only corpus.
        image_processor: A Hugging Face name, folder or image processor.
        caption_max_len: Longer captions are truncated to this many tokens.
        pixels: "float32", or "uint8" for compact [B, H, W, 3] pixels that `to_device` finishes.
        padding: "longest", or "max_length" for a model that was trained so, as SigLIP was.
    """

    def __init__(
        self,
        tokenizer: "str | os.PathLike[str] | PreTrainedTokenizerBase | None",
        image_processor: "str | os.PathLike[str] | BaseImageProcessor",
        *,
        caption_max_len: int,
        pixels: str = "float32",
        padding: str = "longest",
    ) -> None:
        super().__init__()
        require_choice("pixels", pixels, ("float32", "uint8"))
        require_choice("padding", padding, ("longest", "max_length"))
        require_positive(caption_max_len=caption_max_len)
        self.tokenizer = pretrained(tokenizer, "AutoTokenizer")
        if self.tokenizer is not None and self.tokenizer.pad_token is None:
            raise UserError("The tokenizer has no pad_token, which batches of captions need. Set one.")
        image_processor = pretrained(image_processor, "AutoImageProcessor")
        self._processor = getattr(image_processor, "image_processor", image_processor)
        self._caption_max_len, self._padding, self._as_uint8 = caption_max_len, padding, pixels == "uint8"
        self._settings = self._tuned_settings()
        if self._as_uint8 and self._settings is None:
            raise UserError(
                'pixels="uint8" needs a processor that resizes and normalises as CLIP and SigLIP do. '
                f'Use "float32" with {type(self._processor).__name__}.'
            )

    def length_settings(self, tags: Tags) -> dict[str, object]:
        return {"tokenizer": self.tokenizer is not None}

    def encode(self, sample: Sample, origin: Origin) -> list[_Pair]:
        if not isinstance(sample, CaptionedImageSample | CaptioningSample):
            raise DataError("wrong_sample_type", f"a {type(sample).__name__} is not a captioned image.")
        caption = None if sample.caption is None else as_text(sample.caption, "the caption")
        if caption is not None and self.tokenizer is None:
            raise UserError("the sample has a caption, but the encoder has no tokenizer. Give it one.")
        return [
            _Pair(
                picture=as_picture(sample.image),
                caption=caption,
                id=getattr(sample, "id", sample.__key__),
            )
        ]

    def size_of(self, item: _Pair | _DecodedPair) -> Size:
        """Pairs and lone images never share a batch, where the lone ones would train on empty captions."""
        return Size(kind=item.caption is None)

    def batch_group_criterion(self, item: _DecodedPair) -> tuple[int, None]:
        return self.size_of(item).kind, None

    def decode(self, item: _Pair, seed: int | None) -> _DecodedPair:
        picture, settings = item.picture, self._settings
        pixels = self._resize_and_crop(picture, settings) if settings else picture.pixels()
        return _DecodedPair(pixels=pixels, caption=item.caption, id=item.id)

    def collate(self, rows: list[list[_DecodedPair]], *, packed: bool) -> Batch:
        items = [item for row in rows for item in row]
        if not items:
            return self._empty_batch()
        batch = Batch(self._pixels([item.pixels for item in items]), ids=[item.id for item in items])
        batch.sample_keys = [item.__key__ for item in items]
        if items[0].caption is not None:
            batch.update(self._tokens(items))
        return batch

    def to_device(self, batch: Batch, device: torch.device | str) -> Batch:
        moved = super().to_device(batch, device)
        if self._settings and (pixels := moved["pixel_values"]).dtype == torch.uint8:
            moved["pixel_values"] = pixels.new_empty(
                (len(pixels), 3, *pixels.shape[1:3]), dtype=torch.float32
            )
            _normalize(self._settings, pixels, moved["pixel_values"])
        return moved

    def _empty_batch(self) -> Batch:
        """A filler has the usual tensors with no rows."""
        blank = _Pair(
            picture=Picture.open(np.zeros((32, 32, 3), np.uint8)), caption=self.tokenizer and "", id=None
        )
        batch = self.collate([[self.decode(blank, None)]], packed=False)
        return Batch((name, value[:0]) for name, value in batch.items())

    def _tokens(self, items: list[_DecodedPair]) -> dict[str, torch.Tensor]:
        tokens = self.tokenizer(
            [item.caption for item in items],
            truncation=True,
            max_length=self._caption_max_len,
            padding=self._padding,
            return_attention_mask=True,
            split_special_tokens=True,  # a caption that spells the end token must not end there
        )
        for item, encoding in zip(items, tokens.encodings or (), strict=False):
            if encoding.overflowing:
                self.count(
                    "truncated",
                    f"{item.origin.place}: the caption has over {self._caption_max_len} tokens.",
                )
        return {name: outbound(np.array(tokens[name], np.int64)) for name in ("input_ids", "attention_mask")}

    def _pixels(self, images: list[np.ndarray]) -> dict[str, torch.Tensor]:
        if self._settings is None:
            return dict(self._processor(images=list(map(Image.fromarray, images)), return_tensors="pt"))
        height, width, _ = images[0].shape
        if self._as_uint8:
            return {
                "pixel_values": outbound(
                    np.stack(images, out=allocate((len(images), height, width, 3), np.uint8))
                )
            }
        out = allocate((len(images), 3, height, width), np.float32)
        _normalize(self._settings, torch.from_numpy(np.stack(images)), torch.from_numpy(out))
        return {"pixel_values": outbound(out)}

    def _resize_and_crop(self, picture: Picture, settings: PixelSettings) -> np.ndarray:
        processor, height, width = self._processor, picture.height, picture.width
        if edge := processor.size.get("shortest_edge"):
            height, width = (
                (edge, int(edge * width / height)) if height < width else (int(edge * height / width), edge)
            )
            if height * width > MAX_PIXELS:
                raise DataError(
                    "too_narrow", f"the image is {picture.width}×{picture.height}. Crop or pad it."
                )
        else:
            height, width = processor.size["height"], processor.size["width"]
        pixels = settings.resized(picture, height, width)
        if not getattr(processor, "do_center_crop", False):
            return pixels
        crop_height, crop_width = processor.crop_size["height"], processor.crop_size["width"]
        top, left = (height - crop_height) // 2, (width - crop_width) // 2
        return pixels[top:, left:][:crop_height, :crop_width]

    def _tuned_settings(self) -> PixelSettings | None:
        """The tuned path is taken if it gives this processor's own results, on a wide and a tall image."""
        if not PixelSettings.can_follow(self._processor):
            return None
        settings, shapes = PixelSettings(self._processor), set()
        for shape in ((301, 457, 3), (97, 40, 3)):
            noise = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
            expected = self._processor(images=Image.fromarray(noise), return_tensors="pt")
            try:
                pixels = torch.tensor(self._resize_and_crop(Picture.open(noise), settings))[None]
            except (AttributeError, KeyError, TypeError):  # its size is given in some other way
                return None
            ours = torch.empty(1, 3, *pixels.shape[1:3])
            _normalize(settings, pixels, ours)
            shapes |= {ours.shape, expected["pixel_values"].shape}
            if len(expected) > 1 or len(shapes) > 1 or (ours - expected["pixel_values"]).abs().max() > 1e-5:
                return None
        return settings


def _normalize(settings: PixelSettings, pixels: torch.Tensor, out: torch.Tensor) -> None:
    settings.normalize(pixels.flatten(1, 2)[:, None], out.flatten(2)[:, :, None])
