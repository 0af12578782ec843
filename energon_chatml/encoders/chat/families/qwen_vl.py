"""The tuned model family of Qwen2-VL, Qwen2.5-VL and Qwen3-VL: the processor's results without calling it."""

import importlib
import math
import re
from typing import Any

import numpy as np
import torch

from ....conversation import Box, Media
from ....errors import DataError, UserError
from ....media.images import Picture
from ....media.nested import map_items
from ...pixels import PixelSettings
from ...pretrained import model_config
from ...transport import allocate, outbound
from ..example import MediaItem, Video
from ..templates.template import ChatTemplate
from .base import Expansion, FamilyOptions, ModelFamily, scaled_coordinates

Grid = tuple[int, int, int]  # patches along time, height and width

_GENERATIONS = {"Qwen2VLProcessor": 2, "Qwen2_5_VLProcessor": 2.5, "Qwen3VLProcessor": 3}
_MAX_ASPECT_RATIO = 200  # the processor's own limit


class QwenVL(ModelFamily):
    has_mrope = True
    budget_fields = ("min_pixels", "max_pixels")

    @staticmethod
    def serves(processor: Any) -> bool:
        return type(processor).__name__ in _GENERATIONS and all(
            PixelSettings.can_follow(part) for part in (processor.image_processor, processor.video_processor)
        )

    def __init__(self, processor: Any, template: ChatTemplate, options: FamilyOptions) -> None:
        super().__init__(processor, template, options)
        config = model_config(processor.tokenizer.name_or_path) or {}
        tokens_per_second = options.tokens_per_second or config.get("vision_config", {}).get(
            "tokens_per_second", 2
        )
        self.placeholders = {Media.IMAGE: processor.image_token, Media.VIDEO: processor.video_token}
        self._image_id, self._video_id = processor.image_token_id, processor.video_token_id
        self._generation = _GENERATIONS[type(processor).__name__]
        self._as_uint8 = options.as_uint8
        self._tokens_per_second = tokens_per_second
        self._video_processor = processor.video_processor
        self._video_grids: dict[tuple[int, int, int], Grid] = {}
        self._image_settings = PixelSettings(processor.image_processor)
        self._video_settings = PixelSettings(processor.video_processor)
        images = processor.image_processor
        self._patch, self._merge, self._temporal = (
            images.patch_size,
            images.merge_size,
            images.temporal_patch_size,
        )
        self._smart_resize = importlib.import_module(type(images).__module__).smart_resize
        self._pixel_range = self._find_pixel_range(images)
        self._wrapped_video = f"<|vision_start|>{processor.video_token}<|vision_end|>"

    def length_settings(self) -> dict[str, Any]:
        return {
            "pixel budget": self._pixel_range,
            "processor": (self._generation, self._patch, self._merge, self._video_processor.to_dict()),
        }

    def patch_counts(self, media: list[MediaItem]) -> list[int]:
        return [rows * columns for steps, rows, columns in map(self.grid, media) for _ in range(steps)]

    def grid(self, item: Any) -> Grid:
        picture = item.frames[0] if isinstance(item, Video) else item
        height, width = picture.height, picture.width
        if max(height, width) > _MAX_ASPECT_RATIO * min(height, width):
            raise DataError(
                "too_narrow",
                f"the image is {width}×{height}, past Qwen's limit of {_MAX_ASPECT_RATIO}:1. Crop it.",
            )
        if isinstance(item, Video):
            return self._video_grid(max(len(item.frames), self._temporal), height, width)
        least, most = picture.budget or (None, None)
        most = most or max(self._pixel_range[1], least or 0)
        return self._image_grid(height, width, (least or min(self._pixel_range[0], most), most))

    def resized_size(self, picture: Picture) -> tuple[int, int]:
        _, rows, columns = self.grid(picture)
        return columns * self._patch, rows * self._patch

    def box_coordinates(self, box: Box, picture: Picture) -> list[int]:
        size = self.resized_size(picture) if self._generation == 2.5 else (1000, 1000)
        return scaled_coordinates(box, picture, size)

    def write_box(self, box: Box, picture: Picture) -> str:
        values = self.box_coordinates(box, picture)
        points = ",".join(f"({x},{y})" for x, y in zip(values[::2], values[1::2], strict=True))
        return f"<|box_start|>{points}<|box_end|>"

    def write_ref(self, name: str) -> str:
        return f"<|object_ref_start|>{name}<|object_ref_end|>"

    def expand(self, text: str, media: list[MediaItem]) -> Expansion:
        repeats = [t * h * w for item in media for t, h, w in self._token_grids(item)]
        if self._generation == 3:
            videos = (item for item in media if isinstance(item, Video))
            placeholder = f"{re.escape(self._wrapped_video)}|{re.escape(self.placeholders[Media.VIDEO])}"
            text = re.sub(placeholder, lambda _: self._timestamped(next(videos)), text)
        return Expansion(text, tuple(repeats))

    def decode(self, media: list[MediaItem], context: str) -> list[tuple[Any, list[np.ndarray]]]:
        """Each item, with its frames resized but still uint8. An image is one frame."""

        def resized(item: Any) -> tuple[Any, list[np.ndarray]]:
            _, rows, columns = self.grid(item)
            size = rows * self._patch, columns * self._patch
            if isinstance(item, Picture):
                return item, [self._image_settings.resized(item, *size)]
            frames = map_items(lambda frame: self._video_settings.resized(frame, *size), item.frames, "frame")
            return item, frames + frames[-1:] * (-len(frames) % self._temporal)

        return map_items(resized, media, "media item")

    def is_placeholder(self, ids: np.ndarray) -> np.ndarray:
        return (ids == self._image_id) | (ids == self._video_id)

    def positions(self, ids: np.ndarray, media: list[MediaItem]) -> np.ndarray:
        """Text counts up on all three axes. Media count time, row and column from where the text got to."""
        positions = np.empty((3, len(ids)), np.int64)
        media_indexes = np.flatnonzero(self.is_placeholder(ids))
        index = position = media_tokens = 0
        for item in media:
            for grid in self._token_grids(item):
                start = int(media_indexes[media_tokens])
                positions[:, index:start] = np.arange(position, position + start - index)
                block = np.indices(grid).reshape(3, -1)
                if self._generation == 2.5 and isinstance(item, Video):
                    # In float32, as the model does: it decides which way a product such as 2.0 rounds down.
                    step = np.float32(self._tokens_per_second) * np.float32(self._grid_seconds(item))
                    block[0] = block[0].astype(np.float32) * step
                block += position + start - index
                index, media_tokens = start + block.shape[1], media_tokens + block.shape[1]
                positions[:, start:index] = block
                position = int(block[:, -1].max()) + 1
        positions[:, index:] = np.arange(position, position + len(ids) - index)
        return positions

    def collate(self, decoded: list[Any]) -> dict[str, torch.Tensor]:
        items = [entry for sample in decoded for entry in sample]
        images = [entry for entry in items if isinstance(entry[0], Picture)]
        videos = [entry for entry in items if isinstance(entry[0], Video)]
        tensors = {}
        for entries, values, grids, frames, settings in (
            (images, "pixel_values", "image_grid_thw", 1, self._image_settings),
            (videos, "pixel_values_videos", "video_grid_thw", self._temporal, self._video_settings),
        ):
            grid_array = np.array([self.grid(item) for item, _ in entries], np.int64).reshape(-1, 3)
            tensors[values] = self._patches([pixels for _, pixels in entries], grid_array, frames, settings)
            tensors[grids] = outbound(grid_array)
        if self._generation == 2.5:
            seconds = [self._grid_seconds(video) for video, _ in videos]
            tensors["second_per_grid_ts"] = outbound(np.array(seconds, np.float32))
        return tensors

    def token_types(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        return {"mm_token_type_ids": (ids == self._image_id) + 2 * (ids == self._video_id)}

    def finish(self, tensors: dict[str, Any]) -> None:
        for name, settings in (
            ("pixel_values", self._image_settings),
            ("pixel_values_videos", self._video_settings),
        ):
            if (patches := tensors.get(name)) is not None and patches.dtype == torch.uint8:
                out = patches.new_empty(self._float_shape(len(patches)), dtype=torch.float32)
                settings.normalize(patches, out)
                tensors[name] = out.flatten(1)

    def _patches(
        self, items: list[list[np.ndarray]], grids: np.ndarray, frames_in_patch: int, settings: PixelSettings
    ) -> torch.Tensor:
        """uint8 [patches, frames, patch², 3], or the processor's float32 [patches, 3 · frames · patch²]."""
        counts = grids.prod(axis=1).tolist()
        patch_shape = (frames_in_patch, self._patch**2, 3)
        out = (
            allocate((sum(counts), *patch_shape), np.uint8)
            if self._as_uint8
            else allocate(self._float_shape(sum(counts)), np.float32)
        )
        start = 0
        for frames in items:
            for first in range(0, len(frames), frames_in_patch):
                count = frames[0].size // (3 * self._patch**2)
                target = out[start : start + count]
                patches = target if self._as_uint8 else np.empty((count, *patch_shape), np.uint8)
                for offset in range(frames_in_patch):
                    self._cut(frames[first + offset], patches, offset)
                if not self._as_uint8:
                    settings.normalize(torch.from_numpy(patches), torch.from_numpy(target))
                start += count
        return outbound(out if self._as_uint8 else out.reshape(len(out), math.prod(out.shape[1:])))

    def _cut(self, frame: np.ndarray, patches: np.ndarray, offset: int) -> None:
        """Copy a frame into its patches, ordered so that those which merge into one token are adjacent."""
        patch, merge = self._patch, self._merge
        rows, columns = frame.shape[0] // (patch * merge), frame.shape[1] // (patch * merge)
        line = np.dtype((np.void, 3 * patch))  # copying a patch's whole line at once is several times faster
        source = frame.reshape(-1).view(line).reshape(rows, merge, patch, columns, merge)
        target = patches.reshape(-1).view(line).reshape(rows, columns, merge, merge, -1, patch)
        target[:, :, :, :, offset] = source.transpose(0, 3, 1, 4, 2)

    def _float_shape(self, patches: int) -> tuple[int, ...]:
        return patches, 3, self._temporal, self._patch**2

    def _token_grids(self, item: MediaItem) -> list[Grid]:
        """The runs of tokens that an item becomes. Qwen3-VL gives each step of a video its own."""
        steps, rows, columns = self.grid(item)
        plane = rows // self._merge, columns // self._merge
        return [(1, *plane)] * steps if self._generation == 3 else [(steps, *plane)]

    def _grid_seconds(self, video: Video) -> float:
        return self._temporal * video.frame_seconds

    def _timestamped(self, video: Video) -> str:
        times = video.timestamps_seconds
        steps = (times[first : first + self._temporal] for first in range(0, len(times), self._temporal))
        return "".join(f"<{(step[0] + step[-1]) / 2:.1f} seconds>{self._wrapped_video}" for step in steps)

    def _image_grid(self, height: int, width: int, pixel_range: tuple[int, int]) -> Grid:
        height, width = self._smart_resize(height, width, self._patch * self._merge, *pixel_range)
        return 1, height // self._patch, width // self._patch

    def _find_pixel_range(self, processor: Any) -> tuple[int, int]:
        """Releases differ on whether a `max_pixels` attribute wins over `size`, so the processor decides."""
        by_size = processor.size["shortest_edge"], processor.size["longest_edge"]
        least, most = (getattr(processor, name, None) for name in ("min_pixels", "max_pixels"))
        sizes = (30, 45), (7000, 9000)
        grids = [_first_grid(processor(images=_shape_only(*size))["image_grid_thw"]) for size in sizes]
        for pixel_range in ((least or by_size[0], most or by_size[1]), by_size):
            if grids == [self._image_grid(*size, pixel_range) for size in sizes]:
                return pixel_range
        raise UserError(
            f"{type(processor).__name__} sizes images in a way that we don't know. Use its defaults."
        )

    def _video_grid(self, frames: int, height: int, width: int) -> Grid:
        """The pixel budget of videos varies between releases, so the processor is asked, without pixels."""
        if (key := (frames, height, width)) not in self._video_grids:
            output = self._video_processor(
                videos=[_shape_only(height, width, frames)],
                do_sample_frames=False,
                input_data_format="channels_first",
            )
            self._video_grids[key] = _first_grid(output["video_grid_thw"])
        return self._video_grids[key]


def _shape_only(height: int, width: int, *frames: int) -> torch.Tensor:
    return torch.empty(*frames, 3, height, width, dtype=torch.uint8, device="meta")


def _first_grid(grids: Any) -> Grid:
    steps, rows, columns = map(int, grids[0])
    return steps, rows, columns
