"""Times of rows against the planner's cost model. `make gpu` runs it; without a GPU it uses a toy model.

A row is timed as a batch of samples of one length, which is the work that packed attention does. The model
is right where the last column is the same in every line, so it is given relative to the first.
"""

import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
import transformers

from energon_chatml.encoders.items import Size
from energon_chatml.planning.cost import CostModel

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
ROW, HIDDEN, TOWER, LAYERS = (16384, 2048, 1024, 6) if ON_GPU else (4096, 256, 128, 2)


def build_model() -> transformers.PreTrainedModel:
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [24, 20, 20]}
    config = transformers.Qwen3VLConfig(
        text_config={
            **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), HIDDEN // 128),
            "hidden_size": HIDDEN,
            "intermediate_size": 3 * HIDDEN,
            "num_hidden_layers": LAYERS,
            "vocab_size": 4 * HIDDEN,
            "rope_parameters": rope,
        },
        vision_config={
            "hidden_size": TOWER,
            "intermediate_size": 4 * TOWER,
            "num_heads": TOWER // 64,
            "depth": LAYERS,
            "out_hidden_size": HIDDEN,
            "deepstack_visual_indexes": [],
        },
    )
    return transformers.AutoModelForImageTextToText.from_config(config, dtype=DTYPE).to(DEVICE).train()


def seconds(step: Callable[[], None]) -> float:
    times = []
    for _ in range(6 if ON_GPU else 3):
        start = time.perf_counter()
        step()
        if ON_GPU:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def time_row(model: transformers.PreTrainedModel, samples: int, image_tokens: int) -> tuple[float, Size]:
    """The forward and backward time of a row whose samples each have an image of that size, or none."""
    length, patches, side = ROW // samples, 4 * image_tokens, 2 * round(image_tokens**0.5)
    ids = torch.randint(model.config.text_config.vocab_size, (samples, length), device=DEVICE)
    pixels = torch.randn(samples * patches, 3 * 2 * 16 * 16, device=DEVICE, dtype=DTYPE)
    grids = torch.tensor([[1, side, side]] * samples, device=DEVICE)

    def step() -> None:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        if patches:
            loss = loss + model.model.visual(pixels, grids).pooler_output.mean()
        loss.backward()

    squares = {"squared_tokens": samples * length**2, "squared_patches": samples * patches**2}
    return seconds(step), Size(ROW, ROW, patches=samples * patches, **squares)


def main() -> None:
    model = build_model()
    cost, first = CostModel.from_config(model.config.to_dict()), None
    print(torch.cuda.get_device_name() if ON_GPU else "CPU, with a toy model")
    print("| Samples in the row | Image tokens in each | Milliseconds | Time over cost |\n|---|---|---|---|")
    for samples, image_tokens in ((16, 0), (4, 0), (1, 0), (16, ROW // 64), (4, ROW // 16), (1, ROW // 4)):
        taken, size = time_row(model, samples, image_tokens)
        sizes = np.array([size], [(name, np.float64) for name in Size._fields])
        ratio = taken / cost(sizes)[0]
        first = first or ratio
        print(f"| {samples} | {image_tokens} | {1000 * taken:.0f} | {ratio / first:.2f} |", flush=True)


if __name__ == "__main__":
    main()
