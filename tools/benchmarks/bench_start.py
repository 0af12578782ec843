"""From raw JSONL with images to the first packed batch of a run whose every step is known, beside ms-swift.

Both sides use 2 processes, and the clock starts after their imports.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

from bench_data import AROUND_VGA, chats, photographs
from benchmarking import report
from chat_models import qwen_processor

from energon_chatml import ChatMLTaskEncoder, build_data_loader
from energon_chatml.convert import convert

sys.path.append(str(Path(__file__).parents[1] / "examples"))
os.environ.update(LOG_LEVEL="ERROR", HF_DATASETS_OFFLINE="1", HF_UPDATE_DOWNLOAD_COUNTS="0")  # for ms-swift
ROW_TOKENS = 8192


def ours(source: Path, processor: object, scratch: Path) -> float:
    """Returns the clock's time at the first batch."""
    convert(source, scratch / "shards", val=0, workers=2)
    encoder = ChatMLTaskEncoder(processor, seq_length=ROW_TOKENS)
    loader = build_data_loader(
        scratch / "shards", encoder, batch_size=1, pack=True, epochs=1, cache_dir=scratch / "cache"
    )
    next(iter(loader))
    end = time.perf_counter()
    loader.close()
    return end


def swift(source: Path, template: object) -> None:
    """The steps of `swift sft --packing true`."""
    from datasets import Dataset
    from swift.dataset import AddLengthPreprocessor, AutoPreprocessor, LazyLLMDataset, PackingDataset

    rows = Dataset.from_json(str(source), cache_dir=str(source.with_name("arrow")))
    dataset = AutoPreprocessor()(rows, num_proc=2, load_from_cache_file=False)
    dataset = AddLengthPreprocessor(template)(dataset, num_proc=2, load_from_cache_file=False, batch_size=100)
    packs = PackingDataset(template, LazyLLMDataset(dataset, template.encode), packing_length=ROW_TOKENS)
    template.data_collator([packs[0]])


def main(scratch: Path, rows: int = 10_000) -> None:
    os.environ.update(MODELSCOPE_CACHE=str(scratch / "swift"))
    import swift.dataset as _  # noqa: F401
    from swift.model import get_processor
    from swift.template import get_template
    from tiny_models import tiny_qwen_vl

    processor = qwen_processor()
    processor.save_pretrained(scratch / "model")
    model = tiny_qwen_vl(processor)
    model.config.save_pretrained(scratch / "model")
    template = get_template(
        get_processor(str(scratch / "model"), model_type="qwen2_5_vl"),
        template_type="qwen2_5_vl",
        max_length=ROW_TOKENS,
    )
    template.set_mode("train")
    template.dummy_model = model  # for its positions
    for number, photo in enumerate(photographs(AROUND_VGA, 200)):
        (scratch / f"{number}.jpg").write_bytes(photo)
    with open(scratch / "rows.jsonl", "w") as file:
        for number, sample in enumerate(chats(rows)):
            messages = sample["json"]["conversations"]
            messages[0]["content"] = "<image>" + messages[0]["content"]
            print(
                json.dumps({"messages": messages, "images": [str(scratch / f"{number % 200}.jpg")]}),
                file=file,
            )

    start = time.perf_counter()
    swift(scratch / "rows.jsonl", template)
    middle = time.perf_counter()
    seconds = middle - start, ours(scratch / "rows.jsonl", processor, scratch) - middle
    what = f"{rows:,} image chats, {seconds[0]:.1f} s against {seconds[1]:.1f} s"
    report(what, rows / seconds[0], rows / seconds[1], "rows/s", target=15)


if __name__ == "__main__":
    # torchrun sets this too. Without it, ms-swift's forked processes hang.
    if os.environ.get("OMP_NUM_THREADS") != "1":
        os.execve(sys.executable, sys.orig_argv, os.environ | {"OMP_NUM_THREADS": "1"})
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), *map(int, sys.argv[1:]))
