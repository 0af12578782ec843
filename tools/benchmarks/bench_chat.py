"""From shards to chat batches, beside Hugging Face and Bridge."""

import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import transformers
from bench_data import AROUND_VGA, Contender, chats, chinese, end_workers, photographs, race, steady_rates
from benchmarking import report
from bridge import qwen_vl_task_encoder_class
from chat_models import qwen_chat_tokenizer, qwen_processor, template
from megatron import energon
from shards import write_dataset

from energon_chatml import ChatMLTaskEncoder, build_data_loader

PIXELS = ("float32", "uint8")


class ProcessorEncoder(energon.TaskEncoder):
    """The least that a user can write: call the processor, then pad. It doesn't even make a loss mask."""

    decoder = energon.SampleDecoder(image_decode="pil")

    def __init__(self, processor: Any) -> None:
        self.processor = processor

    def encode_sample(self, sample: Any) -> dict[str, Any]:
        turns = json.loads(sample.conversation)["conversations"]
        media = [{"type": "image"}] * len(sample.imgs) + [{"type": "video"}] * len(sample.videos)
        question = turns[0]["content"].replace("<image>", "").replace("<video>", "")
        turns[0]["content"] = [*media, {"type": "text", "text": question}]
        text = self.processor.apply_chat_template(turns, tokenize=False)
        inputs = {"videos": sample.videos} if sample.videos else {"images": [sample.imgs]}
        return dict(self.processor(text=[text], return_tensors="pt", **inputs))

    def batch(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        batch = {
            name: torch.cat([sample[name] for sample in samples])
            for name in samples[0]
            if "pixel" in name or "grid" in name or "position" in name
        }
        return {**batch, "input_ids": _pad([sample["input_ids"][0] for sample in samples])}


class TemplateEncoder(energon.TaskEncoder):
    """Text only: `apply_chat_template` with an assistant mask, on TRL's marked template."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.template = tokenizer, template("qwen2_5_training")

    def encode_sample(self, sample: Any) -> dict[str, Any]:
        turns = json.loads(sample.conversation)["conversations"]
        return dict(
            self.tokenizer.apply_chat_template(
                turns, chat_template=self.template, return_assistant_tokens_mask=True
            )
        )

    def batch(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            name: _pad([torch.tensor(sample[name]) for sample in samples])
            for name in ("input_ids", "assistant_masks")
        }


def _pad(rows: list[torch.Tensor]) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def stock_loader(path: Path, encoder: Any, batch_size: int, workers: int = 2, **settings: Any) -> Any:
    config = energon.WorkerConfig(rank=0, world_size=1, num_workers=workers)
    dataset = energon.get_train_dataset(
        path,
        worker_config=config,
        task_encoder=encoder,
        batch_size=batch_size,
        shuffle_buffer_size=None,
        max_samples_per_sequence=32,
        **settings,
    )
    return energon.get_savable_loader(dataset)


def stock(path: Path, encoder: Any, batch_size: int, **settings: Any) -> Contender:
    return lambda: stock_loader(path, encoder, batch_size, **settings), lambda batch: len(batch["input_ids"])


def ours(
    path: Path, processor: Any, batch_size: int, *, workers: int = 2, pack: bool = False, **settings: Any
) -> Contender:
    encoder = ChatMLTaskEncoder(processor, **{"seq_length": 4096, **settings})
    return lambda: build_data_loader(
        path, encoder, batch_size=batch_size, num_workers=workers, pack=pack
    ), lambda batch: len(batch.sample_keys)


def dataset(scratch: Path, samples: Iterable[Any]) -> Path:
    return write_dataset(Path(tempfile.mkdtemp(dir=scratch)), samples)


def images(scratch: Path) -> None:
    processor, path = (
        qwen_processor(),
        dataset(scratch, chats(1000, photos=photographs(AROUND_VGA, 64), images=1)),
    )
    baseline = stock(path, ProcessorEncoder(processor), 8)
    encoder = ChatMLTaskEncoder(processor, seq_length=4096, layout="hf")
    race("Image chats, float32, through get_train_dataset", baseline, stock(path, encoder, 8), "samples/s")
    bridge = stock(path, qwen_vl_task_encoder_class()(processor.tokenizer, processor), 8, workers=0)
    race(
        "Image chats, uint8, no workers, against Bridge",
        bridge,
        ours(path, processor, 8, workers=0, pixels="uint8"),
        "samples/s",
        target=10,
    )


def text(scratch: Path) -> None:
    tokenizer = qwen_chat_tokenizer()
    for what, samples, batch_size, seq_length, target in (
        ("Text chats", chats(20_000, words=100), 16, 2048, 2),
        ("Text chats of 30 words", chats(20_000, exchanges=(1, 1), words=20), 16, 256, None),
        ("Text chats in Chinese", chats(5000, words=100, text=chinese), 16, 4096, None),
        ("Text chats of 200 turns", chats(500, exchanges=(100, 100), words=30), 2, 16384, None),
        ("Text chats of 32,000 tokens", chats(200, exchanges=(8, 8), words=2000), 1, 65536, None),
    ):
        path = dataset(scratch, samples)
        baseline = stock(path, TemplateEncoder(tokenizer), batch_size)
        race(
            what,
            baseline,
            ours(path, tokenizer, batch_size, seq_length=seq_length),
            "samples/s",
            target=target,
        )


def other_media(scratch: Path) -> None:
    processor = qwen_processor()
    frames = photographs([(448, 252)], 32)
    for what, samples, batch_size, seq_length in (
        ("Thumbnails", chats(2000, photos=photographs([(64, 64), (96, 72)], 32), images=1), 16, 1024),
        ("1080p photographs", chats(200, photos=photographs([(1920, 1080)], 8), images=1), 2, 4096),
        ("12-megapixel photographs", chats(40, photos=photographs([(4000, 3000)], 2), images=1), 1, 4096),
        ("PNG", chats(60, photos=photographs([(1280, 720)], 4, "PNG"), images=1), 2, 4096),
        ("WebP", chats(200, photos=photographs(AROUND_VGA, 8, "WEBP"), images=1), 4, 4096),
        ("16 images in a sample", chats(100, photos=frames, images=16), 1, 4096),
        ("16-frame videos", chats(100, photos=frames, frames=16), 1, 4096),
    ):
        _race_pixels(what, dataset(scratch, samples), processor, batch_size, seq_length, seconds=0.5)


def long_videos(scratch: Path) -> None:
    """These need longer, until each worker has touched all of its buffers."""
    path = dataset(scratch, chats(20, photos=photographs([(448, 252)], 32), frames=128))
    _race_pixels("128-frame videos", path, qwen_processor(), 1, 16384, seconds=2)


def _race_pixels(
    what: str, path: Path, processor: Any, batch_size: int, seq_length: int, seconds: float
) -> None:
    contenders = [
        stock(path, ProcessorEncoder(processor), batch_size),
        *(ours(path, processor, batch_size, seq_length=seq_length, pixels=pixels) for pixels in PIXELS),
    ]
    baseline, *rates = steady_rates(contenders, seconds)
    for pixels, rate in zip(PIXELS, rates, strict=True):
        report(f"{what}, {pixels}", baseline, rate, "samples/s")


def general_path(scratch: Path) -> None:
    smolvlm = transformers.AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    path = dataset(scratch, chats(100, photos=photographs(AROUND_VGA, 16), images=1))
    race(
        "SmolVLM, by the general path",
        stock(path, ProcessorEncoder(smolvlm), 1),
        ours(path, smolvlm, 1),
        "samples/s",
    )


def packing(scratch: Path) -> None:
    processor, path = (
        qwen_processor(),
        dataset(scratch, chats(6000, photos=photographs(AROUND_VGA, 64), images=1)),
    )
    encoder = ChatMLTaskEncoder(processor, seq_length=8192, pixels="uint8")
    bridge = qwen_vl_task_encoder_class()(
        processor.tokenizer, processor, max_padding_length=8192, enable_energon_packing=True
    )
    for what, make_loader, steps in (
        ("Bridge, buffer of 200", lambda: stock_loader(path, bridge, 1, packing_buffer_size=200), 4),
        ("Ours, measuring included", lambda: build_data_loader(path, encoder, batch_size=1, pack=True), 600),
        ("Ours, from cached lengths", lambda: build_data_loader(path, encoder, batch_size=1, pack=True), 600),
    ):
        start = time.perf_counter()
        loader = make_loader()
        first_seconds, peak, used = None, 0, []
        for step, batch in zip(range(steps), loader, strict=False):
            first_seconds = first_seconds or time.perf_counter() - start
            if step % 20 == 0:
                peak = max(peak, *map(_added_bytes, multiprocessing.active_children()))
            used.append(
                (batch["tokens" if "tokens" in batch else "input_ids"] != processor.tokenizer.pad_token_id)
                .sum()
                .item()
            )
        end_workers(loader)
        print(
            f"{what}: first batch in {first_seconds:.1f} s, "
            f"{peak / 1e6:,.0f} MB for each worker, packs {np.mean(used) / 8192:.1%} full"
        )


def _added_bytes(worker: Any) -> int:
    """What a worker holds beyond what it shares with the trainer by the fork, its batch buffers included."""
    regions = psutil.Process(worker.pid).memory_maps()
    return sum(region.rss if "memfd" in region.path else region.private_dirty for region in regions)


PARTS = {part.__name__: part for part in (images, text, packing, other_media, long_videos, general_path)}


def main(names: Iterable[str] = PARTS) -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[name](Path(scratch))


if __name__ == "__main__":
    main(sys.argv[1:] or PARTS)
