"""Training a tiny model on several ranks, which one process plays in turn."""

from pathlib import Path
from typing import NamedTuple

import torch

from ..encoders.chat.encoder import ChatMLTaskEncoder
from ..loading.checkpoints import LoaderState
from ..loading.loader import build_data_loader

_GLOBAL_BATCH_SIZE = 6


class Checkpoint(NamedTuple):
    model: dict[str, torch.Tensor]
    loader: LoaderState


def train(
    dataset: Path, encoder: ChatMLTaskEncoder, *, ranks: int, steps: int, start: Checkpoint | None = None
) -> tuple[list[float], Checkpoint]:
    """Each step's loss, and a checkpoint after the last. The model guesses a token from the one before."""
    model = torch.nn.Embedding(len(encoder.tokenizer), len(encoder.tokenizer))
    torch.nn.init.zeros_(model.weight)
    loaders = [
        build_data_loader(
            dataset,
            encoder,
            batch_size=_GLOBAL_BATCH_SIZE // ranks,
            global_batch_size=_GLOBAL_BATCH_SIZE,
            pack=True,
            num_workers=0,
            rank=rank,
            world_size=ranks,
        )
        for rank in range(ranks)
    ]
    if start:
        model.load_state_dict(start.model)
        for loader in loaders:
            loader.restore_state_rank(start.loader)

    losses = []
    for _, *batches in zip(range(steps), *loaders, strict=False):
        loss = torch.zeros(())
        for batch in batches:
            trained = batch["loss_mask"] > 0
            logits, labels = model(batch["tokens"][trained]), batch["labels"][trained]
            loss += (
                torch.nn.functional.cross_entropy(logits, labels, reduction="sum") / batch.step_trained_tokens
            )
        [gradient] = torch.autograd.grad(loss, model.weight)
        model.weight.data -= 30 * gradient
        losses.append(loss.item())
    return losses, Checkpoint(model.state_dict(), loaders[0].save_state_rank())
