"""Preference pairs beside TRL. Each side has one core."""

import os
import pickle
import random
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

os.environ.update(CI="1", HF_HUB_DISABLE_TELEMETRY="1", TOKENIZERS_PARALLELISM="false")

import datasets
import torch
import transformers
from bench_data import AROUND_VGA, photographs, prose
from benchmarking import compare, report
from chat_models import qwen_chat_tokenizer, qwen_processor
from encoded import turns
from shards import messages, write_dataset

from energon_chatml import ChatMLTaskEncoder, Conversation, Turn, build_data_loader
from energon_chatml.conversation import Media

BATCH_SIZE, SEQ_LENGTH = 8, 4096


def made_up_pairs(count: int, photos: list[bytes]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The same pairs as rows for TRL and as samples for our shards."""
    rng, rows, samples = random.Random(0), [], []
    for _ in range(count):
        prompt = [prose(rng, rng.randint(3, 100)) for _ in range(rng.choice((1, 1, 3)))]
        chosen, rejected = (prose(rng, rng.randint(3, 300)) for _ in range(2))
        images = rng.sample(photos, 1) if photos else []
        rows.append(
            {
                "prompt": messages(*prompt),
                "chosen": messages("", chosen)[1:],
                "rejected": messages("", rejected)[1:],
                **({"images": [{"bytes": images[0], "path": None}]} if images else {}),
            }
        )
        first = [Media.IMAGE] * len(images) + prompt[:1]
        pair = Conversation(turns(first, *prompt[1:], chosen), rejected=[Turn("assistant", [rejected])])
        samples.append({"json": pair.to_json(), **({"jpgs": pickle.dumps(images)} if images else {})})
    return rows, samples


def our_epoch(path: Path, encoder: ChatMLTaskEncoder, cache: Path | None = None) -> Callable[[], object]:
    """From the shards to the last batch, with the planning. Without `cache`, each call measures anew."""

    def epoch() -> None:
        folder = cache or tempfile.mkdtemp(dir=path.parent)
        for _ in build_data_loader(
            path, encoder, batch_size=BATCH_SIZE, epochs=1, num_workers=0, cache_dir=folder
        ):
            pass

    return epoch


def collate_all(dataset: datasets.Dataset, collator: Callable[..., Any]) -> None:
    for _ in torch.utils.data.DataLoader(dataset, BATCH_SIZE, shuffle=True, collate_fn=collator):
        pass


def text_pairs(scratch: Path, count: int = 1000) -> None:
    from trl.trainer.dpo_trainer import DataCollatorForPreference, DPOTrainer

    tokenizer, (rows, samples) = qwen_chat_tokenizer(), made_up_pairs(count, [])
    dataset = datasets.Dataset.from_list(rows)
    settings = SimpleNamespace(dataset_num_proc=None, max_length=SEQ_LENGTH, truncation_mode="keep_start")
    trainer = DPOTrainer.__new__(DPOTrainer)  # its preprocessing needs no model
    trainer._tokenizer = tokenizer

    def theirs() -> None:
        prepared = trainer._prepare_dataset(dataset, tokenizer, settings, "train")
        collate_all(prepared, DataCollatorForPreference(tokenizer.pad_token_id, SEQ_LENGTH))

    encoder = ChatMLTaskEncoder(tokenizer, seq_length=SEQ_LENGTH, task="preference", layout="hf")
    seconds = compare(theirs, our_epoch(write_dataset(scratch / "pairs", samples), encoder), rounds=2)
    report("Text pairs, first epoch", *(count / one for one in seconds), "pairs/s", target=3)


def image_pairs(scratch: Path, count: int = 96) -> None:
    from trl.trainer.dpo_trainer import DataCollatorForVisionPreference

    processor, (rows, samples) = qwen_processor(), made_up_pairs(count, photographs(AROUND_VGA, 16))
    dataset = datasets.Dataset.from_list(rows).cast_column("images", [datasets.Image()])
    path, collator = write_dataset(scratch / "pairs", samples), DataCollatorForVisionPreference(processor)
    for what, pixels, cache in (
        ("first epoch", "float32", None),
        ("lengths cached", "float32", scratch / "cache"),
        ("first epoch", "uint8", None),
    ):
        encoder = ChatMLTaskEncoder(
            processor, seq_length=SEQ_LENGTH, task="preference", layout="hf", pixels=pixels
        )
        seconds = compare(lambda: collate_all(dataset, collator), our_epoch(path, encoder, cache), rounds=2)
        report(f"Image pairs, {what}, {pixels}", *(count / one for one in seconds), "pairs/s", target=5)


PARTS = {part.__name__: part for part in (text_pairs, image_pairs)}


def main(names: Iterable[str] = PARTS) -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[name](Path(scratch))


if __name__ == "__main__":
    main(sys.argv[1:] or PARTS)
