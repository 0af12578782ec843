"""Text to token ids: a Hugging Face tokenizer's own ids, from gigatoken wherever the two agree."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import tokenizers

from ..errors import UserError
from .fast_engine import load_fast_engine
from .rare_characters import rare_spans

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# gigatoken remembers every distinct word for ever, so it is started afresh now and then. Text with few
# characters to a token (Chinese, base64, DNA) seldom repeats a word, and costs up to 20 bytes a token.
_DENSE_TOKENS_BETWEEN_FRESH_STARTS = 20_000_000
_WEIGHT_OF_OTHER_TOKENS = 0.125


class TextTokenizer:
    """`encode(text)` equals `hf_tokenizer(text, add_special_tokens=False).input_ids`, only sooner.

    gigatoken runs the BPE tokenizers, both byte-level (GPT-2, Qwen, Llama 3) and SentencePiece-style
    (Llama 2, Mistral, Gemma). `tokenizers` runs the others, and the rare words on which the two could differ.
    `engine` names the one in charge. Neither starts a thread, so forking is safe. Later changes to
    `hf_tokenizer` are not seen.
    """

    def __init__(self, hf_tokenizer: "PreTrainedTokenizerBase") -> None:
        if not hasattr(hf_tokenizer, "backend_tokenizer"):
            raise UserError(
                f"{type(hf_tokenizer).__name__} is not backed by the `tokenizers` library. "
                "Use a version of this tokenizer that has a tokenizer.json."
            )
        # Not the downloaded tokenizer.json: transformers may have rebuilt parts of it.
        self.definition: str = hf_tokenizer.backend_tokenizer.to_str()
        self._start_fast_engine()
        self.engine = "tokenizers" if self._fast is None else "gigatoken"

    def encode(self, text: str) -> np.ndarray:
        """The ids as a uint32 array. Added and special tokens spelled out in the text are recognised."""
        if self._fast is None:
            return self._encode_slowly(text)
        if text.isascii() or not self._fast.tells_characters_apart:
            return self._encode_quickly(text)
        pieces: list[np.ndarray] = []
        done = 0
        for start, end in rare_spans(text):
            if not self._fast.may_cut:
                return self._encode_slowly(text)
            pieces += self._encode_quickly(text[done:start]), self._encode_slowly(text[start:end])
            done = end
        rest = self._encode_quickly(text[done:])
        return np.concatenate([*pieces, rest]) if pieces else rest

    def __getstate__(self) -> dict[str, str]:
        return {"definition": self.definition, "engine": self.engine}

    def __setstate__(self, state: dict[str, str]) -> None:
        vars(self).update(state)
        self._start_fast_engine()

    def _encode_quickly(self, text: str) -> np.ndarray:
        fast = self._fast
        assert fast is not None
        ids = fast.encode(text)
        count = len(ids)
        self._tokens_left -= count if len(text) < 2.5 * count else count * _WEIGHT_OF_OTHER_TOKENS
        if self._tokens_left < 0:
            self._start_fast_engine()
        if fast.first_stand_in is not None and ids.max(initial=0) >= fast.first_stand_in:
            return self._encode_slowly(text)
        return ids

    def _encode_slowly(self, text: str) -> np.ndarray:
        return np.array(self._reference.encode(text, add_special_tokens=False).ids, dtype=np.uint32)

    @cached_property
    def _reference(self) -> tokenizers.Tokenizer:
        reference = tokenizers.Tokenizer.from_str(self.definition)
        reference.no_truncation()
        reference.no_padding()
        return reference

    def _start_fast_engine(self) -> None:
        self._fast = None  # frees the old one's memory first
        self._fast = load_fast_engine(self.definition)
        self._tokens_left: float = _DENSE_TOKENS_BETWEEN_FRESH_STARTS
