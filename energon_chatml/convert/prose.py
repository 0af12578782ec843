"""Telling whether a text is prose, and whether it says anything that a conversation doesn't."""

import functools
import re

import msgspec

from ..conversation import Conversation

# What a model's template puts around a conversation.
_TEMPLATE = re.compile(
    r"Below is an instruction that describes a task[^\n#]*?completes the request\.|<\|[^|<>]*\|>|</?\w+>|"
    r"\[/?\w+\]|<</?SYS>>|#+ ?\w+:?|\b(?:system|user|human|assistant|model|question|answer|input|output)\b:?",
    re.IGNORECASE,
)
_WORD = re.compile(r"\S*[^\W\d_]\S*")
# Scripts without spaces between words: Thai, Lao, Burmese, Khmer, kana and Chinese characters.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_NOT_WORDS = re.compile(r"\W+")
_SENTENCE_ENDS = tuple(".?!。？！।؟")
_MAX_LINES_COMPARED = 200
_MAX_REMEMBERED_CHARACTERS = 1000


def texts_of(conversation: Conversation) -> list[str]:
    """All that the conversation says, with the longest text first."""
    parts: list[str | None] = [conversation.text, *conversation.document]
    for turn in conversation.turns + conversation.rejected:
        parts += turn.parts
        if turn.reasoning:
            parts.append(turn.reasoning)
        if turn.tool_calls:
            parts.append(msgspec.json.encode(turn.tool_calls).decode())
    if conversation.tools:
        parts.append(msgspec.json.encode(conversation.tools).decode())
    texts = [part for part in parts if type(part) is str and part]
    texts.sort(key=len, reverse=True)
    return texts


def repeats(text: str, own_texts: list[str]) -> bool:
    """Whether `text` is among `own_texts`, or is those texts in some model's template."""
    rest = text
    for own in own_texts:
        if text in own:
            return True
        before, found, after = rest.partition(own)
        if found:
            rest = f"{before} {after}"
            continue
        for line in filter(None, map(str.strip, own.splitlines()[:_MAX_LINES_COMPARED])):
            rest = rest.replace(line, " ", 1)
    is_template = _is_template if len(rest) < _MAX_REMEMBERED_CHARACTERS else _is_template.__wrapped__
    return (rest != text and is_template(rest)) or _plain(text) in _plain(" ".join(own_texts))


@functools.lru_cache(maxsize=64)  # every row of a file has the same template
def _is_template(text: str) -> bool:
    rest = _TEMPLATE.sub(" ", text)
    return len(_WORD.findall(rest)) < 2 and not _UNSPACED.search(rest)


def is_prose(text: str, *, is_about: bool) -> bool:
    """Seven words or more, or three that end as a sentence does."""
    if text.isascii() and text.count(" ") + text.count("\n") < 2:
        return False
    start = text[:2000]
    words = len(_WORD.findall(start)) + len(_UNSPACED.findall(start)) // 2
    is_sentence = text.rstrip("\"'”’) \n").endswith(_SENTENCE_ENDS)
    return words >= ((12 if is_sentence else 25) if is_about else (3 if is_sentence else 7))


def _plain(text: str) -> str:
    return _NOT_WORDS.sub(" ", text).casefold().strip()
