"""Real chat templates from TRL, on tokenizers and processors that need no download."""

import functools
import importlib.metadata
import re

import tokenizers
import transformers
from qwen import qwen_tokenizer

TEMPLATES = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")

_TOKEN_IN_TEMPLATE = re.compile(
    r"<[|｜][\w▁.:]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
    r"|</?(?:think|tool_call|tool_response|assistant|s)>"
)


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


@functools.cache
def _small_vocabulary():
    """A byte-level BPE that merges across the header's end, as real ones do: "\\n\\n" is one token."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([template("qwen3"), template("llama3_1"), "assistant\n\n\n yes"], trainer)
    return backend.to_str()


def family_tokenizer(name, eos="</s>"):
    """A small tokenizer with the named template, and with the special tokens which that spells out."""
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(_small_vocabulary()), bos_token="<s>", eos_token=eos
    )
    tokenizer.chat_template = template(name)
    tokenizer.add_tokens(
        sorted(set(_TOKEN_IN_TEMPLATE.findall(tokenizer.chat_template))), special_tokens=True
    )
    return tokenizer


@functools.cache
def qwen_chat_tokenizer(name="qwen2_5"):
    tokenizer = qwen_tokenizer()
    tokenizer.chat_template = template(name)
    if name.startswith("qwen3"):
        tokenizer.add_tokens(["<tool_response>", "</tool_response>", "<think>", "</think>"])
    return tokenizer


def qwen_processor(generation="2.5", **size):
    """The real processor of Qwen2-VL, Qwen2.5-VL or Qwen3-VL. `size` is shortest_edge and longest_edge."""
    settings = {"size": size} if size else {}
    if generation == "3":
        name, processor, video = "qwen3_vl", transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor
        image = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    else:
        name, video, image = "qwen2_5_vl", transformers.Qwen2VLVideoProcessor, {}
        processor = transformers.Qwen2VLProcessor if generation == "2" else transformers.Qwen2_5_VLProcessor
    return processor(
        image_processor=transformers.Qwen2VLImageProcessor(**image, **settings),
        video_processor=video(**settings),
        tokenizer=qwen_chat_tokenizer(name),
        chat_template=template(name),
    )
