"""Fine-tune a tiny random Qwen2.5-VL on the CPU, from shards.

energon-chatml demo -o demo
python tools/examples/finetune_qwen_vl.py demo/shapes demo/processor
"""

import sys

import torch
import transformers
from tiny_models import tiny_qwen_vl

from energon_chatml import ChatMLTaskEncoder, build_data_loader
from energon_chatml.trainers.huggingface import tried_on


def main(dataset: str, processor_name: str, steps: int = 20) -> list[float]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    processor = transformers.AutoProcessor.from_pretrained(processor_name)
    model = tiny_qwen_vl(processor).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    encoder = tried_on(model, ChatMLTaskEncoder(processor, seq_length=512, layout="hf", pixels="uint8"))
    loader = build_data_loader(dataset, encoder, batch_size=1, pack=True)
    losses = []
    for step, batch in zip(range(steps), loader, strict=False):
        loss = model(**encoder.to_device(batch, device)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"step {step}: {len(batch.sample_keys)} samples, loss {losses[-1]:.3f}")
    print("Skipped or truncated:", encoder.counts)
    return losses


if __name__ == "__main__":
    main(*sys.argv[1:])
