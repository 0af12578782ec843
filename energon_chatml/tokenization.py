"""Text to token ids: a Hugging Face tokenizer's own ids, from gigatoken wherever the two agree."""

import contextlib
import re
from functools import cached_property
from typing import Any

import gigatoken
import msgspec
import numpy as np
import tokenizers

from .errors import UserError

# gigatoken knows Unicode 17. `tokenizers` splits by Unicode 16 and normalises by Unicode 9. These are the
# ranges in which no character has changed between them; tests/test_tokenization.py tries every one.
_SETTLED_CHARACTERS = (
    "\x00-\u0294\u0296-\u07fc\u07fe-\u088e\u08a0-\u08c9\u08d4-\u09fd\u09ff-\u0c3b\u0c3d-\u0c5b\u0c5d-\u0cdb"
    "\u0cdd-\u0d3a\u0d3d-\u0eb9\u0ebb-\u1714\u1716-\u1abe\u1b00-\u1df5\u1dfb-\u20c0\u20c2-\u2b95\u2b97-\ua7ca"
    "\ua7f2-\ua82b\ua82d-\ufbc2\ufbd3-\ufd8f\ufd92-\ufdc7\ufdcf-\uffff"
    # Emoji, then mathematical letters, rare Chinese characters, tags and private use.
    "\U0001f000-\U0001f6d7\U0001f6dc-\U0001f776\U0001f77b-\U0001f8cf\U0001f900-\U0001fa53\U0001fa60-\U0001fa89"
    "\U0001fa8f-\U0001fac6\U0001face-\U0001fae9\U0001faf0-\U0001faff"
    "\U0001d400-\U0001d7ff\U00020000-\U0002b739\U000e0000-\U0010ffff"
)
_SETTLED_RUN = re.compile(f"[{_SETTLED_CHARACTERS}]*")

# gigatoken remembers every distinct word for ever, so it is started afresh now and then. Text with few
# characters to a token (Chinese, base64, DNA) seldom repeats a word, and costs up to 20 bytes a token.
_DENSE_TOKENS_BETWEEN_FRESH_STARTS = 20_000_000
_WEIGHT_OF_OTHER_TOKENS = 0.125


class TextTokenizer:
    """`encode(text)` equals `hf_tokenizer(text, add_special_tokens=False).input_ids`, only sooner.

    gigatoken runs the byte-level BPE tokenizers (GPT-2, Qwen, Llama 3, SmolLM2, ...), and `tokenizers`
    the others, along with the rare text on which the two could differ. `engine` names the one in charge.
    Neither starts a thread, so forking is safe. Later changes to `hf_tokenizer` are not seen.
    """

    def __init__(self, hf_tokenizer: Any) -> None:
        if not hasattr(hf_tokenizer, "backend_tokenizer"):
            raise UserError(
                f"{type(hf_tokenizer).__name__} is not backed by the `tokenizers` library. "
                "Use a version of this tokenizer that has a tokenizer.json."
            )
        # Not the downloaded tokenizer.json: transformers may have rebuilt parts of it.
        self.definition: str = hf_tokenizer.backend_tokenizer.to_str()
        self._start_gigatoken()
        self.engine = "tokenizers" if self._gigatoken is None else "gigatoken"

    def encode(self, text: str) -> np.ndarray:
        """The ids as a uint32 array. Added and special tokens spelled out in the text are recognised."""
        if self._gigatoken is not None and (text.isascii() or _SETTLED_RUN.fullmatch(text)):
            ids = self._gigatoken.encode(text)
            usable = self._first_stand_in is None or ids.max(initial=0) < self._first_stand_in
            count = len(ids)
            self._tokens_left -= count if len(text) < 2.5 * count else count * _WEIGHT_OF_OTHER_TOKENS
            if self._tokens_left < 0:
                self._start_gigatoken()
            if usable:
                return ids
        return np.array(self._reference.encode(text, add_special_tokens=False).ids, dtype=np.uint32)

    def __getstate__(self) -> dict[str, str]:
        return {"definition": self.definition, "engine": self.engine}

    def __setstate__(self, state: dict[str, str]) -> None:
        vars(self).update(state)
        self._start_gigatoken()

    @cached_property
    def _reference(self) -> tokenizers.Tokenizer:
        reference = tokenizers.Tokenizer.from_str(self.definition)
        reference.no_truncation()
        reference.no_padding()
        return reference

    def _start_gigatoken(self) -> None:
        self._gigatoken: Any = None
        self._tokens_left: float = _DENSE_TOKENS_BETWEEN_FRESH_STARTS
        # The vocabulary and the merges are nearly all of the definition, and stay unparsed where they can.
        parts = msgspec.json.decode(self.definition, type=dict[str, msgspec.Raw])
        model = msgspec.json.decode(parts.pop("model"), type=dict[str, msgspec.Raw])
        tables = {name: model.pop(name) for name in ("vocab", "merges") if name in model}
        settings = msgspec.json.decode(msgspec.json.encode({**parts, "model": model}))
        if not _is_plain_byte_level_bpe(settings):
            return
        vocab = msgspec.json.decode(tables["vocab"])
        self._first_stand_in = _add_missing_bytes(vocab, settings["added_tokens"])
        settings["model"].update(tables, vocab=vocab)
        with contextlib.suppress(RuntimeError):  # a splitting pattern that gigatoken doesn't have
            self._gigatoken = gigatoken.Tokenizer.from_json(msgspec.json.encode(settings)).backend


def _is_plain_byte_level_bpe(settings: dict[str, Any]) -> bool:
    """Whether the tokenizer avoids every setting that gigatoken would load and then ignore."""
    model, added, splitter = settings["model"], settings["added_tokens"], settings["pre_tokenizer"] or {}
    *splits, last = splitter.get("pretokenizers") or [splitter]
    unusual = ("dropout", "byte_fallback", "continuing_subword_prefix", "end_of_word_suffix")
    return (
        model["type"] == "BPE"
        and not any(model.get(name) for name in unusual)
        and settings["normalizer"] in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []})
        and (last.get("type"), last.get("add_prefix_space")) == ("ByteLevel", False)
        and last["use_regex"] == (not splits)
        and all(split.get("behavior") == "Isolated" and split.get("invert") is False for split in splits)
        # To gigatoken, `{1,3}+` is possessive; to the regex engine of `tokenizers`, it repeats.
        and all("Regex" in split["pattern"] and "{1,3}+" not in split["pattern"]["Regex"] for split in splits)
        and not any(token["single_word"] or token["lstrip"] or token["rstrip"] for token in added)
        and _added_tokens_match_in_one_pass(added, normalises=settings["normalizer"] == {"type": "NFC"})
    )


def _added_tokens_match_in_one_pass(added: list[dict[str, Any]], *, normalises: bool) -> bool:
    """`tokenizers` finds some added tokens before normalising and the rest after; gigatoken looks once."""
    late = [token["content"] for token in added if token["normalized"]]
    if normalises:
        return not late
    early = [token["content"] for token in added if not token["normalized"]]
    # Two passes find the same as one unless an early token can start inside a late one.
    starts = {content[:1] for content in early}
    return not any(starts.intersection(content[1:]) or content.startswith(tuple(early)) for content in late)


def _add_missing_bytes(vocab: dict[str, int], added: list[dict[str, Any]]) -> int | None:
    """Give stand-in ids to the bytes that `vocab` lacks, and return the first, if there are any.

    SmolLM2 has no token for some control characters, and gigatoken wants all 256 bytes. A stand-in among
    the ids shows that the text holds such a byte, and is a case for `tokenizers`.
    """
    missing = sorted(byte for byte in tokenizers.pre_tokenizers.ByteLevel.alphabet() if byte not in vocab)
    if not missing:
        return None
    first = 1 + max([*vocab.values(), *(token["id"] for token in added)])
    vocab.update((byte, first + place) for place, byte in enumerate(missing))
    return first
