"""The batches of Megatron-Bridge's steps."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ....errors import UserError
from ....media.images import Picture
from ...batches import Batch, VisualInputs
from ..example import MediaItem
from ..families import ModelFamily
from ..families.gemma import Gemma4
from ..families.glm import Glm4V
from ..families.kimi import KimiK25
from ..families.nemotron import NemotronOmni
from ..families.qwen_omni import QwenOmni
from ..sequences import TokenSequence
from .base import Layout
from .leaks import Config
from .rows import Geometry, Rows, as_batch, boundaries

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class BridgeLayout(Layout):
    """For `vlm_step` and, unpacked, for `qwen3_vl_step`."""

    name = "bridge"
    carries_weights = True

    def check_model(self, tokenizer: "PreTrainedTokenizerBase", family: ModelFamily) -> None:
        if isinstance(family, QwenOmni | NemotronOmni):
            raise UserError(
                "In Megatron-Bridge this model has a step of its own, whose batches we don't make. "
                'Use layout="hf" or "megatron".'
            )

    def check_media(self, media: list[MediaItem], family: ModelFamily) -> None:
        if isinstance(family, KimiK25 | Gemma4) and not all(isinstance(item, Picture) for item in media):
            raise UserError(
                "the sample has video or audio, but Megatron-Bridge gives this model only images. "
                "Train with EnergonTrainer, or drop such samples with a transform."
            )

    def check_can_pack(self, model_config: Config | None, family: ModelFamily) -> None:
        if family.has_image_attention:
            raise UserError(
                "Megatron-Bridge builds this model's attention mask over a whole row, so packed samples "
                "would see each other. Leave packing off."
            )

    def batch(self, rows: Rows, packed: bool) -> Batch:
        media = rows.media(keep_empty=False)
        if media or isinstance(rows.family, Glm4V):  # Bridge's GLM needs the token types of plain text too
            token_types = {name: _shaped(types, packed) for name, types in rows.token_types().items()}
            media.update(as_batch(**token_types))
        return as_batch(
            input_ids=_shaped(rows.inputs, packed),
            **_text_fields(rows, packed),
            visual_inputs=VisualInputs(**media) if media else None,
        )


class BridgeQwen3Layout(BridgeLayout):
    """For `qwen3_vl_step`, which pads a batch to the width that the model's parallelism needs."""

    name = "bridge_qwen3_vl"
    pads_to_longest = True

    def check_can_pack(self, model_config: Config | None, family: ModelFamily) -> None:
        raise UserError("qwen3_vl_step takes no packed batches. vlm_step takes them, for the same models.")

    def arrange(
        self, rows: list[list[TokenSequence]], geometry: Geometry, packed: bool
    ) -> tuple[list[list[TokenSequence]], int]:
        return rows, geometry.longest(rows)


class BridgeTextLayout(Layout):
    """For `gpt_step`, which has another name for the ids."""

    name = "bridge_gpt"
    carries_weights = True
    takes_media = False

    def batch(self, rows: Rows, packed: bool) -> Batch:
        return as_batch(tokens=_shaped(rows.inputs, packed), **_text_fields(rows, packed))


def _text_fields(rows: Rows, packed: bool) -> dict[str, np.ndarray | None]:
    fields: dict[str, np.ndarray | None] = {
        "labels": _shaped(rows.labels(), packed),
        "loss_mask": _shaped(rows.loss_mask(), packed),
        "position_ids": _shaped(rows.positions, packed),  # Bridge's models compute M-RoPE themselves
        "padding_mask": _shaped(~rows.is_token, packed),
        "attention_mask": None,
    }
    if packed:
        lengths, padded = zip(*_segments(rows), strict=True)
        for side in ("q", "kv"):
            fields[f"cu_seqlens_{side}"] = boundaries(lengths)
            fields[f"cu_seqlens_{side}_padded"] = boundaries(padded)
            fields[f"max_seqlen_{side}"] = np.array(max(padded), np.int32)
        fields["pad_between_seqs"] = np.array(lengths != padded)
    return fields


def _segments(rows: Rows) -> Iterator[tuple[int, int]]:
    """Each sample's length without and with its padding, in which a row's unused end is counted.

    Under `vlm_step`, the difference between the two is all that tells an MoE router of padding. Bridge
    refuses a segment without tokens, so an empty row claims one.
    """
    for segments, is_token in zip(rows.segments, rows.is_token, strict=True):
        *others, (length, padded) = segments
        if not others and not is_token[0]:
            length = 1
        elif not is_token[-padded]:  # the last segment is the unused end
            length, padded = others[-1][0], others.pop()[1] + padded
        yield from (*others, (length, padded))


def _shaped(array: np.ndarray, packed: bool) -> np.ndarray:
    """Bridge takes a packed batch as a single row."""
    return array.reshape(1, -1) if packed else array
