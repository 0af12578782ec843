"""Kimi K2.5. Images are padded to whole tokens, and a few frames of a video are pooled into one run."""

import time
from typing import TYPE_CHECKING

from ....conversation import Media
from ....media.images import Picture, PixelBudget
from ...pixels import PixelSettings
from ..example import Video
from ..templates.template import ChatTemplate
from . import processors
from .base import FamilyOptions
from .grids import Fit, Grid, GridFamily, HeightWidth
from .tensors import PatchTensor
from .tuned import MediaTokens, frames_of

if TYPE_CHECKING:
    from transformers import ProcessorMixin


class KimiK25(GridFamily):
    processor_names = ("Kimi_K25Processor",)
    marker_tokens = ("<|media_begin|>", "<|media_content|>", "<|media_end|>")
    budget_fields = ("max_pixels",)  # it never enlarges an image
    needs_media_order = False

    def __init__(self, processor: "ProcessorMixin", template: ChatTemplate, options: FamilyOptions) -> None:
        super().__init__(processor, template, options)
        self._navit_resize = processors.function_beside(self.parts[Media.IMAGE], "navit_resize")

    def patch_tensor(self, name: str, kind: Media, settings: PixelSettings) -> PatchTensor:
        size = self.patch, self.patch
        return PatchTensor(name=name, settings=settings, size=size, row_shape=(3, *size))

    def fit_image(self, size: HeightWidth, budget: PixelBudget) -> Fit:
        return self._fit(size, Media.IMAGE, budget.max_pixels and max(1, budget.max_pixels // self.patch**2))

    def fit_video(self, size: HeightWidth, frames: int) -> Fit:
        return self._fit(size, Media.VIDEO)

    def grids(self, item: Picture | Video) -> list[Grid]:
        """One for each chunk of frames."""
        [(_, rows, columns)], frames = super().grids(item), len(frames_of(item))
        starts = range(0, frames, self.step_frames)
        return [(min(self.step_frames, frames - start), rows, columns) for start in starts]

    def video_tokens(self, video: Video) -> MediaTokens:
        grids = self.grids(video)
        chunk = f"<|media_begin|>video<|media_content|>{self.processor.video_token}<|media_end|>"
        return MediaTokens(
            "".join(_clock(seconds) + chunk for seconds in video.timestamps_seconds[:: self.step_frames]),
            [rows * columns // self.merge**2 for _, rows, columns in grids],
            [frames * rows * columns for frames, rows, columns in grids],
        )

    def _fit(self, size: HeightWidth, kind: Media, patches: int | None = None) -> Fit:
        part = self.parts[kind]
        most = patches or part.max_patches
        return Fit(*self._navit_resize(*size, self.patch, self.merge, most, part.size["max_height"]))


def _clock(seconds: float) -> str:
    return f"{time.strftime('%H:%M:%S', time.gmtime(seconds))}.{int(seconds % 1 * 1000):03}"
