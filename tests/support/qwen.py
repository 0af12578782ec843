"""The real Qwen2.5 tokenizer, assembled from the vocabulary that ships in Qwen's own qwen-agent wheel."""

import importlib.metadata
import shutil
from pathlib import Path

import transformers
from filelock import FileLock
from tokenizers import AddedToken

_CACHE = Path(__file__).resolve().parents[2] / ".tokenizer_cache"

# In the order of their ids, from 151643.
_SPECIAL_TOKENS = """endoftext im_start im_end object_ref_start object_ref_end box_start box_end quad_start
    quad_end vision_start vision_end vision_pad image_pad video_pad"""
_PLAIN_TOKENS = """<tool_call> </tool_call> <|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|>
    <|repo_name|> <|file_sep|>"""


def qwen_tokenizer():
    """A fresh tokenizer, which the caller may change. It has no chat template."""
    return transformers.AutoTokenizer.from_pretrained(qwen_tokenizer_folder())


def qwen_tokenizer_folder() -> Path:
    """Where the tokenizer is saved. The first caller builds it, and parallel callers wait."""
    folder = _CACHE / f"qwen2.5-transformers-{transformers.__version__}"
    _CACHE.mkdir(exist_ok=True)
    with FileLock(_CACHE / "lock"):
        if not folder.exists():
            unfinished = _CACHE / "unfinished"
            shutil.rmtree(unfinished, ignore_errors=True)
            _assemble().save_pretrained(unfinished)
            unfinished.rename(folder)
    return folder


def _assemble():
    from transformers.convert_slow_tokenizer import TikTokenConverter

    ranks = importlib.metadata.distribution("qwen-agent").locate_file("qwen_agent/utils/qwen.tiktoken")
    vocab, merges = TikTokenConverter().extract_vocab_merges_from_model(str(ranks))
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocab, merges=merges, unk_token=None)
    special = [AddedToken(f"<|{name}|>", special=True, normalized=False) for name in _SPECIAL_TOKENS.split()]
    tokenizer.add_special_tokens({"extra_special_tokens": special[1:]})
    tokenizer.add_tokens(
        [AddedToken(text, special=False, normalized=False) for text in _PLAIN_TOKENS.split()]
    )
    tokenizer.eos_token = "<|im_end|>"
    tokenizer.model_max_length = 131072
    return tokenizer
