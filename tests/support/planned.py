"""Text datasets of chosen lengths, and looking at what loaders give."""

import functools
import itertools
import json
from collections import Counter

from chat_models import qwen_chat_tokenizer
from shards import chat, write_dataset

from energon_chatml import ChatMLTaskEncoder


@functools.cache
def text_encoder(seq_length=256, **settings):
    return ChatMLTaskEncoder(qwen_chat_tokenizer(), seq_length=seq_length, **settings)


def write_chats(folder, words, **settings):
    return write_dataset(folder, [chat("Hi", " word" * count) for count in words], **settings)


def write_recipe(path, /, **train):
    """A metadataset with this train split."""
    path.write_text(
        json.dumps(
            {"__module__": "megatron.energon", "__class__": "MetadatasetV2", "splits": {"train": train}}
        )
    )
    return path


def seen(batches):
    return Counter((sample.dataset, sample.key) for batch in batches for sample in batch.samples)


def rows_of(batch):
    """The keys in each row of a megatron batch, from its boundaries."""
    samples, rows = iter(batch.samples), []
    for bounds, tokens in zip(batch["cu_seqlens"].tolist(), batch["tokens"], strict=True):
        count = sum(end > start and tokens[start] != 151643 for start, end in itertools.pairwise(bounds))
        rows.append([sample.key for sample in itertools.islice(samples, int(count))])
    return rows


def planned_rows(loader, step):
    return sorted([sample.key for sample in row] for row in loader.plan.step(step))
