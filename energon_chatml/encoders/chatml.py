"""The task encoder for conversations and documents."""

import contextlib
import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from megatron.energon import MapDataset, Sample, stateless
from megatron.energon.errors import SkipSample

from ..conversation import Media, Turn
from ..errors import DataError, UserError
from ..media.images import Picture
from .base import BaseEncoder, Item, require_choice, require_positive
from .chat.any_processor import AnyProcessorPath
from .chat.inputs import encoded_bytes, read_sample
from .chat.layouts import LAYOUTS, Geometry, Rows
from .chat.media_path import MediaPath
from .chat.packing import pack
from .chat.qwen_vl import QwenVLPath
from .chat.rendering import Renderer
from .chat.sequences import Sequence, SequenceMaker
from .chat.template import ChatTemplate
from .pretrained import pretrained

# Larger media leave the packing buffer and are read again when needed, which costs little beside decoding.
_MAX_BUFFERED_MEDIA_BYTES = 96 << 10


@dataclass(kw_only=True, slots=True)
class Pack(Item):
    sequences: list[Sequence]


class ChatMLTaskEncoder(BaseEncoder):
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
        layout: str = "megatron",
        pixels: str = "float32",
        on_overflow: str = "truncate",
        pad_multiple: int = 1,
        train_on: str = "all_turns",
        dummy_image: bool = False,
        template_kwargs: dict[str, Any] | None = None,
        tokens_per_second: float | None = None,
    ) -> None:
        super().__init__()
        require_choice("layout", layout, tuple(LAYOUTS))
        require_choice("pixels", pixels, ("float32", "uint8"))
        require_choice("on_overflow", on_overflow, ("truncate", "skip", "error"))
        require_choice("train_on", train_on, ("all_turns", "last_turn"))
        require_positive(seq_length=seq_length, pad_multiple=pad_multiple)
        if seq_length % pad_multiple:
            raise UserError(
                f"seq_length is {seq_length}, but it must be a multiple of pad_multiple, {pad_multiple}."
            )
        self.layout, self._on_overflow = layout, on_overflow
        self.always_packs = layout == "flat"

        processor = pretrained(processor, "AutoProcessor")
        self.tokenizer = tokenizer = getattr(processor, "tokenizer", processor)
        self.template = ChatTemplate(tokenizer, _renderer(processor, template_kwargs or {}))
        self._media_path = self._choose_media_path(processor, pixels == "uint8", tokens_per_second)
        self._make_sequences = SequenceMaker(
            tokenizer,
            self.template,
            self._media_path,
            truncate=on_overflow == "truncate",
            last_turn_only=train_on == "last_turn",
        )
        pad_id = next(
            token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if token is not None
        )
        self.geometry = Geometry(seq_length, pad_multiple, pad_id, shift=int(layout != "hf"))
        self._dummy = self._make_dummy() if dummy_image else None
        #: The tokens of a row that samples may take.
        self.capacity = seq_length - (self.geometry.padded_length(self._dummy) if self._dummy else 0)
        if self.capacity < 2:
            raise UserError(f"seq_length is {seq_length}, which leaves no room for a sample. Raise it.")

    def order_settings(self) -> dict[str, Any]:
        return {
            "seq_length": self.capacity,
            "pad_multiple": self.geometry.pad_multiple,
            "label_shift": self.geometry.shift,
        }

    def measure(self, sample: Sample) -> list[Sequence]:
        try:
            return self._make_sequences(*read_sample(sample), max_tokens=self.capacity + self.geometry.shift)
        except DataError as error:
            if error.reason == "too_long" and self._on_overflow == "error":
                raise UserError(str(error)) from None
            raise

    def decode(self, item: Sequence) -> Sequence:
        if item.truncated_from:
            self._counts.add(
                "truncated", f"{item.place}: {item.truncated_from:,} tokens were cut to {len(item.ids):,}."
            )
        if item.is_partly_rendered:
            self._counts.add(
                "partly_rendered", f"{item.place}: the template left out some reasoning or text."
            )
        if item.media_key is not None:
            item.media = self._measured.restore_sample(item.media_key).media
        if not item.media:
            return item
        return dataclasses.replace(item, decoded=self._media_path.decode(item.media, item.media_context))

    def select_samples_to_pack(self, samples: list[Sequence]) -> list[list[Sequence]]:
        multiple = self.geometry.pad_multiple
        lengths = [self.geometry.padded_length(sample) // multiple for sample in samples]
        return [[samples[index] for index in group] for group in pack(lengths, self.capacity // multiple)]

    @stateless
    def pack_selected_samples(self, samples: list[Sequence]) -> Pack:
        if not samples:  # each failed to decode, and has been counted
            raise SkipSample
        return Pack(sequences=samples)

    def collate(self, items: list[Sequence | Pack]) -> Any:
        rows = [list(item.sequences) if isinstance(item, Pack) else [item] for item in items] or [[]]
        sequences = list(itertools.chain(*rows))
        if self._dummy and not any(
            isinstance(item, Picture) for sequence in sequences for item in sequence.media
        ):
            rows[0].append(self._dummy)
        packed = self._packing or any(isinstance(item, Pack) for item in items)
        width = self.geometry.seq_length
        if self.layout == "hf":
            if packed:  # FlashAttention sees the samples' boundaries only in a batch of one row
                rows = [list(itertools.chain(*rows))]
            width = max(
                self.geometry.pad_multiple, *(sum(map(self.geometry.padded_length, row)) for row in rows)
            )
        else:  # these trainers expect the same shape at every step
            rows += [[] for _ in range(len(rows), self._batch_size or 0)]
        batch = LAYOUTS[self.layout](Rows(rows, width, self.geometry, self._media_path), packed)
        batch.sample_keys = [sequence.__key__ for sequence in sequences]
        return batch

    def to_device(self, batch: Any, device: torch.device | str) -> Any:
        moved = super().to_device(batch, device)
        if isinstance(moved, dict):
            self._media_path.finish(moved["visual_inputs"].__dict__ if moved.get("visual_inputs") else moved)
        return moved

    def build_encode_sample(self, dataset: Any, *, worker_config: Any) -> Any:
        self._measured = super().build_encode_sample(dataset, worker_config=worker_config)
        if not self._packing:
            return self._measured
        if self._media_path.needs_own_positions:
            raise _no_positions("packing")
        return MapDataset(
            self._measured, _set_large_media_aside, stateless_map_fn=True, worker_config=worker_config
        )

    def _choose_media_path(
        self, processor: Any, as_uint8: bool, tokens_per_second: float | None
    ) -> MediaPath:
        if processor is self.tokenizer or self.layout == "flat":
            return MediaPath()
        if QwenVLPath.serves(processor):
            rate = tokens_per_second or _configured_tokens_per_second(self.tokenizer.name_or_path)
            return QwenVLPath(processor, as_uint8=as_uint8, tokens_per_second=rate)
        if as_uint8:
            raise UserError(f'pixels="uint8" is for Qwen-VL. Use "float32" with {type(processor).__name__}.')
        path = AnyProcessorPath(processor, self.template)
        if path.needs_own_positions and self.layout == "megatron":
            raise _no_positions("the megatron layout")
        return path

    def _make_dummy(self) -> Sequence:
        if Media.IMAGE not in self._media_path.placeholders:
            raise UserError("dummy_image needs a processor that takes images.")
        turns = [Turn("user", [Media.IMAGE]), Turn("assistant", [])]
        sequence, _ = self._make_sequences.untrained(
            turns, [], [Picture.open(np.zeros((56, 56, 3), np.uint8))]
        )
        return self.decode(sequence)


def _renderer(processor: Any, options: dict[str, Any]) -> Renderer | None:
    for owner in (processor, getattr(processor, "tokenizer", None)):
        if getattr(owner, "chat_template", None):
            return Renderer(owner, options)
    return None


def _configured_tokens_per_second(name: str) -> float:
    from transformers import PretrainedConfig

    with contextlib.suppress(OSError, KeyError):  # a processor needn't have a model beside it
        return PretrainedConfig.get_config_dict(name)[0]["vision_config"]["tokens_per_second"]
    return 2


def _set_large_media_aside(sequence: Sequence) -> Sequence:
    if sequence.media and encoded_bytes(sequence.media) > _MAX_BUFFERED_MEDIA_BYTES:
        sequence.media, sequence.media_key = [], sequence.__restore_key__
    return sequence


def _no_positions(what: str) -> UserError:
    return UserError(
        f"This model has M-RoPE positions that only it can compute, so {what} would be wrong. "
        'Use layout="hf" or "bridge" without packing.'
    )
