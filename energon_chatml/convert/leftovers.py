"""Keys that no parser understood. One that looks like content must be decided on; the rest are left out."""

import os
import re
from typing import NamedTuple

from ..conversation import Conversation, Media
from ..conversation.media_uses import MediaUses
from ..conversation.messages import is_speaker
from ..conversation.values import as_flag
from ..media.file_names import is_media_name, kind_of
from .columns import FILE_NAMES
from .key_names import kind_of_name
from .leaves import JSON_OPENINGS, leaves_of, texts_in
from .prose import is_prose, repeats, texts_of
from .verdicts import column_for_flag, steers_training

_PLACE_IN_A_LIST = re.compile(r"\(?([A-Ja-j]|\d)[).]?")
_LETTERED = re.compile(r"\(?A[.):].{1,1000}?\bB[.):]", re.DOTALL)
_OTHER_UNIT = re.compile("ms$|frame|sample")
_TWO_TIMES = re.compile(r"[\d:.]+ ?[-–,] ?[\d:.]+")
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_CHANNELS = re.compile(r"\d|[AB]|left|right|\[\d\]")
_WEB = ("http://", "https://")
_PLAIN_KINDS = (None, "about", "time")
_EMBEDDED_MEDIA = ("data:image", "data:audio", "data:video", "/9j/", "iVBORw0KGgo")
_NOT_PLAIN = (*_EMBEDDED_MEDIA, *JSON_OPENINGS, "['", "A.", "A)", "A:", "(A)")
# A longer text with the address of an image is a web page, and not that image's caption.
_MAX_CAPTION_CHARACTERS = 1000


class Doubt(NamedTuple):
    """Why a key looks like content, and the column of ours that it may be."""

    why: str
    ours: str | None


_OPTIONS = Doubt("lists options that the prompt doesn't show", "options")


def is_harmless(name: str, value: object) -> bool:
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
        if kind == "time" and _TWO_TIMES.fullmatch(value):
            return False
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
        is_verdict = isinstance(value, bool) and name.rpartition(".")[2] in ("chosen", "rejected", "kto_tag")
        if kind == "steering" or is_verdict:
            return Doubt("may say what is trained", None)
        if kind == "text" and type(value) is str and self._repeats(value):
            return None
        if kind and (doubt := self._doubt_by_name(kind, name, value)):
            return doubt
        if isinstance(value, int | float):
            return None
        if kind != "about" and (doubt := self._doubt_inside(value)):
            return doubt
        for inner_name, leaf in leaves_of(name, value):
            if isinstance(leaf, bytes):
                return Doubt("holds a file", "image")
            if self._is_other_media(inner_name, leaf):
                return Doubt("names a media file", kind_of(leaf.partition("?")[0]) or "image")
            is_about = kind == "about" or kind_of_name(inner_name) == "about"
            if is_prose(leaf, is_about=is_about) and not self._repeats(leaf):
                return self._text_doubt("holds prose")
        return None

    def _doubt_by_name(self, kind: str, name: str, value: object) -> Doubt | None:
        if kind == "options" or (kind == "letter" and self._has_two_letters()):
            if self.conversation.text is not None and not all(map(self._repeats, texts_in(value))):
                return Doubt("lists options that the text doesn't show", None)
            if not self._shows_options(texts_in(value)):
                return _OPTIONS
        elif kind in ("text", "passage"):
            is_a_name = kind == "passage" and len(str(value).split()) == 1
            is_beside_text = name.startswith(("message.", "part.", "json.")) or "." not in name
            if is_beside_text and not is_a_name and not all(map(self._repeats, texts_in(value))):
                return self._text_doubt("holds text")
        elif kind == "media":
            if not any(self.uses.values()) and not isinstance(value, bool | float):
                return Doubt("may name a media file", "video" if "vid" in name else "image")
        elif kind in ("span", "time"):
            return self._span_doubt(kind, name, value)
        elif kind == "resize":
            if any(self.uses.values()) and isinstance(value, list | dict) and not self._shows_numbers(value):
                return Doubt("may state a region, a crop or a size", None)
        elif kind == "speaker":
            if self.is_chat and self.conversation.text is not None and is_speaker(value):
                return Doubt("says who speaks, so each row may be one message of a chat", None)
        elif kind == "channel":
            if (
                self.uses[Media.AUDIO]
                and _CHANNELS.fullmatch(str(value))
                and (str(value) != "0" or "selector" in name)
            ):
                return Doubt("may choose one channel of the recording", None)
        elif kind == "verdict" and self._is_the_answer(value):
            return None
        elif self.is_chat and steers_training(kind, value, is_answered=bool(self.conversation.turns)):
            return Doubt("may say what is trained", column_for_flag(kind, name, value))
        elif (kind, as_flag(value)) in (("flag", False), ("mask", True)):  # a caption can't be labelled
            return Doubt("may say what is trained", None)
        return None

    def _doubt_inside(self, value: object) -> Doubt | None:
        """Options under any name, and the options, flags and spans in an object such as "metadata"."""
        if _may_be_options(value) and self._unexplained_answer().isalpha():
            return _OPTIONS
        for key, item in value.items() if isinstance(value, dict) else ():
            kind = kind_of_name(name := str(key).lower())
            is_telling = kind in ("options", "span") or isinstance(item, bool)
            if kind and item is not None and is_telling and (doubt := self._doubt_by_name(kind, name, item)):
                return Doubt(f'holds "{key}", which {doubt.why}', None)
        return None

    def _shows_numbers(self, value: object) -> bool:
        """Whether the sample's text has them all, as an answer that spells out its box does."""
        shown = set(_NUMBER.findall(" ".join(texts_of(self.conversation))))
        return shown.issuperset(texts_in(value))

    def _is_the_answer(self, label: object) -> bool:
        turns = self.conversation.turns
        return (
            bool(turns)
            and isinstance(label, str)
            and "".join(turns[-1].parts).strip(" .\n").lower() == label.lower()
        )

    def _has_two_letters(self) -> bool:
        letters = {name.strip("().") for name in self.names}
        return {"a", "b"} <= letters or {"1", "2"} <= letters

    def _prompts(self) -> str:
        return " ".join(
            part for turn in self.conversation.turns if turn.role == "user" for part in turn.parts
        )

    def _shows_options(self, options: list[str]) -> bool:
        """The question "Cork or lead?" names its options, but doesn't say which of them is B."""
        prompts, answer = self._prompts(), self._unexplained_answer()
        is_shown = all(option.strip() in prompts for option in options)
        return not prompts or (is_shown and (answer in ("", *options) or len(options) < 2))

    def _unexplained_answer(self) -> str:
        """The answer, if it is only a letter or a digit that the prompt doesn't have."""
        turns = self.conversation.turns
        found = _PLACE_IN_A_LIST.fullmatch("".join(turns[-1].parts).strip()) if turns else None
        return found[1] if found and not re.search(rf"\b{found[1]}\b", self._prompts()) else ""

    def _span_doubt(self, kind: str, name: str, value: object) -> Doubt | None:
        clip = "video" if self.uses[Media.VIDEO] else "audio" if self.uses[Media.AUDIO] else None
        has_both_ends = isinstance(value, list | dict) or _TWO_TIMES.fullmatch(str(value))
        is_a_word = isinstance(value, str) and not _NUMBER.search(value)
        if not clip or is_a_word or (kind == "time" and not has_both_ends):
            return None
        if has_both_ends or _OTHER_UNIT.search(name):  # our columns take one time, in seconds
            return Doubt("may mark a span", None)
        return Doubt("may mark a span", f"{clip}_{'end' if re.search('end|stop|to$', name) else 'start'}")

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
        named = (leaf for file in files for _, leaf in leaves_of("", file) if isinstance(leaf, str))
        return _stem(text) not in map(_stem, named)

    def _repeats(self, text: str) -> bool:
        if self._texts is None:
            self._texts = texts_of(self.conversation)
        return repeats(text, self._texts)


def _may_be_options(value: object) -> bool:
    if isinstance(value, str):
        return bool(_LETTERED.match(value)) or value.startswith(("['", '["'))
    if isinstance(value, dict):
        return {"a", "b"} <= {str(name).lower() for name in value}
    return (
        isinstance(value, list)
        and len(value) > 1
        and all(isinstance(item, str | int | float) for item in value)
    )


def _names_media(text: str) -> bool:
    return "\n" not in text and is_media_name(
        text.partition("?")[0] if text.startswith(_WEB) else text.strip()
    )


def _stem(path: str) -> str:
    return os.path.splitext(path.strip().replace("\\", "/").rpartition("/")[2])[0]
