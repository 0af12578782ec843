"""Loading a tokenizer into gigatoken, if it is of a kind for which gigatoken gives the same ids."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gigatoken
import msgspec
import numpy as np
import tokenizers

from .rare_characters import CUT

_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_MARK_THE_START = {"type": "Prepend", "prepend": "▁"}
# Gemma's. It does nothing, since the normalizer has left no space to split at.
_SPLIT_AT_SPACES = {
    "type": "Split",
    "pattern": {"String": " "},
    "behavior": "MergedWithPrevious",
    "invert": False,
}


class FastEngine(NamedTuple):
    encode: Callable[[str], np.ndarray]
    #: Whether it splits text by classes of characters, which depend on the version of Unicode.
    tells_characters_apart: bool = False
    #: Whether a text may be tokenized in parts that meet at a `CUT`.
    may_cut: bool = False
    #: An id from this one on means that the text holds a byte that the vocabulary lacks.
    first_stand_in: int | None = None


def load_fast_engine(definition: str) -> FastEngine | None:
    """`definition` is the text of a tokenizer.json."""
    # The vocabulary and the merges are nearly all of the definition, and stay unparsed where they can.
    parts = msgspec.json.decode(definition, type=dict[str, msgspec.Raw])
    model = msgspec.json.decode(parts.pop("model"), type=dict[str, msgspec.Raw])
    tables = {name: model.pop(name) for name in ("vocab", "merges") if name in model}
    settings = msgspec.json.decode(msgspec.json.encode({**parts, "model": model}))
    if not _is_plain_bpe(settings):
        return None
    vocab, added = msgspec.json.decode(tables["vocab"]), settings["added_tokens"]
    settings["model"].update(tables, vocab=vocab)
    try:
        if _is_plain_sentencepiece(settings, vocab):
            return FastEngine(_load(settings))
        if _is_plain_byte_level(settings):
            first_stand_in = _add_missing_bytes(vocab, added)
            may_cut = not any(CUT.search(token["content"]) for token in added)
            return FastEngine(_load(settings), True, may_cut, first_stand_in)
    except RuntimeError:  # a splitting pattern that gigatoken doesn't have
        pass
    return None


def _load(settings: dict[str, Any]) -> Callable[[str], np.ndarray]:
    return gigatoken.Tokenizer.from_json(msgspec.json.encode(settings)).backend.encode


def _is_plain_bpe(settings: dict[str, Any]) -> bool:
    """This and the two below rule out every setting that gigatoken would load and then ignore."""
    model, added = settings["model"], settings["added_tokens"]
    return (
        model["type"] == "BPE"
        and not any(
            model.get(name) for name in ("dropout", "continuing_subword_prefix", "end_of_word_suffix")
        )
        and not any(token["single_word"] or token["lstrip"] or token["rstrip"] for token in added)
    )


def _is_plain_sentencepiece(settings: dict[str, Any], vocab: dict[str, int]) -> bool:
    """Spaces become ▁, and a character that the vocabulary lacks becomes the tokens of its bytes."""
    model, normalizer, splitter = settings["model"], settings["normalizer"], settings["pre_tokenizer"]
    steps = normalizer.get("normalizers", [normalizer]) if normalizer else []
    if steps:
        marks_spaces = steps in ([_MARK_SPACES], [_MARK_THE_START, _MARK_SPACES])
        marks_spaces &= splitter in (None, _SPLIT_AT_SPACES)
    else:
        marks_spaces = bool(splitter) and (splitter["type"], splitter.get("replacement")) == (
            "Metaspace",
            "▁",
        )
    return (
        marks_spaces
        and bool(model.get("byte_fallback"))
        and not model.get("ignore_merges")
        and all(f"<0x{byte:02X}>" in vocab or (byte < 128 and chr(byte) in vocab) for byte in range(256))
    )


def _is_plain_byte_level(settings: dict[str, Any]) -> bool:
    model, added, splitter = settings["model"], settings["added_tokens"], settings["pre_tokenizer"] or {}
    *splits, last = splitter.get("pretokenizers") or [splitter]
    return (
        not model.get("byte_fallback")
        and settings["normalizer"] in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []})
        and (last.get("type"), last.get("add_prefix_space")) == ("ByteLevel", False)
        and last["use_regex"] == (not splits)
        and all(split.get("behavior") == "Isolated" and split.get("invert") is False for split in splits)
        # To gigatoken, `{1,3}+` is possessive; to the regex engine of `tokenizers`, it repeats.
        and all("Regex" in split["pattern"] and "{1,3}+" not in split["pattern"]["Regex"] for split in splits)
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
