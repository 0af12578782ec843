"""The batches of Megatron-LM's `pretrain_gpt.py`."""

import numpy as np

from ...batches import Batch
from .base import Layout
from .rows import Rows, as_batch, boundaries


class MegatronLayout(Layout):
    name = "megatron"
    needs_positions = True

    def batch(self, rows: Rows, packed: bool) -> Batch:
        lengths = [[padded for _, padded in segments] for segments in rows.segments]
        most = max(map(len, lengths))
        return as_batch(
            tokens=rows.inputs,
            labels=rows.targets,
            loss_mask=rows.trained.astype(np.float32),
            position_ids=rows.model_positions(),
            cu_seqlens=np.stack([boundaries(row + [0] * (most - len(row))) for row in lengths]),
            max_seqlen=np.array([max(row) for row in lengths], np.int32),
            **rows.media(keep_empty=True),
        )
