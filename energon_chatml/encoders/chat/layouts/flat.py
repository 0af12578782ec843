"""A flat token stream, for mistral-finetune-style loops."""

import itertools

import numpy as np

from ...batches import FlatBatch
from .base import Layout
from .rows import Rows


class FlatLayout(Layout):
    name = "flat"
    always_packs = True
    takes_media = False
    carries_answers = False

    def batch(self, rows: Rows, packed: bool) -> FlatBatch:
        sizes = [
            size
            for length, padded in itertools.chain(*rows.segments)
            for size in (length, padded - length)
            if size
        ]
        x, y = (np.where(rows.is_token, array, 0).ravel() for array in (rows.inputs, rows.targets))
        mask = rows.trained.ravel()
        return FlatBatch(x, y, sizes, None if mask.all() else mask, is_pad_only=not rows.is_token.any())
