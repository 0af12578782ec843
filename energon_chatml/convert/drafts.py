"""A source row as the samples that it will make, before any media file is read."""

import functools
import reprlib
from dataclasses import dataclass

import msgspec

from ..conversation import Conversation, Media
from ..conversation.dialects import VIDEO_CAPTION, dialect_of
from ..conversation.dialects.pairs import CAPTIONS
from ..conversation.literals import read_literal
from ..conversation.media_uses import (
    MEDIA_KEYS,
    NO_MEDIA,
    OPTION_KEYS,
    SPAN_ENDS,
    SPAN_STARTS,
    MediaUses,
    apply_row_options,
    take_duration,
    take_span,
    use_of,
)
from ..conversation.reading import Reading, Unread
from ..conversation.rows import parse_fields
from ..conversation.values import Fields, as_list, as_text, malformed, take, without_nulls
from ..errors import DataError
from ..sources.splits import SPLIT_COLUMNS, SplitName, split_in_row, split_of_word
from ..storage import ReadablePath
from .columns import FILE_NAMES, Columns, SampleType
from .key_names import kind_of_name
from .leftovers import Doubt, Judge, is_harmless
from .references import without_secrets
from .transforms import Transform

_CAPTIONS = frozenset(CAPTIONS)
_SPLIT_COLUMNS = frozenset(SPLIT_COLUMNS)
_LISTS = ("options", "context", "image", "video", "audio")


class _Short(reprlib.Repr):
    def repr_str(self, x: str, level: int) -> str:
        return super().repr_str(without_secrets(x), level)


_SHORT = _Short()
_SHORT.maxstring = 80


class Draft(msgspec.Struct):
    #: For an image or a clip with a caption, `text` is that caption.
    conversation: Conversation
    uses: MediaUses
    #: The names of the row's keys that aren't stored.
    left_out: set[str]
    #: What the row's "split" column says.
    split: SplitName | None = None

    def split_in(self, source: ReadablePath) -> SplitName | None:
        """The row's own split. Hugging Face's metadata.csv gives it as the file's folder: test/1.jpg."""
        if self.split or self.uses is NO_MEDIA or not source.name.startswith("metadata."):
            return self.split
        file = next((use.file for uses in self.uses.values() for use in uses), None)
        folders = file.replace("\\", "/").split("/")[:-1] if isinstance(file, str) else []
        is_relative = folders and folders[0] and ":" not in folders[0]
        return next(filter(None, map(split_of_word, folders)), None) if is_relative else None


class UnknownContent(DataError):
    """A row has keys that look like content, and the user hasn't said what to do with them."""

    def __init__(self, advice: dict[str, str]) -> None:
        super().__init__("unknown_content", " ".join(advice.values()))
        #: What the user can do, for each key or group of keys.
        self.advice = advice


def _advice(doubts: dict[str, tuple[Doubt, object]], fields: Fields) -> dict[str, str]:
    """Columns that would be mapped to one list, such as a column for each option, are taken together."""
    groups: dict[str, list[str]] = {}
    for name, (doubt, _) in doubts.items():
        is_listed = doubt.ours in _LISTS and "." not in name
        groups.setdefault(f"={doubt.ours}" if is_listed else name, []).append(name)
    texts = {}
    for group in groups.values():
        (doubt, value), names = doubts[group[0]], ",".join(group)
        use = "rewrite the row with --transform"
        if doubt.ours is not None and "." not in names:
            ours = f"{doubt.ours}s" if fields.get(f"{doubt.ours}s") else doubt.ours
            has_some = doubt.ours in _LISTS and fields.get(ours) and ours not in group
            use = f"map it (as in --column {ours}={f'{ours},' * bool(has_some)}{names})"
        texts[names] = (
            f'The key "{group[0]}" {doubt.why}: {_SHORT.repr(value)}. You can {use}, store it beside the '
            f"sample (--keep {names}), or leave it out (--ignore {names})."
        )
    return texts


@dataclass(frozen=True)
class Drafter:
    columns: Columns
    transform: Transform | None
    sample_type: SampleType

    def __call__(self, row: object) -> list[Draft]:
        """There are none if the transform drops the row, and several for a list of captions."""
        drafts = []
        for one in self.transform(row) if self.transform else (row,):
            unread: Unread = []
            if isinstance(one, list):
                one = {"messages": one}
            elif not isinstance(one, dict):
                raise malformed("the row", one, "it must be a JSON object")
            fields, kept = self.columns.rename(one, unread)
            if name := self._list_of_captions(fields):
                drafts += [
                    self._draft(fields | {name: text}, kept.copy(), unread.copy()) for text in fields[name]
                ]
            else:
                drafts.append(self._draft(fields, kept, unread))
        return drafts

    def _list_of_captions(self, fields: Fields) -> str | None:
        """The name of the column, if the row has several captions."""
        if type(fields.get("captions")) is str:
            fields["captions"] = read_literal(fields["captions"])[0]
        for name, value in fields.items():
            if type(value) is list and value and name in _CAPTIONS:
                is_first = name == next(filter(fields.get, CAPTIONS))
                if is_first and (
                    self.sample_type != "chat" or dialect_of(without_nulls(fields)) is VIDEO_CAPTION
                ):
                    return name
        return None

    def _draft(self, fields: Fields, kept: Fields, unread: Unread) -> Draft:
        split = None if _SPLIT_COLUMNS.isdisjoint(fields) else split_in_row(fields)
        if self.sample_type == "chat":
            conversation, uses = parse_fields(without_nulls(fields.copy()), unread)
        else:
            conversation, uses = _parse_captioned(fields, unread, self.sample_type)
        conversation.meta = kept
        if self.columns.keep:
            unread = self._without_kept(unread, kept)
        left_out, doubtful = set(), []
        for name, value in unread:
            left_out.add(name)
            if not is_harmless(name, value) and not _is_listed(name, self.columns.ignore):
                doubtful.append((name, value))
        if doubtful:
            judge = Judge(conversation, uses, left_out, is_chat=self.sample_type == "chat")
            doubts = {name: (doubt, value) for name, value in doubtful if (doubt := judge.doubt(name, value))}
            if doubts:
                raise UnknownContent(_advice(doubts, fields))
        return Draft(conversation, uses, left_out, split)

    def _without_kept(self, unread: Unread, kept: Fields) -> Unread:
        """Columns are kept already. A key of messages or parts is kept here, as a list of its values."""
        others = []
        for name, value in [pair for pair in unread if pair[0] not in kept]:
            if value is not None and _is_listed(name, self.columns.keep):
                kept.setdefault(name, []).append(value)
            else:
                others.append((name, value))
        return others


def _is_listed(name: str, names: list[str]) -> bool:
    """An option may name "message.note" as "note" too."""
    return name in names or name.rpartition(".")[2] in names


def _parse_captioned(row: Fields, unread: Unread, sample_type: SampleType) -> tuple[Conversation, MediaUses]:
    kind = Media.IMAGE if sample_type == "captioned-image" else Media.AUDIO
    fields = without_nulls(row.copy())
    if dialect_of(fields):
        raise _unmatched(row, f"it is a chat, in a dataset of the type {sample_type}. Convert chats apart")
    key = _key_of_file(kind, tuple(row), tuple(filter(fields.get, MEDIA_KEYS)))
    if len(files := as_list(fields.get(key))) != 1:
        why = f"it names {len(files)} {kind.value} files and needs one. Try --column {kind.value}=NAME"
        raise _unmatched(row, why)
    row_id = take(fields, "id", "image_id", "audio_id")
    fields.pop(key, None)
    use = use_of(files[0], kind, Reading(fields, unread, []))
    caption = take(fields, *CAPTIONS)
    caption = None if caption in (None, "", []) else as_text(caption, "the caption")
    if caption is None and kind is Media.AUDIO:
        raise _unmatched(row, "an audio clip needs a caption. Add one, or name it with --column caption=NAME")
    if _CAPTIONS.isdisjoint(row) and any(_may_be_caption(name, value) for name, value in fields.items()):
        why = "none is known as a caption. Give --column caption=NAME, or --column caption= for none"
        raise _unmatched(row, why)
    uses = {**NO_MEDIA, kind: [use]}
    if not OPTION_KEYS.isdisjoint(fields):
        apply_row_options(fields, uses)
    if fields and kind is Media.AUDIO and use.start_seconds is None and use.end_seconds is None:
        take_span(fields, use, SPAN_STARTS, SPAN_ENDS)
        take_duration(fields, use)
    unread += fields.items()
    return Conversation(text=caption, id=row_id), uses


@functools.lru_cache(maxsize=256)
def _key_of_file(kind: Media, keys: tuple[str, ...], filled_media_keys: tuple[str, ...]) -> str:
    """Without a column for media of any kind, the row's id may name its file."""
    candidates = (kind.value, f"{kind.value}s")
    others = () if filled_media_keys else (*FILE_NAMES, f"{kind.value}_id", "url", "id")
    return next((name for name in (*candidates, *others) if name in keys), "")


def _may_be_caption(name: str, value: object) -> bool:
    return isinstance(value, str | list) and (name == "title" or kind_of_name(name) != "about")


def _unmatched(row: Fields, why: str) -> DataError:
    return DataError("unknown_dialect", f"the row has the keys {list(row)!r:.400}, but {why}.")
