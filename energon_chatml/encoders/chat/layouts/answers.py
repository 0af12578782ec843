"""Batches of judged answers: what the preference and unpaired tasks add to any layout's batch."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from ...batches import Batch
from ..sequences import Pair, TokenSequence
from .base import Layout
from .rows import Rows, as_batch

#: Starts the names under which TRL's KTO loss looks for each prompt with another prompt's answer.
MISMATCHED = "KL_"
_NAMES_OF_IDS = ("input_ids", "tokens")

SequenceRows = list[list[TokenSequence]]


def collate_answers(
    items: list[list[Any]],
    arranged: Callable[[SequenceRows], Rows],
    layout: Layout,
    max_tokens: int,
    task: str,
    *,
    packed: bool,
) -> Batch:
    """The layout's batch for rows of pairs, or of answers with labels, with the fields that losses need."""

    def lay_out(rows: Rows) -> Batch:
        batch = layout.batch(rows, packed)
        assert isinstance(batch, Batch)  # the encoder refuses layouts that don't carry answers
        _add_answer_fields(batch, rows, layout, packed=packed)
        return batch

    rows = arranged(_rows_of_pairs(items, layout, packed=packed) if task == "preference" else items)
    batch = lay_out(rows)
    if task == "unpaired" and layout.follows_trl:
        twin = lay_out(arranged(_mismatched(rows, max_tokens)))
        if not packed:  # TRL would give the one set of positions to both, so the model must make its own
            batch.pop("position_ids", None)
        for name in batch.keys() & twin.keys() - {"pair_id", "label", "loss_multiplier", "use_cache"}:
            batch[MISMATCHED + name] = twin[name]
    return batch


def _rows_of_pairs(rows: list[list[Pair]], layout: Layout, *, packed: bool) -> SequenceRows:
    """Packed, a pair's answers share a row. Unpacked, each has its own, so there are twice as many."""
    chosen = [[pair.chosen for pair in row] for row in rows]
    rejected = [[pair.rejected for pair in row] for row in rows]
    if layout.follows_trl:  # packed, that layout joins all rows into one
        return chosen + rejected
    if packed:
        return [[sequence for pair in row for sequence in pair.sequences] for row in rows]
    return [row for two in zip(chosen, rejected, strict=True) for row in two]


def _add_answer_fields(batch: Batch, rows: Rows, layout: Layout, *, packed: bool) -> None:
    """Say which cells belong to which answer. The answers are numbered in the order in which they lie."""
    answer_index = np.full(rows.inputs.shape, -1, np.int64)
    answers: list[TokenSequence | None] = []
    ends = []
    for row, placed in enumerate(rows.placed):
        judged = [(cells, sequence) for cells, sequence in placed if sequence.label is not None]
        for cells, sequence in judged:
            answer_index[row, cells] = len(answers)
            answers.append(sequence)
            ends.append(row * answer_index.shape[1] + cells.stop - 1)
        if not judged and not packed:  # losses that go row by row need an entry for an empty one
            answers.append(None)
            ends.append(0)
    if not any(answers) and len(answers) < 2:
        answers, ends = [None, None], [0, 0]
    shape = next((batch[name].shape for name in _NAMES_OF_IDS if name in batch), rows.inputs.shape)
    fields = as_batch(
        completion_mask=rows.trained.astype(np.int64).reshape(shape),
        answer_index=answer_index.reshape(shape),
        answer_end=np.array(ends, np.int64),
        pair_id=np.array([answer.pair_id if answer else -1 for answer in answers], np.int64),
        label=np.array([bool(answer and answer.label) for answer in answers]),
        loss_multiplier=np.array([answer is not None for answer in answers], np.float32),
    )
    batch.update(fields)
    if layout.follows_trl:  # given labels, the model's own loss would imitate the bad answers too
        batch.pop("labels")
        batch.pop("num_items_in_batch", None)


def _mismatched(rows: Rows, max_tokens: int) -> SequenceRows:
    """Each prompt with the answer that comes before its own, from which KTO estimates its KL term."""
    answers = [one.uncut or one for row in rows.placed for _, one in row if one.label is not None]
    others = iter(answers[-1:] + answers[:-1])

    def mismatched(sequence: TokenSequence) -> TokenSequence:
        if sequence.label is None:
            return dataclasses.replace(sequence, decoded=())
        other = next(others)
        prompt, answer = slice(sequence.trained.argmax()), slice(other.trained.argmax(), None)
        ids = np.concatenate([sequence.ids[prompt], other.ids[answer]])[:max_tokens]
        trained = np.concatenate([sequence.trained[prompt], other.trained[answer]])[:max_tokens]
        return dataclasses.replace(sequence, ids=ids, trained=trained, decoded=())  # the media are shared

    return [[mismatched(sequence) for _, sequence in row] for row in rows.placed]
