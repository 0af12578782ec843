"""The batches that Hugging Face's models take as keyword arguments."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from ....errors import UserError
from ...batches import Batch
from ..families import ModelFamily
from ..sequences import TokenSequence
from .base import Layout
from .leaks import Config, reason_to_doubt
from .rows import Geometry, Rows, as_batch, boundaries


@dataclass(frozen=True)
class HuggingFaceLayout(Layout):
    #: Whether packed batches carry the boundaries that linear-attention and state-space kernels read.
    with_boundaries: bool = False
    #: Whether packs are tried on the model itself, so that its config needn't vouch for it.
    is_tried: bool = False

    name = "hf"
    shift = 0
    pads_to_longest = True
    follows_trl = True

    def check_can_pack(self, model_config: Config | None, family: ModelFamily) -> None:
        if self.is_tried:
            return
        remedy = "`encoder = energon_chatml.trainers.huggingface.tried_on(model, encoder)`"
        if family.has_image_attention:
            raise UserError(
                "In a pack, this model would let text see later tokens wherever the first sample has an "
                f"image. Leave packing off, or prepare the model first: {remedy}."
            )
        if model_config is None:
            raise UserError(
                "There is no config.json beside the processor, so it is unknown whether the model keeps "
                "packed samples apart. Save one there with `model.config.save_pretrained(folder)`, or try "
                f"packing on the model first: {remedy}."
            )
        if reason := reason_to_doubt(model_config):
            raise UserError(
                f"Packed samples may see each other in this model, because {reason}. Leave packing off, "
                f"or try it on the model first: {remedy}."
            )

    def arrange(
        self, rows: list[list[TokenSequence]], geometry: Geometry, packed: bool
    ) -> tuple[list[list[TokenSequence]], int]:
        # FlashAttention sees the samples' boundaries only in a batch of one row.
        rows = [list(itertools.chain(*rows))] if packed else [row for row in rows if row] or [[]]
        return rows, geometry.longest(rows)

    def batch(self, rows: Rows, packed: bool) -> Batch:
        extras: dict[str, object] = {}
        positions = rows.model_positions()
        if positions.ndim == 3:
            # Qwen's models find the samples' boundaries in a first axis of plain positions.
            extras["position_ids"] = np.concatenate([rows.positions[None], positions], dtype=positions.dtype)
        if packed:
            # transformers separates samples where the positions restart, but only without a mask or a cache.
            extras = {"position_ids": positions, **extras, "use_cache": False}
            if self.with_boundaries:
                extras.update(_kernel_boundaries([padded for _, padded in rows.segments[0]]))
        else:
            rows.is_token[:, 0] = True  # a filler's row must attend to something
            extras["attention_mask"] = rows.is_token.astype(np.int64)
        batch = as_batch(
            input_ids=rows.inputs,
            labels=rows.labels(),
            **extras,
            **rows.token_types(),
            **rows.media(keep_empty=False),
        )
        if not rows.trained.any():
            # A mean over no tokens would be NaN. Most models divide by the count that they are given.
            batch.update(num_items_in_batch=1, labels=torch.from_numpy(rows.labels()).as_subclass(NoLabels))
        return batch


class NoLabels(torch.Tensor):
    """Labels that are all ignored, and whose mean cross-entropy is 0 even in a model such as Qwen2-Audio."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: tuple[type, ...],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is not torch.nn.functional.cross_entropy:
            return super().__torch_function__(func, types, args, kwargs)
        if (kwargs := dict(kwargs or {})).get("reduction", "mean") == "mean":
            kwargs["reduction"] = "sum"
        return super().__torch_function__(func, types, args, kwargs).as_subclass(torch.Tensor)


def _kernel_boundaries(lengths: list[int]) -> dict[str, np.ndarray | int]:
    return {
        "cu_seq_lens_q": boundaries(lengths),
        "cu_seq_lens_k": boundaries(lengths),
        "max_length_q": max(lengths),
        "max_length_k": max(lengths),
        "seq_idx": np.arange(len(lengths), dtype=np.int32).repeat(lengths)[None],
    }
