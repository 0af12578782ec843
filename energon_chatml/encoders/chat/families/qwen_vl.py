"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL. Qwen3.5 and later use Qwen3-VL's processor."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from ....conversation import Box, Media
from ....media.images import Picture, PixelBudget
from ...pretrained import model_config
from ...transport import outbound
from ..example import MediaItem, Video
from ..templates.template import ChatTemplate
from . import processors
from .base import Expansion, FamilyOptions, scaled_coordinates
from .grids import Fit, GridFamily, HeightWidth
from .mrope import GridBlock
from .tuned import DecodedPixels, MediaTokens, of_type

if TYPE_CHECKING:
    from transformers import ProcessorMixin

_CACHED_VIDEO_SIZES = 4096


class Qwen(GridFamily):
    """The sizes, positions and boxes that Qwen-VL and Qwen-Omni share."""

    has_mrope = True
    #: The tensor that holds the time between the steps of each video, if the model takes one.
    step_seconds_name: str | None = None

    def __init__(self, processor: "ProcessorMixin", template: ChatTemplate, options: FamilyOptions) -> None:
        super().__init__(processor, template, options)
        self._smart_resize = processors.function_beside(self.parts[Media.IMAGE], "smart_resize")
        self._pixel_range = self._find_pixel_range()
        self._video_sizes: dict[tuple[HeightWidth, int], HeightWidth] = {}

    def fit_image(self, size: HeightWidth, budget: PixelBudget) -> Fit:
        resized = self._smart_resize(*size, self.patch * self.merge, *budget.within(*self._pixel_range))
        return Fit(resized, resized)

    def fit_video(self, size: HeightWidth, frames: int) -> Fit:
        """The pixel budget of videos varies between releases, so the processor is asked, without pixels."""
        if (size, frames) not in self._video_sizes:
            if len(self._video_sizes) == _CACHED_VIDEO_SIZES:
                self._video_sizes.clear()
            output = self.parts[Media.VIDEO](
                videos=[_shape_only(frames, 3, *size)],
                do_sample_frames=False,
                input_data_format="channels_first",
            )
            self._video_sizes[size, frames] = self._size_of(output["video_grid_thw"])
        return Fit(self._video_sizes[size, frames], self._video_sizes[size, frames])

    def step_times(self, video: Video, steps: int) -> np.ndarray:
        """The position of each step on the time axis."""
        return np.arange(steps)

    def step_seconds(self, video: Video) -> float:
        return self.step_frames * video.frame_seconds

    def video_tokens(self, video: Video) -> MediaTokens:
        tokens = self.stepwise_tokens(video, self.processor.video_token)
        steps, rows, columns = self.token_grid(video)
        block = GridBlock(rows, columns, self.step_times(video, steps))
        return tokens._replace(runs=[sum(tokens.runs)], blocks=[block])

    def collate_pixels(self, decoded: list[DecodedPixels]) -> dict[str, torch.Tensor]:
        tensors = super().collate_pixels(decoded)
        if self.step_seconds_name:
            seconds = [self.step_seconds(video) for video in of_type(decoded, Video)[0]]
            tensors[self.step_seconds_name] = outbound(np.array(seconds, np.float32))
        return tensors

    def write_box(self, box: Box, picture: Picture) -> str:
        values = self.box_coordinates(box, picture)
        points = ",".join(f"({x},{y})" for x, y in zip(values[::2], values[1::2], strict=True))
        return f"<|box_start|>{points}<|box_end|>"

    def write_ref(self, name: str) -> str:
        return f"<|object_ref_start|>{name}<|object_ref_end|>"

    def _find_pixel_range(self) -> tuple[int, int]:
        """Releases differ on whether a `max_pixels` attribute wins over `size`, so the processor decides."""
        images, factor = self.parts[Media.IMAGE], self.patch * self.merge
        by_size = images.size["shortest_edge"], images.size["longest_edge"]
        least, most = (getattr(images, name, None) for name in ("min_pixels", "max_pixels"))
        by_attributes = least or by_size[0], most or by_size[1]
        if by_attributes == by_size:
            return by_size
        for size in (30, 45), (7000, 9000):
            resized = self._size_of(images(images=_shape_only(3, *size))["image_grid_thw"])
            if resized != self._smart_resize(*size, factor, *by_attributes):
                return by_size
        return by_attributes

    def _size_of(self, grids: torch.Tensor) -> HeightWidth:
        return int(grids[0][1]) * self.patch, int(grids[0][2]) * self.patch


class QwenVL(Qwen):
    """Qwen2-VL, from which the later generations derive."""

    processor_names: tuple[str, ...] = ("Qwen2VLProcessor",)

    def token_types(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        image, video = self.processor.image_token_id, self.processor.video_token_id
        return {"mm_token_type_ids": (ids == image) + 2 * (ids == video)}


class Qwen25VL(QwenVL):
    """Its time axis counts seconds, and its boxes count the pixels of the resized image."""

    processor_names = ("Qwen2_5_VLProcessor",)
    step_seconds_name = "second_per_grid_ts"

    def __init__(self, processor: "ProcessorMixin", template: ChatTemplate, options: FamilyOptions) -> None:
        super().__init__(processor, template, options)
        tower = (model_config(processor.tokenizer.name_or_path) or {}).get("vision_config", {})
        self._tokens_per_second = options.tokens_per_second or tower.get("tokens_per_second", 2)

    def step_times(self, video: Video, steps: int) -> np.ndarray:
        # In float32, as the model does: it decides which way a product such as 2.0 rounds down.
        interval = np.float32(self._tokens_per_second) * np.float32(self.step_seconds(video))
        return np.floor(np.arange(steps, dtype=np.float32) * interval)

    def box_coordinates(self, box: Box, picture: Picture) -> list[int]:
        return scaled_coordinates(box, picture, self.resized_size(picture))


class Qwen3VL(QwenVL):
    """Each step of a video is a block of its own, after its time in words."""

    processor_names = ("Qwen3VLProcessor",)

    def expand(self, text: str, media: list[MediaItem]) -> Expansion:
        return super().expand(text.replace(self._wrapped_video, self.processor.video_token), media)

    def video_tokens(self, video: Video) -> MediaTokens:
        times = video.timestamps_seconds
        steps = (times[first : first + self.step_frames] for first in range(0, len(times), self.step_frames))
        text = "".join(f"<{(step[0] + step[-1]) / 2:.1f} seconds>{self._wrapped_video}" for step in steps)
        return self.stepwise_tokens(video, text)

    @property
    def _wrapped_video(self) -> str:
        return f"<|vision_start|>{self.processor.video_token}<|vision_end|>"


def _shape_only(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.uint8, device="meta")
