"""Rows of sequences as the arrays that every layout starts from."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from ...batches import Batch
from ...transport import outbound
from ..families.base import ModelFamily
from ..sequences import TokenSequence

IGNORED_LABEL = -100


@dataclass(frozen=True)
class Geometry:
    seq_length: int
    pad_multiple: int
    pad_id: int
    #: 1 where labels are shifted: a sequence's last token is then no input, and its first no label.
    shift: int

    def padded_length(self, sequence: TokenSequence) -> int:
        return -(-(len(sequence.ids) - self.shift) // self.pad_multiple) * self.pad_multiple

    def longest(self, rows: list[list[TokenSequence]]) -> int:
        """The least width that holds each of the rows. It is never 0, even if all are empty."""
        return max(self.pad_multiple, *(sum(map(self.padded_length, row)) for row in rows))


class Rows:
    """Rows of sequences as [rows, width] arrays. A row's unused end is a segment of its own."""

    def __init__(
        self, rows: list[list[TokenSequence]], width: int, geometry: Geometry, family: ModelFamily
    ) -> None:
        shape, shift = (len(rows), width), geometry.shift
        self.inputs = np.full(shape, geometry.pad_id, np.int64)
        self.targets = self.inputs.copy()
        self.trained = np.zeros(shape, bool)
        self.is_token = np.zeros(shape, bool)
        self.positions = np.empty(shape, np.int64)
        #: For each row, each segment's length without and with its padding.
        self.segments: list[list[tuple[int, int]]] = [[] for _ in rows]
        self.geometry, self.family = geometry, family
        #: For each row, each sequence with the cells that its tokens take.
        self.placed: list[list[tuple[slice, TokenSequence]]] = [[] for _ in rows]
        self._with_media: list[tuple[int, slice, TokenSequence]] = []
        counting = np.arange(width)
        for row, sequences in enumerate(rows):
            start = 0
            for sequence in sequences:
                length, padded = len(sequence.ids) - shift, geometry.padded_length(sequence)
                cells = slice(start, start + length)
                self.inputs[row, cells] = sequence.ids[:length]
                self.targets[row, cells] = sequence.ids[shift:]
                self.trained[row, cells] = sequence.trained[shift:]
                if not shift:  # the model shifts, so the sample before would have to predict this token
                    self.trained[row, start] = False
                self.is_token[row, cells] = True
                self.positions[row, start : start + padded] = counting[:padded]
                self.segments[row].append((length, padded))
                self.placed[row].append((cells, sequence))
                if sequence.media:
                    self._with_media.append((row, cells, sequence))
                start += padded
            if start < width:
                self.positions[row, start:] = counting[: width - start]
                self.segments[row].append((width - start, width - start))

    def model_positions(self) -> np.ndarray:
        """[rows, width], or [3, rows, width] for M-RoPE."""
        if not self.family.has_mrope:
            return self.positions
        positions = np.stack([self.positions] * 3, dtype=self.family.position_dtype, casting="unsafe")
        for row, cells, sequence in self._with_media:
            own = self.family.positions(sequence.ids, sequence.media)
            positions[:, row, cells] = own[:, : cells.stop - cells.start]
        return positions

    def labels(self) -> np.ndarray:
        return np.where(self.trained, self.targets, IGNORED_LABEL)

    def loss_mask(self) -> np.ndarray:
        """The weight of each label, as float32: 0 where it isn't trained, and elsewhere usually 1."""
        mask = self.trained.astype(np.float32)
        for row, placed in enumerate(self.placed):
            for cells, sequence in placed:
                if sequence.weights is not None:
                    mask[row, cells] *= sequence.weights[self.geometry.shift :]
        return mask

    def media(self, *, keep_empty: bool) -> dict[str, torch.Tensor]:
        decoded = [entry for _, _, sequence in self._with_media for entry in sequence.decoded]
        tensors = self.family.collate(decoded)
        return {name: tensor for name, tensor in tensors.items() if keep_empty or len(tensor)}

    def token_types(self) -> dict[str, np.ndarray]:
        return self.family.token_types(self.inputs)


def as_batch(**values: object) -> Batch:
    """A batch in which each numpy array has become a tensor that can leave a worker."""
    return Batch(
        (name, outbound(value) if isinstance(value, np.ndarray) else value) for name, value in values.items()
    )


def boundaries(lengths: Iterable[int]) -> np.ndarray:
    """Where each segment starts, and where the last ends: [3, 2] gives [0, 3, 5]."""
    return np.array([0, *itertools.accumulate(lengths)], np.int32)
