"""The task encoder for conversations and documents."""

import copy
import dataclasses
import inspect
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from megatron.energon import Sample

from ..._energon.names import Tags
from ...errors import DataError, UserError
from ..items import Origin, Size
from ..packing import PackingEncoder
from ..pretrained import model_config, pretrained
from .batching import Collator
from .chats import ChatTokenizer
from .example import Example, read_sample
from .families import FamilyOptions, ModelFamily, find_family, media_tokens
from .layouts import Layout
from .layouts.rows import Geometry
from .options import check_assignment, check_options, check_subclass, layout_of, require_positions
from .sequences import ChatItem, Pair, TokenSequence
from .settings import Recipes
from .sizes import identifying_arrays, pair_size, sequence_size
from .tasks import Room
from .templates.rendering import find_renderer
from .templates.template import ChatTemplate
from .transforms import Augment, ExampleTransform, transformed
from .weights import refuse_weights, weigh_sample

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin


class ChatMLTaskEncoder(PackingEncoder):
    """Turns conversations into batches with exact loss masks, using the model's own chat template.

    Args:
        processor: A Hugging Face name, folder, processor or tokenizer.
        seq_length: The number of input tokens in a row.
        task: "sft", "preference" (a chosen and a rejected answer) or "unpaired" (an answer and its label).
        layout: The form of the batches: a name such as "megatron", "bridge" or "hf", or a `Layout`.
        transforms: Functions `f(example, rng)` that return an `Example`, or None to drop it.
        augment: A function `g(pixels, rng)` that returns pixels of the same size, in training only.
        on_overflow: For a chat that is too long: "truncate" it, "skip" it, or stop with an "error".
        weigh_by: What counts equally in the loss: "tokens", "samples", or between them "sqrt_tokens".
        context: "inference" trains each turn after the prompt that the model would be given, which may take
            several sequences. "whole_chat" trains one rendering of the chat, whatever that leaves out.
        stop_token: The token that ends an answer, where it isn't the template's own.
        template_kwargs: Variables for the chat template, such as `enable_thinking`.
        train_on: "all_turns" of the assistant, or its "last_turn".
        system: The system prompt of the chats that have none.
        min_pixels, max_pixels: The pixel budget of each image and frame.
        max_frames, max_fps: Limits to which videos are thinned evenly.
        pad_multiple: Pads each sample to a multiple of this. Context parallelism needs 2 · cp · tp.
        pixels: "float32", or "uint8" for compact pixels that `to_device` finishes.
        jpeg_decoding: "exact", or "reduced" to decode a large JPEG at a smaller scale before shrinking it.
        dummy_image: Adds a small image without loss to a batch that has none, so that the vision tower
            runs on every rank.
        family: A subclass of `ModelFamily`, in place of the one that is found for the processor.
        tokens_per_second: Qwen2.5-VL's rate of time positions. By default that of the config.json beside
            the processor, or else 2, as in the released models.

    Each dataset of a blend may override the options from `template_kwargs` through `max_fps`, in its
    `subflavors`.
    """

    def __init__(
        self,
        processor: "str | os.PathLike[str] | ProcessorMixin | PreTrainedTokenizerBase",
        *,
        seq_length: int,
        task: str = "sft",
        layout: str | Layout = "megatron",
        transforms: Sequence[ExampleTransform] = (),
        augment: Augment | None = None,
        on_overflow: str = "truncate",
        weigh_by: str = "tokens",
        context: str = "inference",
        stop_token: str | None = None,
        template_kwargs: Mapping[str, object] | None = None,
        train_on: str = "all_turns",
        system: str | None = None,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
        max_frames: int | None = None,
        max_fps: float | None = None,
        pad_multiple: int = 1,
        pixels: str = "float32",
        jpeg_decoding: str = "exact",
        dummy_image: bool = False,
        family: type[ModelFamily] | None = None,
        tokens_per_second: float | None = None,
    ) -> None:
        options = {name: value for name, value in locals().items() if name in _OPTION_NAMES}
        check_subclass(self, ChatMLTaskEncoder, options)
        super().__init__()
        self.task, self.layout = task, layout_of(layout)
        check_options(options, self.layout)
        loaded = pretrained(processor, "AutoProcessor")
        self._options = {**options, "processor": loaded}
        self._transforms, self._weigh_by = tuple(transforms), weigh_by
        self.always_packs, self.pads_to_longest = self.layout.always_packs, self.layout.pads_to_longest
        self.wanted_drops = _WANTED_DROPS | {"too_long"} if on_overflow == "skip" else _WANTED_DROPS

        self.tokenizer: PreTrainedTokenizerBase = getattr(loaded, "tokenizer", loaded)
        render = find_renderer(loaded, template_kwargs or {})
        self.template = ChatTemplate(
            self.tokenizer, render, stop_token=stop_token, media_tokens=media_tokens(loaded)
        )
        self.family = ModelFamily()
        if family or (loaded is not self.tokenizer and self.layout.takes_media):
            media_options = FamilyOptions(
                as_uint8=pixels == "uint8",
                reduces_jpegs=jpeg_decoding == "reduced",
                tokens_per_second=tokens_per_second,
            )
            self.family = find_family(loaded, self.template, media_options, family)
        if self.layout.needs_positions:
            require_positions(self.family, f"the {self.layout.name} layout")
        self.layout.check_model(self.tokenizer, self.family)

        self._chats = ChatTokenizer(self.template, self.family, splits=context == "inference")
        self.geometry = Geometry(seq_length, pad_multiple, self.template.pad_id, self.layout.shift)
        self._batches = Collator(self.family, self.layout, self.geometry, task, augment)
        if dummy_image:
            self._batches.add_dummy_image(self._chats)
        self.capacity, self.width_step = self._batches.capacity, pad_multiple
        room = Room(self.geometry, self.capacity, truncate=on_overflow == "truncate")
        # The template holds the encoder's `template_kwargs` already. A recipe has only those of its dataset.
        self._recipes = Recipes({**options, "template_kwargs": None}, self._chats, self.family, room)
        self._is_built = True

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_") and vars(self).get("_is_built"):
            check_assignment(self, name, value, ChatMLTaskEncoder, self._options)
        super().__setattr__(name, value)

    def replace(self, **changes: Any) -> "ChatMLTaskEncoder":
        """A new encoder like this one, with some options changed."""
        encoder = copy.copy(self)
        for name in (*_OPTION_NAMES, "_is_built"):
            encoder.__dict__.pop(name, None)
        ChatMLTaskEncoder.__init__(encoder, **{**self._options, **changes})
        return encoder

    def length_settings(self, tags: Tags) -> dict[str, object]:
        settings = self._recipes.of(tags).settings
        return {
            "seq_length": self.capacity,
            "label shift": self.geometry.shift,
            "weights in the layout": self.layout.carries_weights,
            "packing of pairs": self._packing and self.task == "preference",
            "transforms": self._transforms,
            **{name: self._options[name] for name in _LENGTH_OPTIONS},
            **dataclasses.asdict(settings),
            **self.template.length_settings,
            "the dataset's template_kwargs": settings.template_kwargs,
            **self.family.length_settings(),
        }

    def model_config(self) -> dict[str, Any] | None:
        return model_config(self.tokenizer.name_or_path)

    def check_can_pack(self) -> None:
        require_positions(self.family, "packing")
        self.layout.check_can_pack(self.model_config(), self.family)

    def example_of(self, sample: Sample, origin: Origin) -> Example:
        """The sample as it is tokenized: after the transforms, and with its dataset's settings applied."""
        conversation, media = read_sample(sample)
        example = Example(conversation, media, conversation.meta, origin.dataset)
        if self._transforms:
            example = transformed(example, self._transforms, origin)
        self._recipes.of(origin.tags).settings.apply(example, self.family)
        return example

    def encode(self, sample: Sample, origin: Origin) -> list[ChatItem]:
        example, maker = self.example_of(sample, origin), self._recipes.of(origin.tags).maker
        self.layout.check_media(example.media, self.family)
        try:
            items = maker.items(example, self.task, packed=self._packing)
        except DataError as error:
            if error.reason == "too_long" and self._options["on_overflow"] == "error":
                raise UserError(str(error)) from None
            raise
        if self._weigh_by != "tokens":
            weigh_sample([sequence for item in items for sequence in item.sequences], self._weigh_by)
        if not self.layout.carries_weights:
            refuse_weights(items, self.layout.name)
        return items

    def size_of(self, item: ChatItem) -> Size:
        if isinstance(item, Pair):
            return pair_size(self.size_of(item.chosen), self.size_of(item.rejected), packed=self._packing)
        return sequence_size(item, self.geometry, self.family, self.template)

    def tokens_of(self, item: ChatItem) -> list[np.ndarray]:
        return identifying_arrays(item, self.template)

    def is_media(self, ids: np.ndarray) -> np.ndarray:
        return self.template.is_media(ids)

    def freeze(self, item: ChatItem) -> bytes | None:
        if isinstance(item, Pair) or item.media or self.task != "sft":
            return None
        return item.to_bytes()

    def thaw(self, data: bytes) -> TokenSequence:
        return TokenSequence.from_bytes(data)

    def decode(self, item: ChatItem, seed: int | None) -> ChatItem:
        return self._batches.decode(item, seed)

    def collate(self, rows: list[list[ChatItem]], *, packed: bool) -> Any:
        """The batch is of whatever type the layout makes."""
        return self._batches.collate(rows, packed=packed)

    def to_device(self, batch: Any, device: torch.device | str) -> Any:
        moved = super().to_device(batch, device)
        if isinstance(moved, dict):
            self.family.finish(moved["visual_inputs"].__dict__ if moved.get("visual_inputs") else moved)
        return moved


_OPTION_NAMES = tuple(inspect.signature(ChatMLTaskEncoder.__init__).parameters)[1:]
_LENGTH_OPTIONS = ("task", "pad_multiple", "on_overflow", "weigh_by", "context")
_WANTED_DROPS = frozenset({"filtered", "labelled_bad"})
