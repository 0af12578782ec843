"""Datasets and a toy processor for the trainers' tests, with each chat's tokens worked out independently."""

import random

import transformers
from shards import chat, jpeg, messages, write_dataset

from energon_chatml.demo.processor import toy_processor

_WORDS = ["red", "green", "blue", "circle", "square", "above", "below", "and", "the", "a"]


def _chats(count, seed):
    """Sorted by length, with a few long answers among many short ones."""
    rng = random.Random(seed)
    lengths = sorted(min(int(rng.lognormvariate(1.5, 1)) + 1, 40) for _ in range(count))
    return [(" ".join(rng.choices(_WORDS, k=3)), " ".join(rng.choices(_WORDS, k=n))) for n in lengths]


#: By dataset: its first key, its splits, and its chats.
DATASETS = {
    "chats": (0, ("train",), _chats(60, seed=0)),
    "more": (100, ("train",), _chats(60, seed=1)),
    "held_out": (200, ("train",), _chats(23, seed=2)),
    "with_val": (300, ("train", "val"), _chats(23, seed=3)),
}
PICTURES = _chats(24, seed=4)


def keys_of(name):
    first, _, chats = DATASETS[name]
    return [f"{first + number:06}" for number in range(len(chats))]


def write_training_data(folder):
    """`pictures` has an image in two samples of three. `tokenizer` is `processor` without its vision."""
    for name, (first, splits, chats) in DATASETS.items():
        write_dataset(folder / name, [chat(*texts) for texts in chats], splits=splits, first_key=first)
    pictures = [
        chat("<image>" + question, answer, images=[jpeg(56 + 28 * (n % 2), 56, seed=n)])
        if n % 3
        else chat(question, answer)
        for n, (question, answer) in enumerate(PICTURES)
    ]
    write_dataset(folder / "pictures", pictures)
    processor = toy_processor([" ".join(_WORDS), " ".join(reversed(_WORDS))])
    tokenizer = processor.tokenizer
    tokenizer.eos_token = "<|im_end|>"
    processor.save_pretrained(folder / "processor")
    plain = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        eos_token=tokenizer.eos_token,
        pad_token=tokenizer.pad_token,
        chat_template=processor.chat_template,
    )
    plain.save_pretrained(folder / "tokenizer")


def tokenized_chats(folder):
    """By key: the chat's ids up to its last trained one, and how many at the end are trained."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")
    tokenized = {}
    for name, (_, _, chats) in DATASETS.items():
        for key, texts in zip(keys_of(name), chats, strict=True):
            ids = tokenizer.apply_chat_template(messages(*texts))["input_ids"][:-1]
            prompt = tokenizer.apply_chat_template(messages(texts[0]), add_generation_prompt=True)[
                "input_ids"
            ]
            tokenized[key] = ids, len(ids) - len(prompt)
    return tokenized
