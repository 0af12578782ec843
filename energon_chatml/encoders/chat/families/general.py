"""The general model family, which calls whatever Hugging Face processor it is given.

The processor sees only the placeholders of a sample, never users' text. To learn their tokens before
anything is decoded, it is first called on media of the same shapes that hold no pixels.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image

from ....conversation import Media, Turn
from ....errors import DataError, UserError
from ....media.audio import Recording
from ....media.images import Picture
from ....media.nested import map_items
from ...transport import allocate, outbound
from ..example import MediaItem, Video
from ..templates.probing import ASK, REPLY, any_of
from ..templates.template import ChatTemplate
from .base import Expansion, FamilyOptions, ModelFamily

_CACHED_EXPANSIONS = 4096


class GeneralFamily(ModelFamily):
    def __init__(self, processor: Any, template: ChatTemplate, options: FamilyOptions) -> None:
        super().__init__(processor, template, options)
        self._processor = processor
        self._separator = processor.tokenizer.eos_token
        audio_processor = getattr(processor, "feature_extractor", None) or getattr(
            processor, "audio_processor", None
        )
        self._sampling_rate = getattr(audio_processor, "sampling_rate", 16000)
        self._expansions: dict[Any, str] = {}
        self._empty: dict[str, torch.Tensor] = {}
        self._token_types: dict[str, dict[int, int]] = {}
        self._takes_meta_tensors = True

        rendered = {kind: _render_placeholder(template, kind) for kind in Media}
        self.placeholders = {
            kind: token
            for kind in Media
            for name in (f"{kind.value}_token", f"bo{kind.value[0]}_token")  # Gemma's are boi and boa
            if (token := getattr(processor, name, None)) and str(token) in rendered[kind]
        }
        # Processors look at the tokens around a placeholder, and at placeholders side by side.
        self._runs = re.compile(
            f"(?:{any_of({*template.media_tokens, *self.placeholders.values()}).pattern})+"
        )
        for kind in self.placeholders:
            self._learn_from_probe(kind, rendered[kind], template)

    def length_settings(self) -> dict[str, Any]:
        return {"processor": self._processor.to_json_string()}

    def expand(self, text: str, media: list[MediaItem]) -> Expansion:
        prompt = self._prompt(text)
        pieces = iter(self._expanded(prompt, media).split(self._separator)[1:])
        return Expansion(self._runs.sub(lambda _: next(pieces), text), context=prompt)

    def decode(self, media: list[MediaItem], context: str) -> dict[str, torch.Tensor]:
        output = self._call(context, media, map_items(self._content, media, "media item"))
        if self._text_of(output) != self._expanded(context, media):
            raise UserError(
                f"{type(self._processor).__name__} gives media of one size a varying number of tokens, so "
                "lengths can't be known before decoding. Turn off its content-dependent settings."
            )
        return {name: torch.as_tensor(value) for name, value in output.items() if name in self._empty}

    def collate(self, decoded: list[Any]) -> dict[str, torch.Tensor]:
        videos = [sample[name] for sample in decoded for name in sample if "video" in name]
        if len(frame_counts := {video.shape[1] for video in videos if video.ndim == 5}) > 1:
            raise UserError(
                f"A batch has videos of {sorted(frame_counts)} frames, but this model would take padding for "
                "frames. Convert with a --max-frames that every video reaches, or use batch_size=1 unpacked."
            )
        return {
            name: _concatenate([sample[name] for sample in decoded if name in sample] or [empty])
            for name, empty in self._empty.items()
        }

    def token_types(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        return {
            name: sum((value * (ids == token) for token, value in values.items()), np.zeros_like(ids))
            for name, values in self._token_types.items()
        }

    def _prompt(self, text: str) -> str:
        return "".join(self._separator + run for run in self._runs.findall(text))

    def _expanded(self, prompt: str, media: list[MediaItem]) -> str:
        key = (prompt, *map(_shape, media))
        if key not in self._expansions:
            if len(self._expansions) == _CACHED_EXPANSIONS:
                self._expansions.clear()
            self._expansions[key] = self._text_of(
                self._call(prompt, media, [self._blank(item) for item in media])
            )
        return self._expansions[key]

    def _text_of(self, output: Any) -> str:
        ids = output["input_ids"][0].tolist()
        return self._processor.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)

    def _call(self, prompt: str, media: list[MediaItem], contents: list[Any]) -> Any:
        def of_type(item_type: type) -> list[Any]:
            return [
                content for item, content in zip(media, contents, strict=True) if isinstance(item, item_type)
            ]

        inputs: dict[str, Any] = {}
        if images := of_type(Picture):
            inputs.update(images=[images])
        if videos := of_type(Video):
            metadata = [_metadata(item) for item in media if isinstance(item, Video)]
            inputs.update(videos=[videos], video_metadata=metadata, do_sample_frames=False)
        if audios := of_type(Recording):
            inputs.update(audio=audios, sampling_rate=self._sampling_rate)
        try:
            return self._processor(text=[prompt], add_special_tokens=False, return_tensors="pt", **inputs)
        except Exception as error:  # each processor has its own limits, and its own errors for them
            raise DataError("processor_refused", f"the processor refuses the media ({error}).") from error

    def _content(self, item: MediaItem) -> Any:
        if isinstance(item, Picture):
            return Image.fromarray(item.pixels())
        if isinstance(item, Video):
            size = item.frames[0].width, item.frames[0].height
            return map_items(lambda frame: self._content(frame).resize(size), item.frames, "frame")
        waveform, blank = item.mono(self._sampling_rate), self._blank(item)
        blank[: len(waveform)] = waveform[: len(blank)]  # the resampler may round the other way
        return blank

    def _blank(self, item: MediaItem) -> Any:
        if isinstance(item, Recording):
            return np.zeros(round(item.seconds * self._sampling_rate), np.float32)
        if isinstance(item, Video):
            return [self._blank(item.frames[0])] * len(item.frames)
        if self._takes_meta_tensors:
            return torch.empty(3, item.height, item.width, dtype=torch.uint8, device="meta")
        return Image.new("RGB", (item.width, item.height))

    def _learn_from_probe(self, kind: Media, text: str, template: ChatTemplate) -> None:
        picture = Picture.open(np.zeros((96, 128, 3), np.uint8))
        item: MediaItem = {
            Media.IMAGE: picture,
            Media.VIDEO: Video([picture] * 4, [0, 0.5, 1, 1.5]),
            Media.AUDIO: Recording(np.zeros((16000, 1), np.float32), 16000, 16000),
        }[kind]  # type: ignore[assignment]
        name, prompt = type(self._processor).__name__, self._prompt(text)
        try:
            output = self._call(prompt, [item], [self._content(item)])
        except DataError as error:
            raise UserError(f"{name} fails on a plain {kind.value}: {error.__cause__}") from error
        ids = output["input_ids"]
        if template.tokenizer.encode(self._text_of(output)).tolist() != ids[0].tolist():
            raise UserError(f"{name}'s tokens for one {kind.value} change when decoded and encoded again.")

        for key, value in output.items():
            if key in ("input_ids", "attention_mask") or not isinstance(value, torch.Tensor):
                continue
            if value.shape == ids.shape:
                pairs = zip(ids[0].tolist(), value[0].tolist(), strict=True)
                self._token_types.setdefault(key, {}).update(pair for pair in pairs if pair[1])
            elif key == "cross_attention_mask":
                raise UserError(f"{name} is for a cross-attention model, whose batches we can't lay out.")
            else:
                self._empty[key] = value[:0].clone()
                self.needs_own_positions |= key.endswith("grid_thw")

        with _quiet_transformers():  # it takes a meta tensor for one on a GPU, and warns
            try:
                agrees = self._expanded(prompt, [item]) == self._text_of(output)
            except DataError:
                agrees = False
        self._takes_meta_tensors &= agrees
        self._expansions.clear()


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _render_placeholder(template: ChatTemplate, kind: Media) -> str:
    try:
        return template.render([Turn("user", [kind, *ASK.parts]), REPLY], [])
    except DataError:
        return ""


def _shape(item: MediaItem) -> tuple[Any, ...]:
    if isinstance(item, Video):
        return *_shape(item.frames[0]), *item.timestamps_seconds
    return (item.height, item.width) if isinstance(item, Picture) else (item.seconds,)


def _metadata(video: Video) -> dict[str, Any]:
    """Processors take times as frame numbers and a rate. At 1,000 frames a second those are exact."""
    duration = len(video.frames) * video.frame_seconds
    return {
        "fps": 1000,
        "frames_indices": [round(1000 * seconds) for seconds in video.timestamps_seconds],
        "total_num_frames": max(round(1000 * duration), 1),
        "duration": duration,
    }


def _concatenate(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Join along the first axis, and pad the others with zeros, as processors do in a batch."""
    shape = (sum(map(len, tensors)), *np.max([tensor.shape for tensor in tensors], axis=0)[1:].tolist())
    out = allocate(shape, tensors[0].numpy().dtype.type)
    start = 0
    for tensor in tensors:
        rows = out[start : start + len(tensor)]
        if rows.shape != tensor.shape:
            rows[...] = 0
        rows[tuple(map(slice, tensor.shape))] = tensor.numpy()
        start += len(tensor)
    return outbound(out)
