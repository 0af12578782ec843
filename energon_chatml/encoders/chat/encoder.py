"""The task encoder for conversations and documents."""

import copy
import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from megatron.energon import Sample

from ...conversation import Media, Turn
from ...errors import DataError, UserError
from ...media.images import Picture
from ..base import require_choice
from ..items import Origin, Size
from ..packing import PackingEncoder
from ..pretrained import model_config, pretrained
from .chats import ChatTokenizer
from .example import Example, MediaItem, read_sample
from .families import ModelFamily, find_family, media_tokens
from .layouts import LAYOUTS, Layout
from .layouts.answers import collate_answers
from .layouts.rows import Geometry, Rows
from .options import check_assignment, check_options, check_subclass
from .sequences import ChatItem, Pair, TokenSequence, stable_id
from .settings import Recipes
from .tasks import Room
from .templates.rendering import find_renderer
from .templates.template import ChatTemplate
from .transforms import Augment, Transform, augmented, transformed
from .weights import refuse_weights, weigh_sample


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

    Each dataset of a blend may set `template_kwargs` to `max_fps` for itself, in its `subflavors`.
    """

    def __init__(
        self,
        processor: Any,
        *,
        seq_length: int,
        task: str = "sft",
        layout: str | Layout = "megatron",
        transforms: Sequence[Transform] = (),
        augment: Augment | None = None,
        on_overflow: str = "truncate",
        weigh_by: str = "tokens",
        context: str = "inference",
        stop_token: str | None = None,
        template_kwargs: dict[str, Any] | None = None,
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
        check_subclass(type(self), ChatMLTaskEncoder, _OPTION_NAMES)
        for name in vars(self).keys() & options.keys():  # a subclass set these before it called this
            check_assignment(self, name, vars(self)[name], ChatMLTaskEncoder, options)
        super().__init__()
        if not isinstance(layout, Layout):
            require_choice("layout", layout, tuple(LAYOUTS))
            layout = LAYOUTS[layout]
        check_options(options, layout)
        processor = pretrained(processor, "AutoProcessor")
        self._options = {**options, "processor": processor}
        self._transforms, self._augment, self._weigh_by = tuple(transforms), augment, weigh_by
        self.task, self.layout = task, layout
        self.always_packs, self.pads_to_longest = layout.always_packs, layout.pads_to_longest
        self.wanted_drops = frozenset({"filtered", "labelled_bad", *["too_long"] * (on_overflow == "skip")})

        self.tokenizer = tokenizer = getattr(processor, "tokenizer", processor)
        render = find_renderer(processor, template_kwargs or {})
        self.template = ChatTemplate(
            tokenizer, render, stop_token=stop_token, media_tokens=media_tokens(processor)
        )
        self.family = ModelFamily()
        if family or (processor is not tokenizer and layout.takes_media):
            self.family = find_family(
                processor,
                self.template,
                family=family,
                as_uint8=pixels == "uint8",
                reduces_jpegs=jpeg_decoding == "reduced",
                tokens_per_second=tokens_per_second,
            )
        if self.family.needs_own_positions and layout.needs_positions:
            raise _no_positions(f"the {layout.name} layout")
        layout.check_model(tokenizer, self.family)

        self._chats = ChatTokenizer(self.template, self.family, splits=context == "inference")
        pad_ids = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
        pad_id = next(token for token in pad_ids if token is not None)
        self.geometry = Geometry(seq_length, pad_multiple, pad_id, layout.shift)
        self.width_step = pad_multiple
        self._dummy = self._make_dummy() if dummy_image else None
        self.capacity = seq_length - (self.geometry.padded_length(self._dummy) if self._dummy else 0)
        if self.capacity < 2:
            raise UserError(f"seq_length is {seq_length}, which leaves no room for a sample. Raise it.")
        room = Room(self.geometry, self.capacity, truncate=on_overflow == "truncate")
        self._recipes = Recipes({**options, "template_kwargs": None}, self._chats, self.family, room)
        self._is_built = True

    def __setattr__(self, name: str, value: Any) -> None:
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

    def length_settings(self, tags: Mapping[str, Any]) -> dict[str, Any]:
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
        if self.family.needs_own_positions:
            raise _no_positions("packing")
        self.layout.check_can_pack(self.model_config(), self.family)

    def example_of(self, sample: Sample, origin: Origin) -> Example:
        """The sample as it is tokenized: after the transforms, and with its dataset's settings applied."""
        conversation, media = read_sample(sample)
        example = Example(conversation, media, conversation.meta, origin.dataset)
        if self._transforms:
            example = transformed(example, self._transforms, origin)
        self._recipes.of(origin.tags).settings.apply(example, self.family)
        return example

    def encode(self, sample: Sample, origin: Origin) -> list[Any]:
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
            sizes = self.size_of(item.chosen), self.size_of(item.rejected)
            total = Size._make(map(sum, zip(*sizes, strict=True)))
            return total if self._packing else total._replace(width=max(size.width for size in sizes))
        tokens, width = len(item.ids) - self.geometry.shift, self.geometry.padded_length(item)
        trained_tokens = int(np.count_nonzero(item.trained[1:]))
        if not item.media:
            return Size(width, tokens, trained_tokens, squared_tokens=tokens**2)
        patches = self.family.patch_counts(item.media)
        return Size(
            width=width,
            tokens=tokens,
            trained_tokens=trained_tokens,
            media_tokens=int(np.count_nonzero(self.is_media(item.ids))),
            squared_tokens=tokens**2,
            patches=sum(patches),
            squared_patches=sum(count**2 for count in patches),
        )

    def tokens_of(self, item: ChatItem) -> list[np.ndarray]:
        arrays: list[np.ndarray] = []
        for one in item.sequences:
            # A run must resume on another day too, so the prompts don't count if they hold today's date.
            arrays += one.ids[one.trained] if self.template.writes_date else one.ids, one.trained
            if one.weights is not None:
                arrays.append(one.weights)
        return arrays

    def is_media(self, ids: np.ndarray) -> np.ndarray:
        return self.template.is_media(ids)

    def freeze(self, item: ChatItem) -> bytes | None:
        return None if isinstance(item, Pair) or item.media or self.task != "sft" else item.to_bytes()

    def thaw(self, data: bytes) -> TokenSequence:
        return TokenSequence.from_bytes(data)

    def decode(self, item: ChatItem, seed: int | None) -> Any:
        first = item.sequences[0]
        changes: dict[str, Any] = {} if first.label is None else {"pair_id": stable_id(item)}
        if first.media:
            media = (
                first.media
                if seed is None or not self._augment
                else augmented(first.media, self._augment, seed)
            )
            changes["decoded"] = self._decode_media(media, first.media_context)
        if isinstance(item, Pair):
            chosen, rejected = (dataclasses.replace(sequence, **changes) for sequence in item.sequences)
            return dataclasses.replace(item, chosen=chosen, rejected=rejected)
        return dataclasses.replace(item, **changes) if changes else item

    def collate(self, rows: list[list[Any]], *, packed: bool) -> Any:
        def arranged(rows: list[list[TokenSequence]]) -> Rows:
            if self._dummy and not _has_image(rows):
                rows = [[*rows[0], self._dummy], *rows[1:]]
            return Rows(*self.layout.arrange(rows, self.geometry, packed), self.geometry, self.family)

        if self.task == "sft":
            batch = self.layout.batch(arranged(rows), packed)
        else:
            batch = collate_answers(
                rows, arranged, self.layout, self.capacity + self.geometry.shift, self.task, packed=packed
            )
        batch.sample_keys = [item.__key__ for row in rows for item in row]
        return batch

    def to_device(self, batch: Any, device: torch.device | str) -> Any:
        moved = super().to_device(batch, device)
        if isinstance(moved, dict):
            self.family.finish(moved["visual_inputs"].__dict__ if moved.get("visual_inputs") else moved)
        return moved

    def _decode_media(self, media: list[MediaItem], context: str | list[str]) -> list[Any]:
        if isinstance(context, str):
            return [self.family.decode(media, context)]
        # A document's items are measured one by one, and some processors size several together otherwise.
        return [self.family.decode([item], own) for item, own in zip(media, context, strict=True)]

    def _make_dummy(self) -> TokenSequence:
        if Media.IMAGE not in self.family.placeholders:
            raise UserError("dummy_image needs a processor that takes images.")
        turns = [Turn("user", [Media.IMAGE]), Turn("assistant", [])]
        return self.decode(
            self._chats.untrained(turns, [Picture.open(np.zeros((56, 56, 3), np.uint8))]), None
        )


_OPTION_NAMES = tuple(inspect.signature(ChatMLTaskEncoder.__init__).parameters)[1:]
_LENGTH_OPTIONS = ("task", "pad_multiple", "on_overflow", "weigh_by", "context")


def _has_image(rows: list[list[TokenSequence]]) -> bool:
    return any(isinstance(item, Picture) for row in rows for sequence in row for item in sequence.media)


def _no_positions(what: str) -> UserError:
    return UserError(
        f"This model has M-RoPE positions that only it can compute, so {what} would be wrong. "
        'Use layout="hf" or "bridge" without packing.'
    )
