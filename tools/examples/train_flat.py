"""Train a tiny random language model on a flat token stream."""

import sys

import torch
from tiny_models import tiny_language_model

from energon_chatml import ChatMLTaskEncoder, build_data_loader


def main(dataset: str, tokenizer_name: str, steps: int = 15) -> list[float]:
    encoder = ChatMLTaskEncoder(tokenizer_name, seq_length=128, layout="flat")
    model = tiny_language_model(encoder.tokenizer)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    losses = []
    for step, batch in zip(range(steps), build_data_loader(dataset, encoder, batch_size=2), strict=False):
        # Positions that restart at each segment keep the segments from attending to each other.
        positions = torch.cat([torch.arange(size) for size in batch.sizes])
        logits = model(torch.from_numpy(batch.x)[None], position_ids=positions[None], use_cache=False).logits[
            0
        ]
        trained = slice(None) if batch.y_mask is None else batch.y_mask
        loss = torch.nn.functional.cross_entropy(logits[trained], torch.from_numpy(batch.y[trained]))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"step {step}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main(*sys.argv[1:])
