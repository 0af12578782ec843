"""Laying rows of sequences out as each trainer's batch."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..batches import Batch, FlatBatch, VisualInputs
from ..transport import outbound
from .media_path import MediaPath
from .sequences import Sequence

IGNORED_LABEL = -100


@dataclass(frozen=True)
class Geometry:
    seq_length: int
    pad_multiple: int
    pad_id: int
    #: 1 where labels are shifted: a sequence's last token is then no input, and its first no label.
    shift: int

    def padded_length(self, sequence: Sequence) -> int:
        return -(-(len(sequence.ids) - self.shift) // self.pad_multiple) * self.pad_multiple


class Rows:
    """Rows of sequences as [rows, width] arrays. A row's unused end is a segment of its own."""

    def __init__(
        self, rows: list[list[Sequence]], width: int, geometry: Geometry, media_path: MediaPath
    ) -> None:
        shape, shift = (len(rows), width), geometry.shift
        self.inputs = np.full(shape, geometry.pad_id, np.int64)
        self.targets = self.inputs.copy()
        self.trained = np.zeros(shape, bool)
        self.is_token = np.zeros(shape, bool)
        self.positions = np.empty(shape, np.int64)
        #: For each row, each segment's length without and with its padding.
        self.segments: list[list[tuple[int, int]]] = [[] for _ in rows]
        self._media_path = media_path
        self._with_media: list[tuple[int, slice, Sequence]] = []
        counting = np.arange(width)
        for row, sequences in enumerate(rows):
            start = 0
            for sequence in sequences:
                length, padded = len(sequence.ids) - shift, geometry.padded_length(sequence)
                cells = slice(start, start + length)
                self.inputs[row, cells] = sequence.ids[:length]
                self.targets[row, cells] = sequence.ids[shift:]
                self.trained[row, cells] = sequence.trained[shift:]
                self.trained[row, start] &= bool(shift)  # or the sample before would have to predict it
                self.is_token[row, cells] = True
                self.positions[row, start : start + padded] = counting[:padded]
                self.segments[row].append((length, padded))
                if sequence.media:
                    self._with_media.append((row, cells, sequence))
                start += padded
            if start < width:
                self.positions[row, start:] = counting[: width - start]
                self.segments[row].append((width - start, width - start))

    def model_positions(self) -> np.ndarray:
        """[rows, width], or [3, rows, width] for M-RoPE."""
        if not self._media_path.has_mrope:
            return self.positions
        positions = np.stack([self.positions] * 3)
        for row, cells, sequence in self._with_media:
            positions[:, row, cells] = self._media_path.positions(sequence.ids, sequence.media)[
                :, : cells.stop - cells.start
            ]
        return positions

    def labels(self) -> np.ndarray:
        return np.where(self.trained, self.targets, IGNORED_LABEL)

    def media(self, *, keep_empty: bool) -> dict[str, torch.Tensor]:
        tensors = self._media_path.collate([sequence.decoded for _, _, sequence in self._with_media])
        return {name: tensor for name, tensor in tensors.items() if keep_empty or len(tensor)}

    def token_types(self) -> dict[str, np.ndarray]:
        return self._media_path.token_types(self.inputs)


def _batch(**values: Any) -> Batch:
    return Batch(
        (name, outbound(value) if isinstance(value, np.ndarray) else value) for name, value in values.items()
    )


def _boundaries(lengths: Any) -> np.ndarray:
    return np.array([0, *itertools.accumulate(lengths)], np.int32)


def megatron(rows: Rows, packed: bool) -> Batch:
    lengths = [[padded for _, padded in segments] for segments in rows.segments]
    most = max(map(len, lengths))
    return _batch(
        tokens=rows.inputs,
        labels=rows.targets,
        loss_mask=rows.trained.astype(np.float32),
        position_ids=rows.model_positions(),
        cu_seqlens=np.stack([_boundaries(row + [0] * (most - len(row))) for row in lengths]),
        max_seqlen=np.array([max(row) for row in lengths], np.int32),
        **rows.media(keep_empty=True),
    )


def bridge(rows: Rows, packed: bool) -> Batch:
    media = rows.media(keep_empty=False)
    if media:
        media.update(_batch(**rows.token_types()))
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
            arrays[f"cu_seqlens_{side}"] = _boundaries(lengths)
            arrays[f"cu_seqlens_{side}_padded"] = _boundaries(padded)
            arrays[f"max_seqlen_{side}"] = np.array(max(padded), np.int32)
        media.update((name, media[name].reshape(1, -1)) for name in rows.token_types() if name in media)
    return _batch(**arrays, attention_mask=None, visual_inputs=VisualInputs(**media) if media else None)


def hf(rows: Rows, packed: bool) -> Batch:
    extras: dict[str, Any] = {}
    positions = rows.model_positions()
    if positions.ndim == 3:  # Qwen's models find the samples' boundaries in a first axis of plain positions
        extras["position_ids"] = np.concatenate([rows.positions[None], positions])
    if packed:
        # transformers separates samples where the positions restart, but only without a mask or a cache.
        extras = {"position_ids": positions, **extras, "use_cache": False}
    else:
        rows.is_token[:, 0] = True  # a filler's row must attend to something
        extras["attention_mask"] = rows.is_token.astype(np.int64)
    if not rows.trained.any():
        extras["num_items_in_batch"] = 1  # makes the loss 0, where a mean over no tokens would be NaN
    return _batch(
        input_ids=rows.inputs,
        labels=rows.labels(),
        **extras,
        **rows.token_types(),
        **rows.media(keep_empty=False),
    )


def flat(rows: Rows, packed: bool) -> FlatBatch:
    sizes = [
        size
        for length, padded in itertools.chain(*rows.segments)
        for size in (length, padded - length)
        if size
    ]
    x, y = (np.where(rows.is_token, array, 0).ravel() for array in (rows.inputs, rows.targets))
    mask = rows.trained.ravel()
    return FlatBatch(x, y, sizes, None if mask.all() else mask, is_pad_only=not rows.is_token.any())


LAYOUTS: dict[str, Callable[[Rows, bool], Any]] = {
    "megatron": megatron,
    "bridge": bridge,
    "hf": hf,
    "flat": flat,
}
