"""InternVL. An image becomes square tiles and a thumbnail, and a frame of a video becomes one tile."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from ....conversation import Box, Media
from ....errors import DataError, UserError
from ....media.images import Picture, PixelBudget
from ...pixels import PixelSettings
from ..example import Video
from ..templates.template import ChatTemplate
from . import processors
from .base import FamilyOptions
from .tensors import PatchTensor
from .tuned import DecodedPixels, MediaTokens, TunedFamily, decode_frames

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, ProcessorMixin

_PATCHES_IN_TOKEN = 4


class InternVL(TunedFamily):
    processor_names = ("InternVLProcessor",)
    budget_fields = ("min_pixels", "max_pixels")

    def __init__(self, processor: "ProcessorMixin", template: ChatTemplate, options: FamilyOptions) -> None:
        super().__init__(processor, template, options)
        images = self.parts[Media.IMAGE]
        self._tile = _tile_of(images)
        self._tile_area = self._tile[0] * self._tile[1]
        self._choose_tiling = processors.function_beside(images, "get_optimal_tiled_canvas")
        self._settings = PixelSettings(images, options.reduces_jpegs)
        self._tensor = PatchTensor(
            name="pixel_values", settings=self._settings, size=self._tile, row_shape=(3, *self._tile)
        )
        self._run = processor.start_image_token + processor.image_token + processor.end_image_token

    def probe_kinds(self) -> list[Media]:
        return [kind for kind in self.placeholders if _tile_of(self.parts[kind]) == self._tile]

    def feature_tokens(self) -> list[str]:
        return [self.processor.image_token]

    def image_tokens(self, picture: Picture) -> MediaTokens:
        width, height = self.resized_size(picture)
        tiles = width * height // self._tile_area
        tiles += tiles > 1  # the thumbnail
        tokens = self.processor.image_seq_length
        return MediaTokens(self._run, [tiles * tokens], [tokens * _PATCHES_IN_TOKEN] * tiles)

    def video_tokens(self, video: Video) -> MediaTokens:
        if Media.VIDEO not in self.probe_kinds():
            raise DataError(
                "unsupported_media",
                f"the processor gives frames the size {_tile_of(self.parts[Media.VIDEO])}, but the model "
                f"takes tiles of {self._tile}. Set its video_processor.size to that of its image_processor.",
            )
        frames, tokens = len(video.frames), self.processor.image_seq_length
        text = "\n".join(f"Frame{number + 1}: {self._run}" for number in range(frames))
        return MediaTokens(text, [tokens] * frames, [tokens * _PATCHES_IN_TOKEN] * frames)

    def resized_size(self, picture: Picture) -> tuple[int, int]:
        images, columns, rows = self.parts[Media.IMAGE], 1, 1
        if images.crop_to_patches:
            in_tiles = PixelBudget(*(pixels and pixels // self._tile_area for pixels in picture.budget or ()))
            tiles = in_tiles.within(images.min_patches, images.max_patches)
            columns, rows = self._choose_tiling((picture.height, picture.width), self._tile, *tiles)
        return columns * self._tile[1], rows * self._tile[0]

    def decode_pixels(self, item: Picture | Video) -> list[np.ndarray]:
        if isinstance(item, Video):
            return decode_frames(item, lambda frame: self._settings.resized(frame, *self._tile))
        size = self.resized_size(item)[::-1]
        return self._settings.resized_to_each(item, [size] if size == self._tile else [size, self._tile])

    def collate_pixels(self, decoded: list[DecodedPixels]) -> dict[str, torch.Tensor]:
        frames = [frame for _, frames in decoded for frame in frames]
        return {"pixel_values": self._tensor.collate(frames, as_uint8=self.options.as_uint8)}

    def finish(self, tensors: dict[str, torch.Tensor]) -> None:
        self._tensor.finish(tensors)

    def check_pixel_budget(self, budget: PixelBudget) -> None:
        super().check_pixel_budget(budget)
        if budget.max_pixels and budget.max_pixels < self._tile_area:
            raise UserError(
                f"max_pixels is {budget.max_pixels}, but one tile has {self._tile_area} pixels. Raise it."
            )

    def write_box(self, box: Box, picture: Picture) -> str:
        return f"<box>[{self.box_coordinates(box, picture)}]</box>"

    def write_ref(self, name: str) -> str:
        return f"<ref>{name}</ref>"


def _tile_of(part: "BaseImageProcessor") -> tuple[int, int]:
    return part.size["height"], part.size["width"]
