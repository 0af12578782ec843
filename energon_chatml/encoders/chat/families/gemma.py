"""Gemma 3 and Gemma 4. Their token types tell the model which tokens attend in both directions."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from ....conversation import Media
from ....media.audio import Recording
from ....media.buffers import recycled
from ....media.images import Picture
from ...pixels import PixelSettings
from ...pretrained import model_config
from ...transport import allocate, outbound
from ..example import Video
from ..templates.template import ChatTemplate
from . import processors
from .audio import AudioFeatures, windows
from .base import FamilyOptions, media_type_of
from .tensors import PatchTensor, cut_patches, integers
from .tuned import DecodedPixels, MediaTokens, TunedFamily, decode_frames, frames_of, of_type, unfit

if TYPE_CHECKING:
    from transformers import ProcessorMixin


class Gemma3(TunedFamily):
    """Every image is stretched to one square."""

    processor_names = ("Gemma3Processor",)
    has_image_attention = True

    def __init__(self, processor: "ProcessorMixin", template: ChatTemplate, options: FamilyOptions) -> None:
        super().__init__(processor, template, options)
        images = self.parts[Media.IMAGE]
        if getattr(images, "do_pan_and_scan", False):
            raise ValueError("pan and scan is on")
        self._size = size = images.size["height"], images.size["width"]
        settings = PixelSettings(images, options.reduces_jpegs)
        self._tensor = PatchTensor(name="pixel_values", settings=settings, size=size, row_shape=(3, *size))

    def placeholder_of(self, kind: Media) -> str | None:
        return self.processor.boi_token if kind is Media.IMAGE else None

    def feature_tokens(self) -> list[str]:
        return [self.processor.tokenizer.image_token]

    def image_tokens(self, picture: Picture) -> MediaTokens:
        tokenizer = self.processor.tokenizer
        text = f"\n\n{tokenizer.boi_token}{tokenizer.image_token}{tokenizer.eoi_token}\n\n"
        patches = (self._size[0] // 14) * (self._size[1] // 14)
        return MediaTokens(text, [self.processor.image_seq_length], [patches])

    def resized_size(self, picture: Picture) -> tuple[int, int]:
        return self._size[::-1]

    def decode_pixels(self, item: Picture | Video) -> list[np.ndarray]:
        return decode_frames(item, lambda picture: self._tensor.settings.resized(picture, *self._size))

    def collate_pixels(self, decoded: list[DecodedPixels]) -> dict[str, torch.Tensor]:
        _, images = of_type(decoded, Picture)
        return {"pixel_values": self._tensor.collate(images, as_uint8=self.options.as_uint8)}

    def token_types(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        return {"token_type_ids": self.is_placeholder(ids).astype(np.int64)}

    def finish(self, tensors: dict[str, torch.Tensor]) -> None:
        self._tensor.finish(tensors)


_TENSOR_NAMES = {
    Media.IMAGE: ("pixel_values", "image_position_ids"),
    Media.VIDEO: ("pixel_values_videos", "video_position_ids"),
}
_TOKEN_TYPES = {Media.IMAGE: 1, Media.VIDEO: 2, Media.AUDIO: 3}
_LONGEST_CLIP_SAMPLES = 480_000  # the feature extractor's default, which the processor doesn't change


class Gemma4(TunedFamily):
    """An image keeps its proportions, and its patches are padded to a fixed number."""

    processor_names = ("Gemma4Processor",)
    has_image_attention = True
    needs_media_order = False
    audio: AudioFeatures

    def __init__(self, processor: "ProcessorMixin", template: ChatTemplate, options: FamilyOptions) -> None:
        super().__init__(processor, template, options)
        text = (model_config(processor.tokenizer.name_or_path) or {}).get("text_config")
        if text:  # the small models attend one way only
            self.has_image_attention = text.get("use_bidirectional_attention") == "vision"
        self._fit = processors.function_beside(self.parts[Media.IMAGE], "get_aspect_ratio_preserving_size")
        self._settings = {
            kind: PixelSettings(part, options.reduces_jpegs) for kind, part in self.parts.items()
        }
        self.audio = AudioFeatures(processor, "input_features_mask", longest=_LONGEST_CLIP_SAMPLES)

    def image_tokens(self, picture: Picture) -> MediaTokens:
        return self._frame_tokens(picture, self._framed(self.processor.image_token))

    def video_tokens(self, video: Video) -> MediaTokens:
        frame = self._framed(self.processor.video_token)
        clocks = (f"{int(seconds // 60):02}:{int(seconds % 60):02}" for seconds in video.timestamps_seconds)
        return self._frame_tokens(video, " ".join(f"{clock} {frame}" for clock in clocks))

    def audio_tokens(self, recording: Recording) -> MediaTokens:
        processor, extractor = self.processor, self.processor.feature_extractor
        length = self.audio.length(recording) + extractor.frame_length // 2
        frames = (length - extractor.frame_length - 1) // extractor.hop_length + 1
        tokens = -(-frames // 4)
        text = processor.boa_token + processor.audio_token + processor.eoa_token
        return MediaTokens(text, [tokens], windows(tokens, 12))

    def resized_size(self, picture: Picture) -> tuple[int, int]:
        return self._size(picture)[::-1]

    def decode_pixels(self, item: Picture | Video) -> list[np.ndarray]:
        size, settings = self._size(item), self._settings[media_type_of(item)]
        return decode_frames(item, lambda frame: settings.resized(frame, *size))

    def collate_pixels(self, decoded: list[DecodedPixels]) -> dict[str, torch.Tensor]:
        tensors: dict[str, torch.Tensor] = {}
        for kind, item_type in ((Media.IMAGE, Picture), (Media.VIDEO, Video)):
            _, frames = of_type(decoded, item_type)
            tensors.update(zip(_TENSOR_NAMES[kind], self._patches(frames, kind), strict=True))
        counts = [len(video.frames) for video in of_type(decoded, Video)[0]]
        if "num_frames_per_video" in self.parts[Media.VIDEO].model_input_names:
            tensors["num_frames_per_video"] = integers(counts)
        elif counts:  # earlier releases stack the videos, and their model joins the two axes again
            axes = (len(counts), counts[0]) if len(set(counts)) == 1 else (1, sum(counts))
            for name in _TENSOR_NAMES[Media.VIDEO]:
                tensors[name] = outbound(tensors[name].unflatten(0, axes).numpy())
        return tensors

    def token_types(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        types = np.zeros(ids.shape, np.int64)
        for kind, token in self.placeholders.items():
            types[ids == self.ids_of(token)[0]] = _TOKEN_TYPES[kind]
        return {"mm_token_type_ids": types}

    def finish(self, tensors: dict[str, torch.Tensor]) -> None:
        for kind, (name, _) in _TENSOR_NAMES.items():
            if (patches := tensors.get(name)) is not None and patches.dtype == torch.uint8:
                tensors[name] = patches.float().mul_(self.parts[kind].rescale_factor)

    def _framed(self, token: str) -> str:
        return self.processor.boi_token + token + self.processor.eoi_token

    def _most_patches(self, kind: Media) -> int:
        return self.parts[kind].max_soft_tokens * self.parts[kind].pooling_kernel_size ** 2

    def _size(self, item: Picture | Video) -> tuple[int, int]:
        picture, kind = frames_of(item)[0], media_type_of(item)
        patch, pooling = self.parts[kind].patch_size, self.parts[kind].pooling_kernel_size
        try:
            return self._fit(picture.height, picture.width, patch, self._most_patches(kind), pooling)
        except ValueError as error:
            raise unfit(picture, error) from None

    def _frame_tokens(self, item: Picture | Video, text: str) -> MediaTokens:
        (height, width), part, frames = (
            self._size(item),
            self.parts[media_type_of(item)],
            len(frames_of(item)),
        )
        tokens = height * width // (part.patch_size * part.pooling_kernel_size) ** 2
        # The tower runs over the padding too.
        return MediaTokens(text, [tokens] * frames, [self._most_patches(media_type_of(item))] * frames)

    def _patches(self, frames: list[np.ndarray], kind: Media) -> tuple[torch.Tensor, torch.Tensor]:
        """The pixels [frames, patches, values] with channels last, and each patch's column and row."""
        patch, scale = self.parts[kind].patch_size, np.float32(self.parts[kind].rescale_factor)
        shape = len(frames), self._most_patches(kind), 3 * patch**2
        pixels = allocate(shape, np.uint8 if self.options.as_uint8 else np.float32)
        positions = np.full((*shape[:2], 2), -1, np.int64)
        for frame, values, places in zip(frames, pixels, positions, strict=True):
            rows, columns = frame.shape[0] // patch, frame.shape[1] // patch
            patches = values if self.options.as_uint8 else recycled(values.shape, np.uint8)
            cut_patches(frame, patches[: rows * columns], (patch, patch))
            patches[rows * columns :] = 0
            if patches is not values:
                np.multiply(patches, scale, out=values)
            places[: rows * columns] = np.indices((rows, columns))[::-1].reshape(2, -1).T
        return outbound(pixels), outbound(positions)
