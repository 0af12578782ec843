"""Train a tiny random CLIP on captioned images: python tools/examples/train_clip.py DATASET TOKENIZER"""

import sys

import torch
import transformers
from tiny_models import tiny_clip

from energon_chatml import CaptionedImageTaskEncoder, build_data_loader


def main(dataset: str, tokenizer_name: str, steps: int = 30) -> list[float]:
    image_processor = transformers.CLIPImageProcessor(size={"shortest_edge": 64}, crop_size=64)
    encoder = CaptionedImageTaskEncoder(tokenizer_name, image_processor, caption_max_len=77, pixels="uint8")
    model = tiny_clip(encoder.tokenizer, image_size=64)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    losses = []
    for step, batch in zip(range(steps), build_data_loader(dataset, encoder, batch_size=8), strict=False):
        inputs = encoder.to_device(batch, "cpu")
        del inputs["ids"]
        loss = model(**inputs, return_loss=True).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"step {step}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main(*sys.argv[1:])
