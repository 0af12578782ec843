"""The batches of Megatron-Bridge's steps."""

import itertools

import numpy as np

from ...batches import Batch, VisualInputs
from .base import Layout
from .rows import Rows, as_batch, boundaries


class BridgeLayout(Layout):
    name = "bridge"

    def batch(self, rows: Rows, packed: bool) -> Batch:
        media = rows.media(keep_empty=False)
        if media:
            media.update(as_batch(**rows.token_types()))
        # Bridge's models compute M-RoPE themselves, from the grids.
        arrays = {
            "input_ids": rows.inputs,
            "labels": rows.labels(),
            "loss_mask": rows.trained.astype(np.float32),
            "position_ids": rows.positions,
        }
        if packed:
            arrays = {name: array.reshape(1, -1) for name, array in arrays.items()}
            lengths, padded = zip(*itertools.chain(*rows.segments), strict=True)
            for side in ("q", "kv"):
                arrays[f"cu_seqlens_{side}"] = boundaries(lengths)
                arrays[f"cu_seqlens_{side}_padded"] = boundaries(padded)
                arrays[f"max_seqlen_{side}"] = np.array(max(padded), np.int32)
            media.update((name, media[name].reshape(1, -1)) for name in rows.token_types() if name in media)
        return as_batch(**arrays, attention_mask=None, visual_inputs=VisualInputs(**media) if media else None)
