"""Resizing and normalising exactly as a Hugging Face image processor does, with less work."""

import math
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..media.images import Picture

_TORCH_MODES = {Image.Resampling.BICUBIC: "bicubic", Image.Resampling.BILINEAR: "bilinear"}
_VALUES_IN_CACHE = 1 << 17


class PixelSettings:
    """The resampling filter, mean and deviation of an image or video processor."""

    def __init__(self, processor: Any) -> None:
        self._resample = processor.resample
        # transformers resizes with Pillow where torchvision is missing, and the two round differently.
        self._with_pillow = not any(
            "Torchvision" in base.__name__ or "Fast" in base.__name__ for base in type(processor).__mro__
        )
        scale = processor.rescale_factor if processor.do_rescale else 1.0
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
        self._mean = torch.tensor(mean).expand(3) / scale
        self._std = torch.tensor(std).expand(3) / scale

    @staticmethod
    def can_follow(processor: Any) -> bool:
        return bool(getattr(processor, "do_resize", False)) and processor.resample in _TORCH_MODES

    def resized(self, picture: Picture, height: int, width: int) -> np.ndarray:
        """Decoded uint8 [height, width, 3]."""
        pixels = picture.pixels()
        if pixels.shape[:2] == (height, width):
            return pixels
        if self._with_pillow:
            return np.asarray(Image.fromarray(pixels).resize((width, height), self._resample))
        # Channels-last uint8 takes torch's vectorised kernel, and comes back channels-last.
        image = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
        image = torch.nn.functional.interpolate(
            image, (height, width), mode=_TORCH_MODES[self._resample], antialias=True
        )
        return image[0].permute(1, 2, 0).contiguous().numpy()

    def normalize(self, pixels: torch.Tensor, out: torch.Tensor) -> None:
        """Fill float `out` [N, 3, T, area] from uint8 `pixels` [N, T or 1, area, 3], on any device."""
        mean, std = (values.to(out.device).view(3, 1, 1) for values in (self._mean, self._std))
        channels_first = pixels.permute(0, 3, 1, 2)
        # On the CPU, a piece at a time stays in the cache between the steps.
        step = max(1, _VALUES_IN_CACHE // math.prod(pixels.shape[1:]) if out.is_cpu else len(out))
        scratch = out.new_empty(channels_first[:step].shape)
        for start in range(0, len(out), step):
            piece = channels_first[start : start + step]
            out[start : start + step] = scratch[: len(piece)].copy_(piece).sub_(mean).div_(std)
