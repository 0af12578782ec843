"""The batches that Hugging Face's models take as keyword arguments."""

import itertools
from typing import Any

import numpy as np

from ...batches import Batch
from ..sequences import TokenSequence
from .base import Layout
from .rows import Geometry, Rows, as_batch


class HuggingFaceLayout(Layout):
    name = "hf"
    shift = 0
    pads_to_longest = True

    def arrange(
        self, rows: list[list[TokenSequence]], geometry: Geometry, packed: bool
    ) -> tuple[list[list[TokenSequence]], int]:
        # FlashAttention sees the samples' boundaries only in a batch of one row.
        rows = [list(itertools.chain(*rows))] if packed else [row for row in rows if row] or [[]]
        return rows, max(geometry.pad_multiple, *(sum(map(geometry.padded_length, row)) for row in rows))

    def batch(self, rows: Rows, packed: bool) -> Batch:
        extras: dict[str, Any] = {}
        positions = rows.model_positions()
        if (
            positions.ndim == 3
        ):  # Qwen's models find the samples' boundaries in a first axis of plain positions
            extras["position_ids"] = np.concatenate([rows.positions[None], positions])
        if packed:
            # transformers separates samples where the positions restart, but only without a mask or a cache.
            extras = {"position_ids": positions, **extras, "use_cache": False}
        else:
            rows.is_token[:, 0] = True  # a filler's row must attend to something
            extras["attention_mask"] = rows.is_token.astype(np.int64)
        if not rows.trained.any():
            extras["num_items_in_batch"] = 1  # makes the loss 0, where a mean over no tokens would be NaN
        return as_batch(
            input_ids=rows.inputs,
            labels=rows.labels(),
            **extras,
            **rows.token_types(),
            **rows.media(keep_empty=False),
        )
