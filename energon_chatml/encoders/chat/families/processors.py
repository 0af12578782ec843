"""Calling a Hugging Face processor on our media, and reading its settings."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image

from ....conversation import Media, Turn
from ....errors import DataError
from ....media.audio import Recording
from ....media.images import Picture
from ....media.nested import map_items
from ..example import MediaItem, Video
from ..templates.probes import ASK, REPLY
from ..templates.template import ChatTemplate

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, BatchFeature, ProcessorMixin, SequenceFeatureExtractor

#: An image, a video or a clip in a form that processors take.
Content = Image.Image | list[Image.Image] | np.ndarray | torch.Tensor

_PART_NAMES = {Media.IMAGE: "image_processor", Media.VIDEO: "video_processor"}
_BUDGET_SETTINGS = frozenset(
    """size min_pixels max_pixels min_patches max_patches min_num_patches max_num_patches min_image_tokens
    max_image_tokens max_soft_tokens video_target_num_patches""".split()  # noqa: SIM905
)


def call_processor(
    processor: "ProcessorMixin", prompt: str, media: list[MediaItem], contents: list[Content], **extra: object
) -> "BatchFeature":
    """`contents` has the pixels or the waveform of each item."""

    def of_type(item_type: type) -> list[Content]:
        return [content for item, content in zip(media, contents, strict=True) if isinstance(item, item_type)]

    inputs: dict[str, object] = {}
    if images := of_type(Picture):
        inputs.update(images=[images])
    if videos := of_type(Video):
        metadata = [_metadata(item) for item in media if isinstance(item, Video)]
        inputs.update(videos=[videos], video_metadata=metadata, do_sample_frames=False)
    if audios := of_type(Recording):
        inputs.update(audio=audios, sampling_rate=sampling_rate_of(processor))
    try:
        return processor(text=[prompt], add_special_tokens=False, return_tensors="pt", **inputs, **extra)
    except Exception as error:  # each processor has its own limits, and its own errors for them
        raise DataError("processor_refused", f"the processor refuses the media ({error}).") from error


def content_of(processor: "ProcessorMixin", item: MediaItem) -> Content:
    """An item, decoded into what processors take."""
    if isinstance(item, Picture):
        return Image.fromarray(item.pixels())
    if isinstance(item, Video):
        size = item.frames[0].width, item.frames[0].height
        return map_items(lambda frame: Image.fromarray(frame.pixels()).resize(size), item.frames, "frame")
    return waveform_of(processor, item)


def waveform_of(processor: "ProcessorMixin", recording: Recording) -> np.ndarray:
    """The clip with exactly the length that was measured. The resampler may round the other way."""
    samples = recording.mono(sampling_rate_of(processor))
    waveform = np.zeros(waveform_length(processor, recording), np.float32)
    waveform[: len(samples)] = samples[: len(waveform)]
    return waveform


def blank_of(processor: "ProcessorMixin", item: MediaItem, *, shape_only: bool = False) -> Content:
    """Empty content of an item's size. With `shape_only`, pictures are tensors that hold no values."""
    if isinstance(item, Recording):
        return np.zeros(waveform_length(processor, item), np.float32)
    picture = item.frames[0] if isinstance(item, Video) else item
    if shape_only:
        tensor = torch.empty(3, picture.height, picture.width, dtype=torch.uint8, device="meta")
        return tensor.expand(len(item.frames), -1, -1, -1) if isinstance(item, Video) else tensor
    image = Image.new("RGB", (picture.width, picture.height))
    return [image] * len(item.frames) if isinstance(item, Video) else image


def extractor_of(processor: "ProcessorMixin") -> "SequenceFeatureExtractor | None":
    return getattr(processor, "feature_extractor", None) or getattr(processor, "audio_processor", None)


def sampling_rate_of(processor: "ProcessorMixin") -> int:
    return getattr(extractor_of(processor), "sampling_rate", 16000)


def waveform_length(processor: "ProcessorMixin", recording: Recording) -> int:
    return round(recording.seconds * sampling_rate_of(processor))


def configured_part(processor: "ProcessorMixin", kind: Media, placeholder: str) -> "BaseImageProcessor":
    """A copy of the image or video processor, with the arguments that the whole processor passes it.

    Those override its own settings: InternVL turns tiling on in this way, and Qwen-Omni sets the size of
    frames. Where they are kept varies between releases, so we watch one call.
    """
    part = copy.copy(getattr(processor, _PART_NAMES[kind]))

    def record(_: object, *args: object, **kwargs: object) -> None:
        vars(part).update((name, value) for name, value in kwargs.items() if name in known)
        raise InterruptedError  # the arguments are all that we wanted of this call

    known = {*part.to_dict(), *_BUDGET_SETTINGS, "crop_to_patches", "do_pan_and_scan"}
    watched, watcher = copy.copy(processor), copy.copy(part)
    watcher.__class__ = type(type(part).__name__, (type(part),), {"__call__": record})
    setattr(watched, _PART_NAMES[kind], watcher)
    picture = Picture(b"", 64, 64)
    item = picture if kind is Media.IMAGE else Video([picture] * 2, [0, 1])
    with suppress(DataError):
        call_processor(watched, placeholder, [item], [blank_of(processor, item)])
    return part


def configured_parts(
    processor: "ProcessorMixin", placeholders: dict[Media, str]
) -> dict[Media, "BaseImageProcessor"]:
    return {
        kind: configured_part(processor, kind, placeholders[kind])
        for kind, name in _PART_NAMES.items()
        if kind in placeholders and getattr(processor, name, None) is not None
    }


def describe(processor: "ProcessorMixin", parts: dict[Media, "BaseImageProcessor"]) -> dict[str, object]:
    """A processor's settings, with those of the pixel budget apart, so that an error can name it."""
    settings, budget = processor.to_dict(), {}
    for kind, part in parts.items():
        rest = settings[_PART_NAMES[kind]] = part.to_dict()
        budget[kind.value] = {name: rest.pop(name) for name in sorted(rest.keys() & _BUDGET_SETTINGS)}
    return {"pixel budget": budget, "processor": settings}


def function_beside(part: "BaseImageProcessor", name: str) -> Callable[..., Any]:
    """A function from the module of a processor's class, or of a class that it derives from."""
    for base in type(part).__mro__:
        if function := vars(sys.modules[base.__module__]).get(name):
            return function
    raise AttributeError(f"{type(part).__name__} has no {name}")


def render_placeholder(template: ChatTemplate, kind: Media) -> str:
    """A short chat with one item of the kind, or nothing if the template refuses that."""
    try:
        return template.render([Turn("user", [kind, *ASK.parts]), REPLY], [])
    except DataError:
        return ""


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """For calls with made-up media. transformers takes a meta tensor for one on a GPU, and warns."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _metadata(video: Video) -> dict[str, object]:
    """Processors take times as frame numbers and a rate. At 1,000 frames a second those are exact."""
    duration = len(video.frames) * video.frame_seconds
    return {
        "fps": 1000,
        "frames_indices": [round(1000 * seconds) for seconds in video.timestamps_seconds],
        "total_num_frames": max(round(1000 * duration), 1),
        "duration": duration,
    }
