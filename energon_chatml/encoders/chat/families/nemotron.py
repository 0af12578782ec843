"""Nemotron Omni. Its processor resizes in floats, so uint8 pixels travel at their stored size."""

import math
from typing import TYPE_CHECKING

import numpy as np
import torch

from ....conversation import Media
from ....errors import UserError
from ....media.audio import Recording
from ....media.images import Picture, PixelBudget
from ...pixels import Normalization, decoded_for
from ...transport import allocate, outbound
from ..example import Video
from ..templates.template import ChatTemplate
from . import processors
from .audio import AudioFeatures
from .base import FamilyOptions
from .float_resize import normalized_and_resized
from .tensors import integers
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

#: For each frame, its stored height and width and those that it is resized to.
FrameSizes = list[list[int]]

_NAMES = {Media.IMAGE: "pixel_values", Media.VIDEO: "pixel_values_videos"}


class NemotronOmni(TunedFamily):
    processor_names = ("NemotronH_Omni_Reasoning_V3Processor",)
    budget_fields = ("min_pixels", "max_pixels")
    needs_media_order = False
    audio: AudioFeatures

    def __init__(self, processor: "ProcessorMixin", template: ChatTemplate, options: FamilyOptions) -> None:
        super().__init__(processor, template, options)
        images, videos = self.parts[Media.IMAGE], self.parts[Media.VIDEO]
        self._patch, self._merge = images.patch_size, round(1 / images.downsample_ratio)
        self._step_frames = processor.video_temporal_patch_dim
        self._grid_size = processors.function_beside(images, "get_patch_grid_size")
        share = processors.function_beside(images, "get_num_patches_budget")
        limits = self._merge, images.min_num_patches, images.max_num_patches, images.max_model_len
        self._patch_range = images.min_num_patches, share(1, *limits)
        if share(1, *limits) != share(10_000, *limits):
            raise ValueError("an image's size depends on how many others there are")
        self._normalizations = {
            Media.IMAGE: Normalization(images.image_mean, images.image_std, 1 / 255),
            Media.VIDEO: Normalization(videos.norm_mean, videos.norm_std, 1 / 255),
        }
        self._run = processor.image_start_token + processor.image_token + processor.image_end_token
        self.audio = AudioFeatures(processor, "input_features_mask")

    def feature_tokens(self) -> list[str]:
        return [self.processor.image_token, self.processor.audio_token]

    def image_tokens(self, picture: Picture) -> MediaTokens:
        patches = math.prod(self._grid(picture))
        return MediaTokens(self._run, [patches // self._merge**2], [patches])

    def video_tokens(self, video: Video) -> MediaTokens:
        labels = [
            f"frame {n + 1} sampled at {time:.2f} seconds" for n, time in enumerate(video.timestamps_seconds)
        ]
        steps = [
            labels[first : first + self._step_frames] for first in range(0, len(labels), self._step_frames)
        ]
        text = "\n".join(f"{' and '.join(step).capitalize()}: {self._run}" for step in steps)
        patches = math.prod(self._grid(video))
        return MediaTokens(text, [patches // self._merge**2] * len(steps), [patches] * len(steps))

    def audio_tokens(self, recording: Recording) -> MediaTokens:
        processor = self.processor
        frames = 1 + self.audio.length(recording) // processor.audio_hop_length
        tokens = -(-frames // processor.audio_subsampling_factor)
        text = processor.audio_start_token + processor.audio_token + processor.audio_end_token
        return MediaTokens(text, [tokens], [tokens])

    def resized_size(self, picture: Picture) -> tuple[int, int]:
        return self._size(picture)[::-1]

    def decode_pixels(self, item: Picture | Video) -> list[np.ndarray]:
        size = self._size(item) if self.options.reduces_jpegs else None
        frames = decode_frames(item, lambda frame: decoded_for(frame, size))
        return in_whole_steps(frames, self._step_frames) if isinstance(item, Video) else frames

    def collate_pixels(self, decoded: list[DecodedPixels]) -> dict[str, torch.Tensor]:
        images, _ = of_type(decoded, Picture)
        tensors = {"image_grid_hw": integers([self._grid(image) for image in images], 2)}
        for kind, item_type in ((Media.IMAGE, Picture), (Media.VIDEO, Video)):
            entries = [entry for entry in decoded if isinstance(entry[0], item_type)]
            sizes = [[[*frame.shape[:2], *self._size(item)] for frame in frames] for item, frames in entries]
            if kind is Media.VIDEO:
                _require_one_shape(sizes)
            frames, name = of_type(entries, item_type)[1], _NAMES[kind]
            if self.options.as_uint8:
                flat = allocate((sum(frame.size for frame in frames),), np.uint8)
                np.concatenate([frame.reshape(-1) for frame in frames] or [flat], out=flat)
                tensors[name] = outbound(flat)
                tensors[f"{name}_sizes"] = integers(sizes, len(sizes[0]) if sizes else 0, 4)
            else:
                out = allocate(self._float_shape(kind, sizes), np.float32)
                self._fill(torch.from_numpy(out), kind, list(map(torch.from_numpy, frames)), sizes)
                tensors[name] = outbound(out)
        return tensors

    def finish(self, tensors: dict[str, torch.Tensor]) -> None:
        for kind, name in _NAMES.items():
            if f"{name}_sizes" in tensors:
                sizes = tensors.pop(f"{name}_sizes").tolist()
                shapes = [(height, width, 3) for item in sizes for height, width, _, _ in item]
                pieces = tensors[name].split(list(map(math.prod, shapes)))
                frames = [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]
                tensors[name] = tensors[name].new_empty(self._float_shape(kind, sizes), dtype=torch.float32)
                self._fill(tensors[name], kind, frames, sizes)

    def _float_shape(self, kind: Media, sizes: list[FrameSizes]) -> tuple[int, ...]:
        if kind is Media.IMAGE:
            pixels = sum(height * width for [(_, _, height, width)] in sizes)
            return pixels // self._patch**2, 3 * self._patch**2
        frames, height, width = (len(sizes[0]), *sizes[0][0][2:]) if sizes else (0, 0, 0)
        return len(sizes), frames // self._step_frames, 3 * self._step_frames, height, width

    def _fill(
        self, out: torch.Tensor, kind: Media, frames: list[torch.Tensor], sizes: list[FrameSizes]
    ) -> None:
        targets = [(height, width) for item in sizes for _, _, height, width in item]
        pieces = out.view(-1).split([3 * height * width for height, width in targets])
        for frame, size, piece in zip(frames, targets, pieces, strict=True):
            planes = normalized_and_resized(frame, self._normalizations[kind], size)
            if kind is Media.IMAGE:
                planes = planes.view(3, -1, self._patch, size[1] // self._patch, self._patch)
                planes = planes.permute(1, 3, 0, 2, 4)
            piece.view(planes.shape).copy_(planes)

    def _size(self, item: Picture | Video) -> tuple[int, int]:
        rows, columns = self._grid(item)
        return rows * self._patch, columns * self._patch

    def _grid(self, item: Picture | Video) -> tuple[int, int]:
        picture = frames_of(item)[0]
        in_patches = (pixels and max(1, pixels // self._patch**2) for pixels in picture.budget or ())
        budget = PixelBudget(*in_patches)
        least, most = self._patch_range
        if isinstance(item, Video):
            columns, rows = self.parts[Media.VIDEO]._compute_target_patches(picture.height, picture.width)
            if not any(budget):
                return rows, columns
            most = rows * columns
        least, most = budget.within(min(least, most), most)
        try:
            rows, columns = self._grid_size(
                picture.height, picture.width, self._patch, self._merge, least, most
            )
            if not rows * columns:
                raise ValueError("a side would have no patch")
        except (ValueError, ZeroDivisionError) as error:
            raise unfit(picture, error) from None
        return rows, columns


def _require_one_shape(videos: list[FrameSizes]) -> None:
    if len(shapes := {(len(frames), *frames[0][2:]) for frames in videos}) > 1:
        raise UserError(
            f"A batch has videos whose frames, height and width are {sorted(shapes)}, but this model stacks "
            "its videos. Use batch_size=1 unpacked, or videos of one shape."
        )
