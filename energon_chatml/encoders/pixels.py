"""Resizing and normalising exactly as a Hugging Face image processor does, with less work."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image

from ..media.buffers import recycled
from ..media.images import Picture

if TYPE_CHECKING:
    from transformers import BaseImageProcessor

Size = tuple[int, int]  # height and width

_TORCH_MODES = {Image.Resampling.BICUBIC: "bicubic", Image.Resampling.BILINEAR: "bilinear"}
_PIXELS_IN_CACHE = 1 << 16
# Red, green and blue are the low three bytes of a 32-bit word that starts at a pixel.
_CHANNEL_SCALES = np.array([1, 1 << 8, 1 << 16], np.int32).reshape(3, 1)
_CHANNEL_MASKS = 255 * _CHANNEL_SCALES


class Normalization:
    """Turns uint8 pixels into `(scale · pixels - mean) / std`, with the channels apart."""

    def __init__(self, mean: Sequence[float] | float, std: Sequence[float] | float, scale: float) -> None:
        self._mean = torch.tensor(mean).expand(3) / scale
        self._std = torch.tensor(std).expand(3) / scale

    def normalize(self, pixels: torch.Tensor, out: torch.Tensor) -> None:
        """Fill float `out` [N, 3, T, area] from uint8 `pixels` [N, T or 1, area, 3], on any device."""
        if out.is_cpu:
            self._normalize_on_cpu(pixels.contiguous().numpy(), out.numpy())
        else:
            mean, std = (values.to(out.device).view(3, 1, 1) for values in (self._mean, self._std))
            out.copy_(pixels.permute(0, 3, 1, 2)).sub_(mean).div_(std)

    def _normalize_on_cpu(self, pixels: np.ndarray, out: np.ndarray) -> None:
        """Works on pieces that stay in the cache, and separates the channels with masks.

        There is no vector code for taking every third byte, but there is for masking words. A masked
        channel is its value times a power of two, which the mean and deviation absorb without rounding.
        """
        mean, std = (
            values.numpy().reshape(3, 1) * _CHANNEL_SCALES.astype(np.float32)
            for values in (self._mean, self._std)
        )
        count, frames, area, _ = pixels.shape
        rows = max(1, _PIXELS_IN_CACHE // (frames * area))
        scratch = recycled((3 * rows * frames * min(area, _PIXELS_IN_CACHE),), np.float32)
        for row, first in itertools.product(range(0, count, rows), range(0, area, _PIXELS_IN_CACHE)):
            piece = np.ascontiguousarray(pixels[row : row + rows, :, first : first + _PIXELS_IN_CACHE])
            values = scratch[: piece.size].reshape(3, -1)
            np.bitwise_and(_as_words(piece), _CHANNEL_MASKS, out=values, casting="unsafe")
            values -= mean
            values /= std
            planes = values.reshape(3, *piece.shape[:-1])
            out[row : row + rows, :, :, first : first + _PIXELS_IN_CACHE] = planes.swapaxes(0, 1)


class PixelSettings(Normalization):
    """The resampling filter, mean and deviation of an image or video processor."""

    def __init__(self, processor: "BaseImageProcessor", reduces_jpegs: bool = False) -> None:
        self._resample, self._reduces_jpegs = processor.resample, reduces_jpegs
        # transformers resizes with Pillow where torchvision is missing, and the two round differently.
        self._with_pillow = not any(
            "Torchvision" in base.__name__ or "Fast" in base.__name__ for base in type(processor).__mro__
        )
        scale = processor.rescale_factor if processor.do_rescale else 1.0
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
        super().__init__(mean, std, scale)

    @staticmethod
    def can_follow(processor: "BaseImageProcessor") -> bool:
        return bool(getattr(processor, "do_resize", False)) and processor.resample in _TORCH_MODES

    def resized(self, picture: Picture, height: int, width: int) -> np.ndarray:
        """Decoded uint8 [height, width, 3]."""
        return self.resized_to_each(picture, [(height, width)])[0]

    def resized_to_each(self, picture: Picture, sizes: list[Size]) -> list[np.ndarray]:
        """One decoding, resized to each of `sizes`. The first is the largest."""
        pixels = decoded_for(picture, sizes[0] if self._reduces_jpegs else None)
        return [self._resize(pixels, size) for size in sizes]

    def _resize(self, pixels: np.ndarray, size: Size) -> np.ndarray:
        if pixels.shape[:2] == size:
            return pixels
        if self._with_pillow:
            return np.asarray(Image.fromarray(pixels).resize(size[::-1], self._resample))
        # Channels-last uint8 takes torch's vectorised kernel, and comes back channels-last.
        image = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
        image = torch.nn.functional.interpolate(
            image, size, mode=_TORCH_MODES[self._resample], antialias=True
        )
        return image[0].permute(1, 2, 0).contiguous().numpy()


def decoded_for(picture: Picture, size: Size | None) -> np.ndarray:
    """A picture's pixels. Given the size that they will be shrunk to, a JPEG may come at a reduced scale."""
    return picture.reduced_pixels(*size) if size else picture.pixels()


def _as_words(pixels: np.ndarray) -> np.ndarray:
    """One int32 for each pixel of contiguous uint8 [..., 3]. Its high byte belongs to the next pixel."""
    words = recycled((pixels.size // 3,), np.int32)
    words[:-1] = np.ndarray(len(words) - 1, "<i4", pixels.data, strides=(3,))
    words[-1] = int.from_bytes(pixels.reshape(-1)[-3:].tobytes(), "little")
    return words
