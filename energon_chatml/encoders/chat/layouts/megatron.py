"""The batches of Megatron-LM's `pretrain_gpt.py`."""

from dataclasses import dataclass

import numpy as np

from ....errors import UserError
from ...batches import Batch
from .base import Layout
from .rows import Rows, as_batch, boundaries


@dataclass(frozen=True)
class MegatronLayout(Layout):
    #: False for `pretrain_gpt.py` itself, which passes no media on and takes only plain positions.
    takes_media: bool = True

    name = "megatron"
    needs_positions = True
    carries_weights = True

    def batch(self, rows: Rows, packed: bool) -> Batch:
        lengths = [[padded for _, padded in segments] for segments in rows.segments]
        most = max(map(len, lengths))
        batch = as_batch(
            tokens=rows.inputs,
            labels=rows.targets,
            loss_mask=rows.loss_mask(),
            position_ids=rows.model_positions(),
            cu_seqlens=np.stack([boundaries(row + [0] * (most - len(row))) for row in lengths]),
            max_seqlen=np.array([max(row) for row in lengths], np.int32),
            **rows.token_types(),
            **rows.media(keep_empty=True),
        )
        return MegatronBatch(batch)


class MegatronBatch(Batch):
    """Megatron-Bridge's steps would accept these tensors, and then ignore their media and boundaries.

    Each of those steps begins by asking whether the batch has `cu_seqlens_q`. Megatron-LM never asks.
    """

    def __contains__(self, name: object) -> bool:
        if name == "cu_seqlens_q":
            raise UserError(
                'A Megatron-Bridge step got a batch with layout="megatron", whose media and boundaries it '
                'would ignore. Use energon_chatml.trainers.bridge.ChatMLDatasetConfig, or layout="bridge".'
            )
        return super().__contains__(name)
