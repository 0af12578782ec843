"""What a row's columns are called, and which type of sample they make."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, Literal, get_args

from ..conversation import has_dialect
from ..conversation.values import first_of
from ..errors import DataError, UserError
from ..sources import Batch
from ..sources.folders import AUDIO_SUFFIXES, IMAGE_SUFFIXES, VIDEO_SUFFIXES

SampleType = Literal["chat", "captioned-image", "audio-text"]
SAMPLE_TYPES: tuple[SampleType, ...] = get_args(SampleType)

CAPTIONS = ("caption", "captions", "text", "txt", "transcription", "transcript", "sentence")
IDS = ("id", "image_id", "audio_id")

_SUFFIXES = {"image": IMAGE_SUFFIXES, "audio": AUDIO_SUFFIXES, "video": VIDEO_SUFFIXES}
_ALIASES = {
    **dict.fromkeys(("img", "jpg", "png", "image_path", "img_path", "image_file", "image_url"), "image"),
    **dict.fromkeys(("wav", "audio_path", "audio_file", "audio_filepath", "wav_path"), "audio"),
    **dict.fromkeys(("video_path", "video_file"), "video"),
}
# These name a file of any kind, or just say where a text came from.
_FILE_NAMES = ("file_name", "filename", "file_path", "filepath", "file", "path")
_MEDIA = frozenset((*_SUFFIXES, *(f"{kind}s" for kind in _SUFFIXES)))
_OTHER_NAMES = frozenset((*_ALIASES, *_FILE_NAMES))
_CHAT = """messages conversations conversation system tools history instruction prompt question query input
    context output completion response answer"""
_KNOWN = frozenset((*_MEDIA, *CAPTIONS, *IDS, *_CHAT.split()))
_SURVEYED_ROWS = 200


class Columns:
    """Gives a row's columns their usual names: first by the user's `mapping`, then by common aliases."""

    def __init__(self, mapping: Mapping[str, str]) -> None:
        #: From our name to theirs. An empty one of theirs says that there is no such column.
        self.mapping = {ours.strip().lower(): theirs.strip().lower() for ours, theirs in mapping.items()}
        if unknown := self.mapping.keys() - _KNOWN:
            raise UserError(
                f"A column can't be mapped to {min(unknown)!r}. Write OURS=YOURS, as in caption=description, "
                f"with one of these on the left: {', '.join(sorted(_KNOWN))}."
            )
        self.recognised = _KNOWN | _OTHER_NAMES | set(filter(None, self.mapping.values()))

    def __call__(self, row: Any) -> Any:
        if not isinstance(row, dict):
            return row
        fields = {name.strip().lower(): value for name, value in row.items()}
        if self.mapping:
            mapped = {ours: fields.get(theirs) for ours, theirs in self.mapping.items() if theirs in fields}
            blank = {ours: None for ours, theirs in self.mapping.items() if not theirs}
            moved = {*self.mapping, *self.mapping.values()}
            fields = {name: value for name, value in fields.items() if name not in moved} | mapped | blank
        if not _OTHER_NAMES.isdisjoint(fields):
            self._apply_aliases(fields)
        return fields

    def _apply_aliases(self, fields: dict[str, Any]) -> None:
        for name in [name for name in fields if name in _OTHER_NAMES]:
            kind = _ALIASES.get(name) or _kind_by_suffix(fields[name])
            if kind and kind not in self.mapping and not (fields.get(kind) or fields.get(f"{kind}s")):
                fields[kind] = fields.pop(name)


def media_reference(fields: dict[str, Any], kind: str) -> Any:
    """The image or clip of a row that has just one. Without a column for it, the id may name the file."""
    for name in (kind, f"{kind}s", *_FILE_NAMES, f"{kind}_id", "url", "id"):
        if name in fields:
            return fields[name]
    return None


def survey(batch: Batch, columns: Columns) -> Iterator[Any]:
    """The first rows that can be parsed."""
    for _, item in islice(batch.items(), _SURVEYED_ROWS):
        try:
            yield columns(batch.parse(item))
        except DataError:
            continue


def commonest_type(rows: Iterable[Any]) -> SampleType:
    votes = Counter(filter(None, map(type_of, rows)))
    return votes.most_common(1)[0][0] if votes else "chat"


def type_of(row: Any) -> SampleType | None:
    if not isinstance(row, dict):
        return "chat" if isinstance(row, list) else None
    if has_dialect(row):
        return "chat"
    if row.get("image") or row.get("images") or "image_id" in row:
        return "captioned-image"
    if row.get("audio") or row.get("audios") or "audio_id" in row:
        return "audio-text"
    if first_of(row, "caption", "captions") is not None:
        return "captioned-image"
    return "chat" if "text" in row else None


def _kind_by_suffix(value: Any) -> str | None:
    suffix = os.path.splitext(value)[1].lower() if isinstance(value, str) else ""
    return next((kind for kind, suffixes in _SUFFIXES.items() if suffix in suffixes), None)
