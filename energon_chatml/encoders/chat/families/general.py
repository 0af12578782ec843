"""The general model family, which calls whatever Hugging Face processor it is given.

The processor sees only the placeholders of a sample, never users' text. To learn their tokens before
anything is decoded, it is first called on media of the same shapes that hold no pixels.
"""

import math
import re
from typing import TYPE_CHECKING

import numpy as np
import torch

from ....conversation import Media
from ....errors import DataError, UserError
from ....media.audio import Recording
from ....media.images import Picture
from ....media.nested import map_items
from ...pretrained import model_config
from ..example import MediaItem, Video
from ..templates.probing import any_of
from ..templates.template import ChatTemplate
from . import processors
from .allocator import reuse_freed_memory
from .audio import clip_too_long
from .base import Expansion, FamilyOptions, ModelFamily, media_type_of
from .tensors import concatenate_padded

if TYPE_CHECKING:
    from transformers import BatchFeature, ProcessorMixin

_CACHED_SHAPES = 4096
# Some processors work these out from a frame rate of their own, and ignore the frames' times.
_SECONDS_PER_GRID = ("video_second_per_grid", "second_per_grid_ts")

#: For each of a sample's media, the numbers that decide its tokens. See `_shape`.
Shapes = tuple[tuple[float, ...], ...]


class GeneralFamily(ModelFamily):
    def __init__(self, processor: "ProcessorMixin", template: ChatTemplate, options: FamilyOptions) -> None:
        super().__init__(processor, template, options)
        if not template.has_chats:
            raise self.template_needed()
        #: It stands between the runs of placeholders in a prompt, so that their expansions can be told apart.
        self._separator = processor.tokenizer.eos_token
        self._expansions: dict[tuple[str, Shapes], str] = {}
        self._patch_counts: dict[Shapes, list[int]] = {}
        #: The processor's media tensors, each without any rows.
        self._empty: dict[str, torch.Tensor] = {}
        #: For each of its outputs with a value for every token, the values that aren't 0, by token id.
        self._token_types: dict[str, dict[int, int]] = {}
        self._takes_meta_tensors = True
        tower = (model_config(processor.tokenizer.name_or_path) or {}).get("vision_config") or {}
        self._patch_area = (tower["patch_size"] if isinstance(tower.get("patch_size"), int) else 14) ** 2

        rendered = {kind: processors.render_placeholder(template, kind) for kind in Media}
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
        self._prompts = {kind: self._prompt(rendered[kind]) for kind in self.placeholders}
        for kind in self.placeholders:
            self._learn_from_probe(kind, template)
        self._most_seconds = self._find_most_seconds() if Media.AUDIO in self.placeholders else math.inf
        self._settings = processors.describe(
            processor, processors.configured_parts(processor, self.placeholders)
        )

    def length_settings(self) -> dict[str, object]:
        return {**super().length_settings(), **self._settings}

    def patch_counts(self, media: list[MediaItem]) -> list[int]:
        shapes = tuple(map(_shape, media))
        if media and shapes not in self._patch_counts:
            self._expanded("".join(self._prompts[media_type_of(item)] for item in media), media)
        return self._patch_counts.get(shapes, [])

    def expand(self, text: str, media: list[MediaItem]) -> Expansion:
        for item in media:
            if isinstance(item, Recording) and item.seconds > self._most_seconds:
                raise clip_too_long(item, self._most_seconds)
        prompt = self._prompt(text)
        pieces = iter(self._expanded(prompt, media).split(self._separator)[1:])
        return Expansion(self._runs.sub(lambda _: next(pieces), text), context=prompt)

    def decode(self, media: list[MediaItem], context: str) -> dict[str, torch.Tensor]:
        reuse_freed_memory()
        contents = map_items(lambda item: processors.content_of(self.processor, item), media, "media item")
        output = processors.call_processor(self.processor, context, media, contents)
        if self._text_of(output) != self._expanded(context, media):
            raise UserError(
                f"{self._name} gives media of one size a varying number of tokens, so lengths can't be "
                "known before decoding. Turn off its content-dependent settings."
            )
        for name in output.keys() & _SECONDS_PER_GRID:
            frames = self.processor.video_processor.temporal_patch_size
            output[name] = [frames * item.frame_seconds for item in media if isinstance(item, Video)]
        return {name: torch.as_tensor(value) for name, value in output.items() if name in self._empty}

    def collate(self, decoded: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        videos = [sample[name] for sample in decoded for name in sample if "video" in name]
        if len(frame_counts := {video.shape[1] for video in videos if video.ndim == 5}) > 1:
            raise UserError(
                f"A batch has videos of {sorted(frame_counts)} frames, but this model would take padding for "
                "frames. Convert with a --max-frames that every video reaches, or use batch_size=1 unpacked."
            )
        return {
            name: concatenate_padded([sample[name] for sample in decoded if name in sample] or [empty])
            for name, empty in self._empty.items()
        }

    def token_types(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        return {
            name: sum((value * (ids == token) for token, value in values.items()), np.zeros_like(ids))
            for name, values in self._token_types.items()
        }

    def _prompt(self, text: str) -> str:
        """What the processor is given in place of `text`: only its runs of media tokens."""
        return "".join(self._separator + run for run in self._runs.findall(text))

    def _expanded(self, prompt: str, media: list[MediaItem]) -> str:
        """The prompt as the processor expands it for blank media of the same shapes."""
        shapes = tuple(map(_shape, media))
        if (prompt, shapes) not in self._expansions:
            if len(self._expansions) == _CACHED_SHAPES:
                self._expansions.clear()
                self._patch_counts.clear()
            blanks = [
                processors.blank_of(self.processor, item, shape_only=self._takes_meta_tensors)
                for item in media
            ]
            output = processors.call_processor(self.processor, prompt, media, blanks)
            self._expansions[prompt, shapes] = self._text_of(output)
            self._patch_counts[shapes] = self._count_patches(output)
        return self._expansions[prompt, shapes]

    def _count_patches(self, output: "BatchFeature") -> list[int]:
        """The patches of each image or frame, from the grids if there are any, or else from the pixels."""
        counts: list[int] = []
        for grids, pixels in (("image_grid_thw", "pixel_values"), ("video_grid_thw", "pixel_values_videos")):
            shape: tuple[int, ...] = getattr(output.get(pixels), "shape", ())
            if grids in output:
                counts += [h * w for steps, h, w in output[grids].tolist() for _ in range(steps)]
            elif len(shape) >= 4 and shape[-3] == 3:  # [..., channels, height, width]
                counts += [shape[-2] * shape[-1] // self._patch_area] * math.prod(shape[:-3])
            elif len(shape) >= 2:  # [..., patches, values]
                counts += [shape[-2]] * math.prod(shape[:-2])
        return counts

    def _text_of(self, output: "BatchFeature") -> str:
        ids = output["input_ids"][0].tolist()
        return self.processor.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)

    def _find_most_seconds(self) -> float:
        """Whisper's extractor cuts a clip at its `chunk_length`, unless the processor parts it first."""
        if not (seconds := getattr(processors.extractor_of(self.processor), "chunk_length", None)):
            return math.inf
        try:
            whole, double = (
                self._expanded(self._prompts[Media.AUDIO], [_silence(n * seconds)]) for n in (1, 2)
            )
        except DataError:  # the processor refuses a long clip, so none is cut silently
            return math.inf
        return seconds if whole == double else math.inf

    def _learn_from_probe(self, kind: Media, template: ChatTemplate) -> None:
        """Call the processor on one made-up item, to learn which tensors it gives."""
        item, name, prompt = _made_up(kind), self._name, self._prompts[kind]
        try:
            content = processors.content_of(self.processor, item)
            output = processors.call_processor(self.processor, prompt, [item], [content])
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
                self.has_image_attention |= key == "token_type_ids" and bool(value.any())
            elif key == "cross_attention_mask":
                raise UserError(f"{name} is for a cross-attention model, whose batches we can't lay out.")
            else:
                self._empty[key] = value[:0].clone()
                # Most models with such grids have M-RoPE, and refusing to pack is the safe guess.
                self.needs_own_positions |= key.endswith("grid_thw")

        with processors.quiet_transformers():
            try:
                agrees = self._expanded(prompt, [item]) == self._text_of(output)
            except DataError:
                agrees = False
        self._takes_meta_tensors &= agrees
        self._expansions.clear()
        self._patch_counts.clear()


def _made_up(kind: Media) -> MediaItem:
    if kind is Media.AUDIO:
        return _silence(1)
    picture = Picture.open(np.zeros((96, 128, 3), np.uint8))
    return picture if kind is Media.IMAGE else Video([picture] * 4, [0, 0.5, 1, 1.5])


def _silence(seconds: float) -> Recording:
    samples = round(16000 * seconds)
    return Recording(np.zeros((samples, 1), np.float32), 16000, samples)


def _shape(item: MediaItem) -> tuple[float, ...]:
    if isinstance(item, Video):
        return *_shape(item.frames[0]), *item.timestamps_seconds
    return (item.height, item.width) if isinstance(item, Picture) else (item.seconds,)
