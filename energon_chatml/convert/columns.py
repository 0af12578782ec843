"""What a row's columns are called, and which type of sample they make."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Literal, get_args

from ..conversation.dialects import ROW_KEYS, dialect_of
from ..conversation.dialects.pairs import CAPTIONS
from ..conversation.media_uses import MEDIA_KEYS, OPTION_KEYS
from ..conversation.reading import Unread
from ..conversation.values import Fields, as_list, lower_case_names, without_nulls
from ..errors import UserError
from ..media.file_names import EXTENSIONS, kind_of

SampleType = Literal["chat", "captioned-image", "audio-text"]
SAMPLE_TYPES: tuple[SampleType, ...] = get_args(SampleType)

#: These name a file of any kind, or just say where a text came from.
FILE_NAMES = ("file_name", "filename", "file_path", "filepath", "file", "path")
_ALIASES = {
    **dict.fromkeys(("img", "jpg", "png", "image_path", "img_path", "image_file", "image_url"), "image"),
    **dict.fromkeys(("wav", "audio_path", "audio_file", "audio_filepath", "wav_path"), "audio"),
    **dict.fromkeys(("video_path", "video_file"), "video"),
}
_OTHER_NAMES = frozenset((*_ALIASES, *FILE_NAMES))
_MEDIA = frozenset((*MEDIA_KEYS, *(f"{kind}_id" for kind in EXTENSIONS)))
# Options are worded only if the user asks for it, so the parser knows them by a name that no row has.
_OPTIONS, _LETTERED = "options", "lettered_options"
_KNOWN = (ROW_KEYS | _MEDIA | OPTION_KEYS | {_OPTIONS, "split"}) - {_LETTERED}
_WORD_BREAKS = re.compile("[ _-]")
_BY_LETTERS = {_WORD_BREAKS.sub("", name): name for name in sorted(_KNOWN | _OTHER_NAMES)}


class Columns:
    """Gives a row's columns their usual names: first by the user's `mapping`, then by common aliases."""

    def __init__(
        self, mapping: Mapping[str, str], keep: Iterable[str] = (), ignore: Iterable[str] = ()
    ) -> None:
        #: From our name to theirs. An empty one of theirs says that there is no such column.
        self.mapping = {ours.strip().lower(): theirs.strip().lower() for ours, theirs in mapping.items()}
        self.keep, self.ignore = _names(keep), _names(ignore)
        if unknown := self.mapping.keys() - _KNOWN:
            raise UserError(
                f"A column can't be mapped to {min(unknown)!r}. Write OURS=YOURS, as in caption=description, "
                f"with one of these on the left: {', '.join(sorted(_KNOWN))}."
            )
        theirs = {name for names in self.mapping.values() for name in (names, *_names(names))}
        #: The names by which a table's header is told from a title above it.
        self.recognised = (_KNOWN | _OTHER_NAMES | theirs) - {""}

    def rename(self, row: Mapping[str, object], unread: Unread) -> tuple[Fields, Fields]:
        """The row's fields, nulls included, and the columns to keep. Those set aside go to `unread`."""
        fields = lower_case_names(row)
        kept = {name: fields[name] for name in self.keep if fields.get(name) is not None} if self.keep else {}
        if self.mapping:
            fields = self._mapped(fields, unread)
        for name in self.ignore:
            if name in fields and name not in self.mapping and fields.pop(name) is not None:
                unread.append((name, None))
        for name, known in _other_spellings(tuple(fields)):
            if known in _OTHER_NAMES:
                kind = _ALIASES.get(known) or kind_of(fields[name])
                if kind and kind not in self.mapping and not (fields.get(kind) or fields.get(f"{kind}s")):
                    fields[kind] = fields.pop(name)
            elif known not in fields and known not in self.mapping:
                fields[known] = fields.pop(name)
        return fields, kept

    def _mapped(self, fields: Fields, unread: Unread) -> Fields:
        mapped: Fields = {}
        used = set()
        for ours, theirs in self.mapping.items():
            names = [theirs] if theirs in fields else [name.strip() for name in theirs.split(",")]
            used.update(names)
            if len(names) > 1:  # several columns make one list
                cells = [fields.get(name) for name in names]
                mapped[ours] = [item for cell in cells for item in as_list(cell) or [""] * (ours == _OPTIONS)]
            elif theirs in fields or not theirs:
                mapped[ours] = fields.get(theirs)
        replaced = self.mapping.keys() - used
        unread += [(name, None) for name in sorted(replaced) if fields.get(name) is not None]
        if _OPTIONS in mapped:
            mapped[_LETTERED] = mapped.pop(_OPTIONS)
        return {name: value for name, value in fields.items() if name not in used | replaced} | mapped


@functools.lru_cache(maxsize=256)  # a file's rows nearly always have the same keys
def _other_spellings(names: tuple[str, ...]) -> list[tuple[str, str]]:
    """The names that are aliases, or ours with other breaks between words, as "loss scale" is."""
    known = ((name, _BY_LETTERS.get(_WORD_BREAKS.sub("", name))) for name in names if name not in _KNOWN)
    return [(name, ours) for name, ours in known if ours]


def type_of(row: object) -> SampleType | None:
    """The type that a row, or a shard's sample, would have by itself. Its names are in lower case."""
    if not isinstance(row, dict):
        return "chat" if isinstance(row, list) else None
    if dialect_of(fields := without_nulls(row)):
        return "chat"
    if fields.get("image") or fields.get("images"):
        return "captioned-image"
    if fields.get("audio") or fields.get("audios") or "audio_id" in fields:
        return "audio-text"
    if not fields.keys().isdisjoint(("image_id", *CAPTIONS[:2])):
        return "captioned-image"
    return "chat" if "text" in fields else None


def _names(names: Iterable[str]) -> list[str]:
    """Each may be several, with commas between them."""
    listed = ",".join([names] if isinstance(names, str) else names).split(",")
    return sorted({name.strip().lower() for name in listed} - {""})
