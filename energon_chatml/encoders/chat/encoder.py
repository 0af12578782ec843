"""The task encoder for conversations and documents."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from megatron.energon import Sample

from ...conversation import Media, Turn
from ...errors import DataError, UserError
from ...media.images import Picture
from ..base import require_choice, require_positive
from ..items import Origin, Size
from ..packing import PackingEncoder
from ..pretrained import model_config, pretrained
from .example import Example, read_sample
from .families import ModelFamily, find_family
from .layouts import LAYOUTS, Layout
from .layouts.rows import Geometry, Rows
from .sequences import SequenceMaker, TokenSequence
from .templates.rendering import Renderer
from .templates.template import ChatTemplate


class ChatMLTaskEncoder(PackingEncoder):
    """Turns conversations into batches with exact loss masks, using the model's own chat template.

    Args:
        processor: A Hugging Face name, folder, processor or tokenizer.
        seq_length: The number of input tokens in a row.
        layout: "megatron", "bridge", "hf" or "flat".
        pixels: "float32", or "uint8" for compact pixels that `to_device` finishes.
        on_overflow: For a chat that is too long: "truncate" whole trailing turns, "skip" it, or "error".
        pad_multiple: Pads each sample to a multiple of this. Context parallelism needs 2 · cp · tp.
        train_on: "all_turns" of the assistant, or its "last_turn".
        dummy_image: Adds a small image without loss to a batch that has none, so that the vision tower
            runs on every rank.
        template_kwargs: Variables for the chat template, such as `enable_thinking`.
        tokens_per_second: Qwen2.5-VL's rate of time positions. By default that of the config.json beside
            the processor, or else 2, as in the released models.
    """

    def __init__(
        self,
        processor: Any,
        *,
        seq_length: int,
        layout: str | Layout = "megatron",
        pixels: str = "float32",
        on_overflow: str = "truncate",
        pad_multiple: int = 1,
        train_on: str = "all_turns",
        dummy_image: bool = False,
        template_kwargs: dict[str, Any] | None = None,
        tokens_per_second: float | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(layout, Layout):
            require_choice("layout", layout, tuple(LAYOUTS))
            layout = LAYOUTS[layout]
        require_choice("pixels", pixels, ("float32", "uint8"))
        require_choice("on_overflow", on_overflow, ("truncate", "skip", "error"))
        require_choice("train_on", train_on, ("all_turns", "last_turn"))
        require_positive(seq_length=seq_length, pad_multiple=pad_multiple)
        if seq_length % pad_multiple:
            raise UserError(
                f"seq_length is {seq_length}, but it must be a multiple of pad_multiple, {pad_multiple}."
            )
        self.layout, self._on_overflow, self._train_on = layout, on_overflow, train_on
        self.always_packs, self.pads_to_longest = layout.always_packs, layout.pads_to_longest
        self.wanted_drops = frozenset({"too_long"} if on_overflow == "skip" else ())

        processor = pretrained(processor, "AutoProcessor")
        self.tokenizer = tokenizer = getattr(processor, "tokenizer", processor)
        self.template = ChatTemplate(tokenizer, _renderer(processor, template_kwargs or {}))
        self._media_ids = np.array(list(self.template.media_tokens.values()), np.uint32)
        self._family = ModelFamily()
        if processor is not tokenizer and layout.takes_media:
            self._family = find_family(
                processor, self.template, as_uint8=pixels == "uint8", tokens_per_second=tokens_per_second
            )
        if self._family.needs_own_positions and layout.needs_positions:
            raise _no_positions(f"the {layout.name} layout")
        layout.check_model(tokenizer, self._family)
        self._make_sequences = SequenceMaker(
            tokenizer,
            self.template,
            self._family,
            truncate=on_overflow == "truncate",
            last_turn_only=train_on == "last_turn",
        )
        pad_id = next(
            token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if token is not None
        )
        self.geometry = Geometry(seq_length, pad_multiple, pad_id, layout.shift)
        self.width_step = pad_multiple
        self._dummy = self._make_dummy() if dummy_image else None
        self.capacity = seq_length - (self.geometry.padded_length(self._dummy) if self._dummy else 0)
        if self.capacity < 2:
            raise UserError(f"seq_length is {seq_length}, which leaves no room for a sample. Raise it.")

    def length_settings(self, tags: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "seq_length": self.capacity,
            "pad_multiple": self.geometry.pad_multiple,
            "label shift": self.geometry.shift,
            "on_overflow": self._on_overflow,
            "train_on": self._train_on,
            **self.template.length_settings,
            **self._family.length_settings(),
        }

    def model_config(self) -> dict[str, Any] | None:
        return model_config(self.tokenizer.name_or_path)

    def check_can_pack(self) -> None:
        if self._family.needs_own_positions:
            raise _no_positions("packing")
        self.layout.check_can_pack(self.model_config(), self._family)

    def encode(self, sample: Sample, origin: Origin) -> list[TokenSequence]:
        example = Example(*read_sample(sample), dataset=origin.dataset)
        try:
            return self._make_sequences(example, max_tokens=self.capacity + self.geometry.shift)
        except DataError as error:
            if error.reason == "too_long" and self._on_overflow == "error":
                raise UserError(str(error)) from None
            raise

    def size_of(self, item: TokenSequence) -> Size:
        tokens = len(item.ids) - self.geometry.shift
        patches = self._family.patch_counts(item.media)
        return Size(
            width=self.geometry.padded_length(item),
            tokens=tokens,
            trained_tokens=int(np.count_nonzero(item.trained[1:])),
            media_tokens=int(np.count_nonzero(item.ids[:, None] == self._media_ids)) if item.media else 0,
            squared_tokens=tokens**2,
            patches=sum(patches),
            squared_patches=sum(count**2 for count in patches),
        )

    def freeze(self, item: TokenSequence) -> bytes | None:
        """Only the pieces of a plain document, which are all ids and all trained."""
        return None if item.media or item.notes or not item.trained.all() else item.ids.tobytes()

    def thaw(self, data: bytes) -> TokenSequence:
        ids = np.frombuffer(data, np.uint32)
        return TokenSequence(ids=ids, trained=np.ones(len(ids), bool))

    def decode(self, item: TokenSequence, seed: int | None) -> TokenSequence:
        if not item.media:
            return item
        return dataclasses.replace(item, decoded=self._family.decode(item.media, item.media_context))

    def collate(self, rows: list[list[TokenSequence]], *, packed: bool) -> Any:
        sequences = list(itertools.chain(*rows))
        has_image = any(isinstance(item, Picture) for sequence in sequences for item in sequence.media)
        if self._dummy and not has_image:
            rows = [[*rows[0], self._dummy], *rows[1:]]
        rows, width = self.layout.arrange(rows, self.geometry, packed)
        batch = self.layout.batch(Rows(rows, width, self.geometry, self._family), packed)
        batch.sample_keys = [sequence.__key__ for sequence in sequences]
        return batch

    def to_device(self, batch: Any, device: torch.device | str) -> Any:
        moved = super().to_device(batch, device)
        if isinstance(moved, dict):
            self._family.finish(moved["visual_inputs"].__dict__ if moved.get("visual_inputs") else moved)
        return moved

    def _make_dummy(self) -> TokenSequence:
        if Media.IMAGE not in self._family.placeholders:
            raise UserError("dummy_image needs a processor that takes images.")
        turns = [Turn("user", [Media.IMAGE]), Turn("assistant", [])]
        sequence, _ = self._make_sequences.untrained(
            turns, [], [Picture.open(np.zeros((56, 56, 3), np.uint8))]
        )
        return self.decode(sequence, None)


def _renderer(processor: Any, options: dict[str, Any]) -> Renderer | None:
    for owner in (processor, getattr(processor, "tokenizer", None)):
        if getattr(owner, "chat_template", None):
            return Renderer(owner, options)
    return None


def _no_positions(what: str) -> UserError:
    return UserError(
        f"This model has M-RoPE positions that only it can compute, so {what} would be wrong. "
        'Use layout="hf" or "bridge" without packing.'
    )
