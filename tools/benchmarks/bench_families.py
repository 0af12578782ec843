"""From shards to batches for each model family, beside an encoder that calls the family's processor.

python tools/benchmarks/bench_families.py [FAMILY ...]
"""

import gc
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch
import transformers
from bench_chat import PIXELS, ProcessorEncoder, dataset, ours, stock
from bench_data import AROUND_VGA, chats, photographs, steady_rates
from benchmarking import report
from family_processors import build_processor
from qwen import qwen_tokenizer

NAMES = "qwen2_5_vl qwen3_vl qwen2_5_omni qwen3_omni glm46v glm5 kimi internvl nemotron gemma3 gemma4"
_LARGE_PIXELS = ("internvl", "gemma3", "gemma4")


def measure(name: str, path: Path, vocabulary: transformers.PreTrainedTokenizerBase) -> None:
    processor = build_processor(name, small=False, vocabulary=vocabulary)
    batch_size = 2 if name in _LARGE_PIXELS else 8
    contenders = [
        stock(path, ProcessorEncoder(processor), batch_size),
        *(ours(path, processor, batch_size, layout="hf", pixels=pixels) for pixels in PIXELS),
    ]
    baseline, floats, compact = steady_rates(contenders, seconds=0.7)
    is_qwen_vl = name.endswith("_vl")
    report(f"{name}, float32", baseline, floats, "samples/s", target=5 if is_qwen_vl else 3)
    report(f"{name}, uint8", baseline, compact, "samples/s", target=8 if is_qwen_vl else 5)


def main(names: Iterable[str] = ()) -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    vocabulary = qwen_tokenizer()
    gc.freeze()
    with tempfile.TemporaryDirectory() as scratch:
        path = dataset(Path(scratch), chats(400, photos=photographs(AROUND_VGA, 32), images=1))
        for name in names or NAMES.split():
            measure(name, path, vocabulary)


if __name__ == "__main__":
    main(sys.argv[1:])
