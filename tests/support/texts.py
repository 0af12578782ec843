"""Real tokenizers, and the texts on which tokenizers tend to differ."""

import functools
import random

from qwen import qwen_tokenizer
from transformers import AutoTokenizer

HUB_NAMES = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
WORDS = """the The HTTPServer 's 'S 'LL 'ſ 't don’t 1 23 4567 ½ ٣٤ Ⅷ x² . ... != // <| |> _ -- ' " \\
    你好 世界 。 こんにちは 한글 ภาษาไทย हिन्दी مرحبا İ ß ǅ ʕa ﬁ Å é 𝐀 𠀀 😀 👩‍👩‍👧 🇯🇵 ❤️"""
PIECES = [
    *WORDS.split(),
    *[" ", " ", "  ", "\n", "\n\n", "\r\n", "\t", " \n ", " " * 70, "a" * 70, "\x0b", "\x0c", "\x85", "\xa0"],
    *"\x00\x04\x1c\x1d\x7f\u2028\u3000\u200b\ufeff\ufffd\u180e\u0301\u0323\u0338\u1112\u1161\u11ab\u212a",
    *"\u088f\u1ac1\u07fd\U00010940\U00011935\U00011930\U000323b0\U00040000\U0010ffff",
    *["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|im_end", "<tool_call>", "<extra>", "<extra>s"],
]


@functools.cache
def load(name):
    return qwen_tokenizer() if name == "qwen" else AutoTokenizer.from_pretrained(HUB_NAMES[name])


def awkward_texts(count, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(PIECES, k=rng.choice([0, 1, 2, 3, 5, 9, 40]))) for _ in range(count)]
