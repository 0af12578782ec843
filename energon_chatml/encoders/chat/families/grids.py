"""What Qwen, GLM and Kimi share: an image of any size becomes a grid of patches."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from ....conversation import Media
from ....media.buffers import recycled
from ....media.images import Picture, PixelBudget
from ...pixels import PixelSettings
from ..example import Video
from ..templates.template import ChatTemplate
from .base import FamilyOptions
from .mrope import GridBlock
from .tensors import PatchTensor, integers
from .tuned import (
    DecodedPixels,
    MediaTokens,
    TunedFamily,
    decode_frames,
    frames_of,
    in_whole_steps,
    of_type,
    unfit,
)

if TYPE_CHECKING:
    from transformers import ProcessorMixin

HeightWidth = tuple[int, int]
Grid = tuple[int, int, int]  # patches along time, height and width


class Fit(NamedTuple):
    resized: HeightWidth
    #: The size after padding with black, below and to the right.
    padded: HeightWidth


class GridFamily(TunedFamily):
    budget_fields: tuple[str, ...] = ("min_pixels", "max_pixels")
    needs_template = True

    def __init__(self, processor: "ProcessorMixin", template: ChatTemplate, options: FamilyOptions) -> None:
        super().__init__(processor, template, options)
        images = self.parts[Media.IMAGE]
        self.patch, self.merge = images.patch_size, images.merge_size
        #: The frames in one step of a video. An image is repeated to fill one.
        self.step_frames = getattr(self.parts.get(Media.VIDEO, images), "temporal_patch_size", 1)
        self.tensors = {
            item_type: self.patch_tensor(name, kind, PixelSettings(self.parts[kind], options.reduces_jpegs))
            for item_type, kind, name in (
                (Picture, Media.IMAGE, "pixel_values"),
                (Video, Media.VIDEO, "pixel_values_videos"),
            )
            if kind in self.parts
        }

    def fit_image(self, size: HeightWidth, budget: PixelBudget) -> Fit:
        """The size rule of images. It raises ValueError for a size that the model can't take."""
        raise NotImplementedError

    def fit_video(self, size: HeightWidth, frames: int) -> Fit:
        raise NotImplementedError

    def patch_tensor(self, name: str, kind: Media, settings: PixelSettings) -> PatchTensor:
        return PatchTensor(
            name=name,
            settings=settings,
            size=(self.patch, self.patch),
            row_shape=(3 * self.step_frames * self.patch**2,),
            merge=self.merge,
            frames=self.step_frames if kind is Media.VIDEO else 1,
            depth=self.step_frames,
        )

    def fit(self, item: Picture | Video) -> Fit:
        picture = frames_of(item)[0]
        size, budget = (picture.height, picture.width), picture.budget or PixelBudget()
        try:
            if isinstance(item, Picture):
                return self.fit_image(size, budget)
            fit = self.fit_video(size, max(len(item.frames), self.step_frames))
            if not any(budget):
                return fit
            # A dataset's budget is for each frame. Without a maximum, the video's own stays.
            _, most = budget.within(0, fit.padded[0] * fit.padded[1])
            return self.fit_image(size, PixelBudget(budget.min_pixels, most))
        except ValueError as error:
            raise unfit(picture, error) from None

    def grids(self, item: Picture | Video) -> list[Grid]:
        """The item's rows in the batch's tensor of grids."""
        height, width = self.fit(item).padded
        steps = math.ceil(len(frames_of(item)) / self.step_frames)
        return [(steps, height // self.patch, width // self.patch)]

    def token_grid(self, item: Picture | Video) -> Grid:
        steps, rows, columns = self.grids(item)[0]
        return steps, rows // self.merge, columns // self.merge

    def image_tokens(self, picture: Picture) -> MediaTokens:
        return self.stepwise_tokens(picture, self.processor.image_token)

    def stepwise_tokens(self, item: Picture | Video, text: str) -> MediaTokens:
        """The tokens of an item whose `text` has a placeholder for each step. Each step is its own block."""
        steps, rows, columns = self.token_grid(item)
        patches = rows * columns * self.merge**2
        return MediaTokens(
            text, [rows * columns] * steps, [patches] * steps, [GridBlock(rows, columns)] * steps
        )

    def resized_size(self, picture: Picture) -> tuple[int, int]:
        height, width = self.fit(picture).resized
        return width, height

    def decode_pixels(self, item: Picture | Video) -> list[np.ndarray]:
        fit, tensor = self.fit(item), self.tensors[Video if isinstance(item, Video) else Picture]
        frames = decode_frames(item, lambda frame: _padded(tensor.settings.resized(frame, *fit.resized), fit))
        return in_whole_steps(frames, tensor.frames)

    def collate_pixels(self, decoded: list[DecodedPixels]) -> dict[str, torch.Tensor]:
        tensors = {}
        for item_type, tensor in self.tensors.items():
            items, frames = of_type(decoded, item_type)
            grids = "video_grid_thw" if item_type is Video else "image_grid_thw"
            tensors[tensor.name] = tensor.collate(frames, as_uint8=self.options.as_uint8)
            tensors[grids] = integers([grid for item in items for grid in self.grids(item)], 3)
        return tensors

    def finish(self, tensors: dict[str, torch.Tensor]) -> None:
        for tensor in self.tensors.values():
            tensor.finish(tensors)


def _padded(pixels: np.ndarray, fit: Fit) -> np.ndarray:
    if fit.padded == fit.resized:
        return pixels
    canvas = recycled((*fit.padded, 3), np.uint8)
    height, width = fit.resized
    canvas[:height, :width] = pixels
    canvas[height:] = canvas[:height, width:] = 0
    return canvas
