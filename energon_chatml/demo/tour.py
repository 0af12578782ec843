"""The demo's steps, from raw files to a resumed training run."""

import itertools
import json
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import transformers
from megatron.energon import WorkerConfig, get_loader, get_val_dataset

from ..convert import convert
from ..encoders.chat.encoder import ChatMLTaskEncoder
from ..indexed import tokenize
from ..loading.loader import build_data_loader
from ..patching import patch
from .drawing import draw_dataset
from .processor import toy_processor
from .training import train


def tour(folder: Path, say: Callable[[str], None]) -> None:
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore")  # megatron-core and torch list everything that a GPU would need

    say("1. Draw a dataset")
    source = draw_dataset(folder / "raw")
    rows = [json.loads(line) for line in source.read_text(encoding="utf-8").splitlines()]
    say(f"   {len(rows)} chats about pictures and a video, in {source}")

    say("2. Convert it")
    summary = convert(source, folder / "shapes", val=0.1, workers=1)
    say(f"   {summary.train} train and {summary.val} val samples, {summary.rejected} rejected")

    say("3. Load it through stock Energon")
    alone = WorkerConfig(rank=0, world_size=1, num_workers=0)
    dataset = get_val_dataset(folder / "shapes", split_part="train", worker_config=alone, batch_size=None)
    for sample in itertools.islice(get_loader(dataset), 2):
        media = [f"an image {list(image.shape)}" for image in sample.imgs]
        media += [f"a video of {len(frames)} frames {list(frames[0].shape)}" for frames in sample.videos]
        say(f"   {type(sample).__name__} {sample.__key__}: {', '.join(media)}")

    say("4. Write a .bin/.idx pair, and read it back")
    texts = [turn["value"] for row in rows for turn in row["conversations"]]
    processor = toy_processor(texts)
    processor.save_pretrained(folder / "processor")
    # As in a real checkpoint, a config.json says which model the processor belongs to.
    transformers.Qwen2_5_VLConfig(vision_config={"tokens_per_second": 2}).save_pretrained(
        folder / "processor"
    )
    documents = _round_trip(
        folder, [row["conversations"][1]["value"] for row in rows], processor.tokenizer, say
    )
    say(f"   {len(documents)} documents; the first is {processor.tokenizer.decode(documents[0])!r}")

    say("5. Make a packed batch")
    encoder = ChatMLTaskEncoder(processor, seq_length=512)
    loader = build_data_loader(folder / "shapes", encoder, batch_size=1, pack=True, num_workers=0)
    batch = next(iter(loader))
    for name, tensor in batch.items():
        say(f"   {name:<20} {str(tensor.dtype).removeprefix('torch.'):<8} {list(tensor.shape)}")
    trained = processor.tokenizer.decode(batch["labels"][batch["loss_mask"] == 1])
    say(f"   {len(batch.sample_keys)} samples in one row. It trains on: {trained[:90]}...")

    say("6. Train a tiny model on 2 ranks, stop, and resume on 3")
    before, checkpoint = train(folder / "shapes", encoder, ranks=2, steps=3)
    after, _ = train(folder / "shapes", encoder, ranks=3, steps=3, start=checkpoint)
    undisturbed, _ = train(folder / "shapes", encoder, ranks=1, steps=6)
    for name, losses in (("Stopped and resumed", before + after), ("Undisturbed, on 1 rank", undisturbed)):
        say(f"   {name:<23} losses {' '.join(f'{loss:.3f}' for loss in losses)}")


def _round_trip(
    folder: Path,
    texts: list[str],
    tokenizer: transformers.PreTrainedTokenizerBase,
    say: Callable[[str], None],
) -> list[list[int]]:
    source = folder / "raw/answers.jsonl"
    source.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts), encoding="utf-8")
    summary = tokenize(source, folder / "answers", tokenizer=tokenizer, append_eod=True, workers=1)
    prefix = folder / "answers_text_document"
    if patch().builder:
        from megatron.core.datasets.indexed_dataset import IndexedDataset

        say(f"   Tokenized by {summary.engine}, and read by Megatron's IndexedDataset")
        dataset = IndexedDataset(str(prefix))
        return [dataset[index].tolist() for index in range(len(dataset))]
    say(f"   Tokenized by {summary.engine}, and read by numpy, since megatron-core isn't installed")
    ids = np.fromfile(f"{prefix}.bin", summary.dtype)
    return [part.tolist() for part in np.split(ids, np.flatnonzero(ids == tokenizer.eos_token_id)[:-1] + 1)]
