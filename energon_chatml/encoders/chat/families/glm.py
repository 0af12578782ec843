"""GLM-4.1V to GLM-4.6V, GLM-OCR and GLM-5. A video is a series of images, each followed by its time."""

import math
from typing import TYPE_CHECKING

import numpy as np
import torch

from ....conversation import Media
from ....media.images import PixelBudget
from ..example import Video
from ..templates.template import ChatTemplate
from . import processors
from .base import FamilyOptions
from .grids import Fit, GridFamily, HeightWidth
from .tensors import integers
from .tuned import DecodedPixels, MediaTokens

if TYPE_CHECKING:
    from transformers import ProcessorMixin


class Glm4V(GridFamily):
    processor_names: tuple[str, ...] = ("Glm4vProcessor",)
    has_mrope = True
    #: The model can't tell the tokens of frames from those of images, and fails on a batch with both. Its
    #: tower treats the two alike, so in such a batch each step of a video is given as an image.
    gives_videos_as_images = True

    def __init__(self, processor: "ProcessorMixin", template: ChatTemplate, options: FamilyOptions) -> None:
        super().__init__(processor, template, options)
        self._smart_resize = processors.function_beside(self.parts[Media.IMAGE], "smart_resize")
        images, videos = self.parts[Media.IMAGE], self.parts[Media.VIDEO]
        if not np.array_equal((images.image_mean, images.image_std), (videos.image_mean, videos.image_std)):
            raise ValueError("images and videos are normalised differently")

    def pixel_range(self, kind: Media) -> tuple[int, int]:
        """The least and the most pixels of all the frames together. An image counts as one step of them."""
        size = self.parts[kind].size
        return size["shortest_edge"], size["longest_edge"]

    def fit_frames(self, size: HeightWidth, frames: int, least: int, most: int) -> Fit:
        resized = self._smart_resize(frames, *size, self.step_frames, self.patch * self.merge, least, most)
        return Fit(resized, resized)

    def write_time(self, seconds: float) -> str:
        return str(int(seconds))

    def fit_image(self, size: HeightWidth, budget: PixelBudget) -> Fit:
        for_step = PixelBudget(*(pixels and pixels * self.step_frames for pixels in budget))
        return self.fit_frames(size, self.step_frames, *for_step.within(*self.pixel_range(Media.IMAGE)))

    def fit_video(self, size: HeightWidth, frames: int) -> Fit:
        return self.fit_frames(size, frames, *self.pixel_range(Media.VIDEO))

    def feature_tokens(self) -> list[str]:
        return [self.processor.image_token]

    def video_tokens(self, video: Video) -> MediaTokens:
        image = f"<|begin_of_image|>{self.processor.image_token}<|end_of_image|>"
        times = video.timestamps_seconds[:: self.step_frames]
        return self.stepwise_tokens(video, "".join(image + self.write_time(seconds) for seconds in times))

    def collate_pixels(self, decoded: list[DecodedPixels]) -> dict[str, torch.Tensor]:
        if not self.gives_videos_as_images or len({type(item) for item, _ in decoded}) < 2:
            return super().collate_pixels(decoded)
        frames: list[np.ndarray] = []
        grids = []
        for item, pixels in decoded:
            [(steps, rows, columns)] = self.grids(item)
            frames += pixels if isinstance(item, Video) else pixels * self.step_frames
            grids += [(1, rows, columns)] * steps
        return {
            **super().collate_pixels([]),
            "pixel_values": self.tensors[Video].collate(frames, as_uint8=self.options.as_uint8),
            "image_grid_thw": integers(grids, 3),
        }

    def token_types(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        start, end = self.ids_of("<|begin_of_video|>", "<|end_of_video|>")
        in_video = (ids == start).cumsum(axis=-1) > (ids == end).cumsum(axis=-1)
        types = self.is_placeholder(ids) * (1 + in_video)
        if self.gives_videos_as_images and (types == 1).any():
            types = types.clip(max=1)
        return {"mm_token_type_ids": types}


class Glm46V(Glm4V):
    processor_names = ("Glm46VProcessor",)

    def write_time(self, seconds: float) -> str:
        return f"{seconds:.1f} seconds"


class Glm5(Glm46V):
    """It keeps an image's proportions and pads it, and its positions are plain."""

    processor_names = ("Glm5NextProcessor",)
    has_mrope = False
    needs_media_order = False
    gives_videos_as_images = False

    def pixel_range(self, kind: Media) -> tuple[int, int]:
        part, pixels = self.parts[kind], self._pixels_in_token
        return part.min_image_tokens * pixels, part.max_image_tokens * pixels

    def fit_frames(self, size: HeightWidth, frames: int, least: int, most: int) -> Fit:
        tokens = (max(1, pixels // self._pixels_in_token) for pixels in (least, most))
        padded = self._smart_resize(frames, *size, self.step_frames, self._side_step, *tokens)
        scale = min(padded[0] / size[0], padded[1] / size[1])
        if frames * size[0] * size[1] >= least:
            scale = min(scale, 1.0)
        height, width = (max(1, min(padded[axis], math.floor(size[axis] * scale))) for axis in (0, 1))
        return Fit((height, width), padded)

    @property
    def _side_step(self) -> int:
        return self.patch * self.merge * self.parts[Media.IMAGE].patch_expand_factor

    @property
    def _pixels_in_token(self) -> int:
        return self.step_frames * self._side_step**2
