"""GLM-4.1V to GLM-4.6V, GLM-OCR and GLM-5. A video is a series of images, each followed by its time."""

import math
from typing import Any

import numpy as np

from ....conversation import Media
from ....media.images import PixelBudget
from ..example import Video
from ..templates.template import ChatTemplate
from . import processors
from .base import FamilyOptions
from .grids import Fit, GridFamily, Size
from .tuned import MediaTokens


class Glm4V(GridFamily):
    processor_names: tuple[str, ...] = ("Glm4vProcessor",)
    has_mrope = True

    def __init__(self, processor: Any, template: ChatTemplate, options: FamilyOptions) -> None:
        super().__init__(processor, template, options)
        self._smart_resize = processors.function_beside(self.parts[Media.IMAGE], "smart_resize")

    def pixel_range(self, kind: Media) -> tuple[int, int]:
        """The least and the most pixels of all the frames together. An image counts as one step of them."""
        size = self.parts[kind].size
        return size["shortest_edge"], size["longest_edge"]

    def fit_frames(self, size: Size, frames: int, least: int, most: int) -> Fit:
        resized = self._smart_resize(frames, *size, self.step_frames, self.patch * self.merge, least, most)
        return Fit(resized, resized)

    def write_time(self, seconds: float) -> str:
        return str(int(seconds))

    def fit_image(self, size: Size, budget: PixelBudget) -> Fit:
        for_step = PixelBudget(*(pixels and pixels * self.step_frames for pixels in budget))
        return self.fit_frames(size, self.step_frames, *for_step.within(*self.pixel_range(Media.IMAGE)))

    def fit_video(self, size: Size, frames: int) -> Fit:
        return self.fit_frames(size, frames, *self.pixel_range(Media.VIDEO))

    def feature_tokens(self) -> list[str]:
        return [self.processor.image_token]

    def video_tokens(self, video: Video) -> MediaTokens:
        image = f"<|begin_of_image|>{self.processor.image_token}<|end_of_image|>"
        times = video.timestamps_seconds[:: self.step_frames]
        return self.stepwise_tokens(video, "".join(image + self.write_time(seconds) for seconds in times))

    def token_types(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        start, end = self.ids_of("<|begin_of_video|>", "<|end_of_video|>")
        in_video = (ids == start).cumsum(axis=-1) > (ids == end).cumsum(axis=-1)
        return {"mm_token_type_ids": self.is_placeholder(ids) * (1 + in_video)}


class Glm46V(Glm4V):
    processor_names = ("Glm46VProcessor",)

    def write_time(self, seconds: float) -> str:
        return f"{seconds:.1f} seconds"


class Glm5(Glm46V):
    """It keeps an image's proportions and pads it, and its positions are plain."""

    processor_names = ("Glm5NextProcessor",)
    has_mrope = needs_media_order = False

    def pixel_range(self, kind: Media) -> tuple[int, int]:
        part, pixels = self.parts[kind], self._pixels_in_token
        return part.min_image_tokens * pixels, part.max_image_tokens * pixels

    def fit_frames(self, size: Size, frames: int, least: int, most: int) -> Fit:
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
