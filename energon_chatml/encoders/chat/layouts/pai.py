"""The batches that `get_batch` reads in Pai-Megatron-Patch's Qwen2.5-VL and Qwen3-VL scripts."""

from typing import TYPE_CHECKING

import numpy as np

from ....errors import UserError
from ...batches import Batch
from ..families import ModelFamily
from ..families.qwen_vl import QwenVL
from .base import Layout
from .leaks import Config
from .rows import Rows, as_batch

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MEDIA_NAMES = {
    "pixel_values": "imgs",
    "pixel_values_videos": "videos",
    "image_grid_thw": "image_thw_grids",
    "video_grid_thw": "video_thw_grids",
}
_IMAGE_TYPE, _VIDEO_TYPE = 1, 2


class PaiLayout(Layout):
    """Pai makes its loss mask from the labels, and its attention mask from the ids, by the pad token."""

    name = "pai"
    carries_answers = False

    def check_model(self, tokenizer: "PreTrainedTokenizerBase", family: ModelFamily) -> None:
        if not isinstance(family, QwenVL):
            raise UserError('layout="pai" needs the whole processor of Qwen2.5-VL or Qwen3-VL. Pass that.')
        if tokenizer.pad_token_id in (None, tokenizer.eos_token_id):
            raise UserError(
                f"The pad token is {tokenizer.pad_token!r} and the end token {tokenizer.eos_token!r}. Pai "
                "never trains on the pad token, so the two must differ. Use the instruct model's processor."
            )

    def check_can_pack(self, model_config: Config | None, family: ModelFamily) -> None:
        raise UserError("Pai's get_batch takes a row for one sample, so packs would leak. Leave packing off.")

    def batch(self, rows: Rows, packed: bool) -> Batch:
        pad_id = rows.geometry.pad_id
        # Pai's get_rope_index fails on a row that is all padding, so an empty row starts with another id.
        rows.inputs[~rows.is_token[:, 0], 0] = int(pad_id == 0)
        types = rows.token_types()["mm_token_type_ids"]
        return as_batch(
            text=rows.inputs,
            target=np.where(rows.trained, rows.targets, pad_id),
            image_input_mask=types == _IMAGE_TYPE,
            video_input_mask=types == _VIDEO_TYPE,
            **{_MEDIA_NAMES.get(name, name): tensor for name, tensor in rows.media(keep_empty=True).items()},
        )
