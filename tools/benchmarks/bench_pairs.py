"""Captioned images, audio and flat token streams, beside hand-written loaders."""

import json
import random
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
import torch
import transformers
from bench_data import Contender, chats, photographs, prose, race
from chat_models import qwen_chat_tokenizer
from PIL import Image
from shards import noise, sound, write_dataset
from torch.utils.data import DataLoader, Dataset, IterableDataset

from energon_chatml import (
    AudioTextTaskEncoder,
    CaptionedImageTaskEncoder,
    ChatMLTaskEncoder,
    build_data_loader,
)

ROWS_IN_A_BATCH, ROW_TOKENS = 4, 4096


class Endless(Dataset):
    def __init__(self, load: Callable[[int], Any]) -> None:
        self.load = load

    def __len__(self) -> int:
        return 10**7

    def __getitem__(self, index: int) -> Any:
        return self.load(index)


def ours(path: Path, encoder: Any, batch_size: int) -> Contender:
    return lambda: build_data_loader(path, encoder, batch_size=batch_size), lambda batch: len(
        batch.sample_keys
    )


def loose_files(folder: Path, contents: list[bytes]) -> list[Path]:
    paths = [folder / f"file-{number}" for number in range(len(contents))]
    for path, data in zip(paths, contents, strict=True):
        path.write_bytes(data)
    return paths


def captioned_images(scratch: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    processor, rng = transformers.CLIPImageProcessor(), random.Random(0)
    captions = [prose(rng, rng.randint(5, 30)) for _ in range(480)]

    def collate(pairs: list[tuple[torch.Tensor, str]]) -> dict[str, Any]:
        tokens = tokenizer(
            [text for _, text in pairs], truncation=True, max_length=77, padding=True, return_tensors="pt"
        )
        return {**tokens, "pixel_values": torch.cat([pixels for pixels, _ in pairs])}

    for what, sizes, target in (
        ("mixed", [(500, 375), (640, 480), (800, 1067), (1024, 683), (1600, 1200), (2048, 1365)], 2),
        ("500×375", [(500, 375)], 2),
        ("2048×1365", [(2048, 1365)], 2),
    ):
        folder, photos = Path(tempfile.mkdtemp(dir=scratch)), photographs(sizes, 12)
        files = loose_files(folder, photos)
        write_dataset(
            folder,
            ({"jpg": photos[n % 12], "txt": text} for n, text in enumerate(captions)),
            "captioned_image",
        )

        def load(index: int, files: list[Path] = files) -> tuple[torch.Tensor, str]:
            image = Image.open(files[index % 12]).convert("RGB")
            return processor(images=image, return_tensors="pt")["pixel_values"], captions[index % 480]

        baseline = (
            lambda load=load: DataLoader(Endless(load), 32, num_workers=2, collate_fn=collate),
            lambda batch: 32,
        )
        for pixels in ("float32", "uint8"):
            encoder = CaptionedImageTaskEncoder(tokenizer, processor, caption_max_len=77, pixels=pixels)
            race(
                f"Captioned images, {what}, {pixels}",
                baseline,
                ours(folder, encoder, 32),
                "images/s",
                target=target,
                seconds=1.5,
            )


def audio(scratch: Path) -> None:
    for seconds, audio_format, target in (
        (10, "WAV", 2),
        (60, "WAV", 5),
        (10, "FLAC", None),
        (60, "FLAC", 5),
        (60, "MP3", 5),
    ):
        folder = Path(tempfile.mkdtemp(dir=scratch))
        clips = [
            sound(noise(seconds, 44100, channels=2, seed=seed) / 8, 44100, audio_format) for seed in range(4)
        ]
        files = loose_files(folder, clips)
        write_dataset(
            folder, ({audio_format.lower(): clips[n % 4], "txt": "Rain"} for n in range(64)), "audio_text"
        )

        def load(index: int, files: list[Path] = files) -> dict[str, Any]:
            samples, rate = soundfile.read(files[index % 4], dtype="float32")
            waveform = soxr.resample((samples[:, 0] + samples[:, 1]) / 2, rate, 32000)
            start = random.randint(0, len(waveform) - 160_000)
            return {"text": "Rain", "waveform": waveform[None, start : start + 160_000]}

        baseline = lambda load=load: DataLoader(Endless(load), 16, num_workers=2), lambda batch: 16
        race(
            f"5 s crops of {seconds} s stereo {audio_format}",
            baseline,
            ours(folder, AudioTextTaskEncoder(), 16),
            "clips/s",
            target=target,
            seconds=1.5,
        )


class FlatLoop(IterableDataset):
    """Tokenizes each row of a JSONL file, and flattens lists."""

    def __init__(self, path: Path, tokenizer: Any) -> None:
        self.path, self.tokenizer = path, tokenizer

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        x: list[int] = []
        y: list[int] = []
        size = ROWS_IN_A_BATCH * ROW_TOKENS
        while True:
            for line in self.path.read_text().splitlines():
                row = json.loads(line)
                if "text" in row:
                    ids = [*self.tokenizer.encode(row["text"]), self.tokenizer.eos_token_id]
                else:
                    ids = self.tokenizer.apply_chat_template(row["conversations"])["input_ids"]
                x += ids[:-1]
                y += ids[1:]
                if len(x) >= size:
                    yield np.array(x[:size]), np.array(y[:size])
                    x, y = x[size:], y[size:]


def flat(scratch: Path) -> None:
    tokenizer, rng = qwen_chat_tokenizer(), random.Random(0)
    documents = [
        {"json": {"text": prose(rng, int(rng.lognormvariate(5.5, 0.9)) % 9000 + 5)}} for _ in range(20_000)
    ]
    encoder = ChatMLTaskEncoder(tokenizer, seq_length=ROW_TOKENS, layout="flat")
    for what, samples in (("documents", documents), ("chats", list(chats(20_000, words=100)))):
        folder = write_dataset(Path(tempfile.mkdtemp(dir=scratch)), samples)
        (folder / "rows.jsonl").write_text("".join(json.dumps(sample["json"]) + "\n" for sample in samples))
        rows = FlatLoop(folder / "rows.jsonl", tokenizer)
        baseline = lambda rows=rows: DataLoader(rows, None, num_workers=2), lambda batch: len(batch[0])
        loader = ours(folder, encoder, ROWS_IN_A_BATCH)[0], lambda batch: np.count_nonzero(batch.x | batch.y)
        race(f"Flat batches of {what}", baseline, loader, "tokens/s", target=2, seconds=3)


PARTS = {part.__name__: part for part in (captioned_images, audio, flat)}


def main(names: Iterable[str] = PARTS) -> None:
    torch.set_num_threads(1)
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[name](Path(scratch))


if __name__ == "__main__":
    main(sys.argv[1:] or PARTS)
