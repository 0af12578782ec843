"""Keys that no parser understood. One that looks like content must be decided on; the rest are left out."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from ..conversation import Conversation, Media
from ..conversation.dialects import ROW_KEYS
from ..conversation.dialects.chats import PASSAGES_OR_NAMES
from ..conversation.media_uses import MediaUses
from ..conversation.values import as_flag
from ..media.file_names import is_media_name, kind_of
from .columns import FILE_NAMES
from .prose import is_prose, repeats, texts_of

_TEXT_KEYS = ROW_KEYS - {"id", "label", "objects", *PASSAGES_OR_NAMES} | {"hint", "explanation"}
#: What the name of a key suggests that it holds.
_NAMES = {
    "text": "|".join(sorted(_TEXT_KEYS)),
    "options": r"(answer_|mc\d_|multiple_)?(choices|options|endings|candidates|distractors)|"
    r"(option|choice|op|ending|sol|answer|distractor)[ _]?[a-j0-9]",
    "letter": "[a-j]",
    "media": r"(image|img|photo|picture|screenshot|frame|video|audio|wav|speech)s?[ _]?"
    r"(name|id|file|path|url|\d+)?s?",
    "flag": "(is_)?(train|trainable|correct|good|desirable|preferred|accepted)|(sample_)?weights?|"
    ".*(train_detail|loss_scale|loss_weight|loss_mask)",
    "mask": "masked",
    "verdict": "labels?",
    "span": r"((audio|video|clip|segment)_?)?((start|begin|end|stop)(_?(time|sec|seconds|ms|s|frame))?|"
    "offset)|span|segments?",
    "time": ".*timestamps?",
    # What is said about a row, and not in it. It may be longer than other values before we ask.
    "about": r"(.*_)?(licen[cs]es?|copyright|rights|citation|title|authors?|source|dataset|topic|"
    "subject|category|domain|tags|url|uri|key|status|sha256|hash|md5|exif|error_message|split|"
    "lang|language|date)|id",
}
_NAME_KINDS = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _NAMES.items()))
_STEERS_A_TURN = re.compile(r"(message|part)\..*(train|learn|loss|mask|weight)")
_WEB = ("http://", "https://")
_PLAIN_KINDS = (None, "about", "time")
_EMBEDDED_MEDIA = ("data:image", "data:audio", "data:video", "/9j/", "iVBORw0KGgo")
_JSON_OPENINGS = ('{"', '["', "[{", "[null")
_NOT_PLAIN = _EMBEDDED_MEDIA + _JSON_OPENINGS
# A longer text with the address of an image is a web page, and not that image's caption.
_MAX_CAPTION_CHARACTERS = 1000


class Doubt(NamedTuple):
    """Why a key looks like content, and the column of ours that it may be."""

    why: str
    ours: str | None


@functools.lru_cache(maxsize=4096)
def kind_of_name(name: str) -> str | None:
    if _STEERS_A_TURN.match(name):
        return "steering"
    found = _NAME_KINDS.fullmatch(name.rpartition(".")[2])
    return found and found.lastgroup


def is_harmless(name: str, value: Any) -> bool:
    """The quick answer for most leftovers, which needs no look at the rest of the row."""
    kind = kind_of_name(name)
    if type(value) is not str:
        is_number = type(value) in (int, float, bool)
        return (
            (is_number and kind in _PLAIN_KINDS)
            or value is None
            or (type(value) in (list, dict) and not value)
        )
    if kind in _PLAIN_KINDS and value.isascii() and value.count(" ") < 2 and "\n" not in value:
        return not (value.startswith(_NOT_PLAIN) or ("." in value and _names_media(value)))
    return not value


class Judge:
    """Compares one row's leftovers with what was understood of it."""

    def __init__(
        self, conversation: Conversation, uses: MediaUses, names: set[str], *, is_chat: bool
    ) -> None:
        self.conversation, self.uses, self.names, self.is_chat = conversation, uses, names, is_chat
        self._texts: list[str] | None = None

    def doubt(self, name: str, value: object) -> Doubt | None:
        kind = kind_of_name(name)
        if kind == "steering" or (name in ("chosen", "rejected", "kto_tag") and isinstance(value, bool)):
            return Doubt("may say what is trained", None)
        if kind == "text" and type(value) is str and self._repeats(value):
            return None
        if kind and (doubt := self._doubt_by_name(kind, name, value)):
            return doubt
        if isinstance(value, int | float):
            return None
        for inner_name, leaf in _leaves(name, value):
            if isinstance(leaf, bytes):
                return Doubt("holds a file", "image")
            if self._is_other_media(inner_name, leaf):
                return Doubt("names a media file", kind_of(leaf.partition("?")[0]) or "image")
            is_about = kind == "about" or kind_of_name(inner_name) == "about"
            if is_prose(leaf, is_about=is_about) and not self._repeats(leaf):
                return self._text_doubt("holds prose")
        return None

    def _doubt_by_name(self, kind: str, name: str, value: Any) -> Doubt | None:
        if kind == "options" or (kind == "letter" and {"a", "b"} <= self.names):
            prompts = "".join(
                part for turn in self.conversation.turns if turn.role == "user" for part in turn.parts
            )
            options = [leaf for _, leaf in _leaves(name, value, with_numbers=True) if isinstance(leaf, str)]
            if prompts and not all(option.strip() in prompts for option in options):
                return Doubt("lists options that the prompt doesn't show", "options")
        elif kind == "text" and "." not in name:
            leaves = (leaf for _, leaf in _leaves(name, value, with_numbers=True) if isinstance(leaf, str))
            if not all(map(self._repeats, leaves)):
                return self._text_doubt("holds text")
        elif kind == "media" and not any(self.uses.values()) and isinstance(value, str | list):
            return Doubt("may name a media file", "image")
        elif kind in ("span", "time") and (self.uses[Media.VIDEO] or self.uses[Media.AUDIO]):
            if kind == "span" or isinstance(value, list):
                edge = "end" if re.search("end|stop", name) else "start"
                return Doubt("may mark a span", f"{'video' if self.uses[Media.VIDEO] else 'audio'}_{edge}")
        elif self.is_chat and _steers_training(kind, value, is_answered=bool(self.conversation.turns)):
            return Doubt("may say what is trained", _column_for_flag(kind, name))
        return None

    def _text_doubt(self, what: str) -> Doubt:
        ours = "context" if self.conversation.turns else "text" if self.is_chat else "caption"
        return Doubt(f"{what} that isn't in the sample", ours)

    def _is_other_media(self, name: str, text: str) -> bool:
        if text.startswith(_EMBEDDED_MEDIA):
            return True
        if not _names_media(text):
            return False
        files = [use.file for uses in self.uses.values() for use in uses]
        if text.startswith(_WEB):  # beside a file, it says where that came from
            return not files and len(self.conversation.text or "") < _MAX_CAPTION_CHARACTERS
        if not files:
            return True
        if name.rpartition(".")[2] in (*FILE_NAMES, "id") and not any(
            isinstance(file, str) for file in files
        ):
            return False  # the former name of an embedded file
        named = (leaf for file in files for _, leaf in _leaves("", file) if isinstance(leaf, str))
        return _stem(text) not in map(_stem, named)

    def _repeats(self, text: str) -> bool:
        if self._texts is None:
            self._texts = texts_of(self.conversation)
        return repeats(text, self._texts)


def _names_media(text: str) -> bool:
    return "\n" not in text and is_media_name(
        text.partition("?")[0] if text.startswith(_WEB) else text.strip()
    )


def _steers_training(kind: str, value: object, *, is_answered: bool) -> bool:
    flag = as_flag(value)
    if kind == "verdict":
        is_word = isinstance(value, str) and not re.fullmatch(r"[-+.\d]+|negative|no|false", value.lower())
        return not is_word if is_answered else value is False
    return (kind == "flag" and flag is not True) or (kind == "mask" and flag is not False)


def _column_for_flag(kind: str, name: str) -> str | None:
    if name.endswith("weight"):
        return "loss_scale"
    return "label" if kind == "flag" and not re.search("weight|loss|detail", name) else None


def _leaves(name: str, value: object, *, with_numbers: bool = False) -> Iterator[tuple[str, str | bytes]]:
    """The texts and bytes anywhere in a value, each with the nearest key above it."""
    if isinstance(value, str) and value.startswith(_JSON_OPENINGS):
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            value = msgspec.json.decode(value)
    if isinstance(value, dict):
        for key, item in value.items():
            if key not in ("role", "from", "type"):
                yield from _leaves(str(key).lower(), item, with_numbers=with_numbers)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(name, item, with_numbers=with_numbers)
    elif isinstance(value, str | bytes):
        if value:
            yield name, value
    elif with_numbers and type(value) in (int, float):
        yield name, str(value)


def _stem(path: str) -> str:
    return os.path.splitext(path.strip().replace("\\", "/").rpartition("/")[2])[0]
