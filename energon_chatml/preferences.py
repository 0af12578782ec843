"""Scoring the batches of task="preference" and task="unpaired", in the same way whether packed or not."""

from collections.abc import Mapping
from typing import Any

import torch

from .encoders.chat.layouts.answers import MISMATCHED
from .errors import UserError

#: A `pair_id`, and whether the answer is the chosen or good one.
AnswerKey = tuple[int, bool]


def sum_by_answer(values: torch.Tensor, batch: Mapping[str, Any]) -> torch.Tensor:
    """For each answer, the sum over its trained tokens of `values`, which lie as `completion_mask` does."""
    is_trained = batch["completion_mask"].bool()
    sums = values.new_zeros(len(batch["pair_id"]))
    return sums.index_add(0, batch["answer_index"][is_trained], values[is_trained])


def answer_logps(logits: torch.Tensor, batch: Mapping[str, Any]) -> torch.Tensor:
    """Each answer's log-probability, from a Hugging Face model's logits for a batch in the hf layout."""
    is_trained = batch["completion_mask"][:, 1:].bool()
    losses = torch.nn.functional.cross_entropy(
        logits[:, :-1][is_trained].float(), batch["input_ids"][:, 1:][is_trained], reduction="none"
    )
    sums = losses.new_zeros(len(batch["pair_id"]))
    return sums.index_add(0, batch["answer_index"][:, 1:][is_trained], -losses)


def mismatched(batch: Mapping[str, Any]) -> dict[str, Any]:
    """An unpaired batch with each answer moved on to the next prompt, for the KL term of KTO."""
    if f"{MISMATCHED}input_ids" not in batch:
        raise UserError(
            'The batch has no mismatched answers. They come with task="unpaired" and layout="hf".'
        )
    own = {name: value for name, value in batch.items() if not name.startswith(MISMATCHED)}
    return {name: batch.get(MISMATCHED + name, value) for name, value in own.items()}


def answer_keys(batch: Mapping[str, Any]) -> list[AnswerKey]:
    """The key under which to store each answer's reference score."""
    return list(zip(batch["pair_id"].tolist(), batch["label"].tolist(), strict=True))


def add_reference_scores(batch: dict[str, Any], scores: Mapping[AnswerKey, float]) -> dict[str, Any]:
    """Join stored log-probabilities to a batch, under the names that Bridge or TRL reads. Returns it."""
    keys = answer_keys(batch)
    if missing := [key for key in keys if key[0] != -1 and key not in scores]:
        raise UserError(
            f"There is no reference score for the answer {missing[0]}. An id changes with its sample's "
            "tokens, so score with the same data, processor, seq_length and packing that you train with."
        )
    logps = batch["loss_multiplier"].new_tensor([scores[key] if key[0] != -1 else 0 for key in keys])
    if "labels" in batch:
        batch["ref_logprob_sum"] = logps
        batch["ref_num_tokens"] = sum_by_answer(batch["completion_mask"], batch)
    elif f"{MISMATCHED}input_ids" in batch:
        batch["ref_logps"] = logps
    else:
        batch["ref_chosen_logps"], batch["ref_rejected_logps"] = logps.chunk(2)
    return batch
