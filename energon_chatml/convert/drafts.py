"""A source row as the samples that it will make, before any media file is read."""

import contextlib
import reprlib
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..conversation import Conversation, Media, parse_row
from ..conversation.dialects import dialect_of
from ..conversation.dialects.pairs import CAPTIONS, is_video_caption
from ..conversation.media_uses import SPAN_ENDS, SPAN_STARTS, MediaUses, apply_row_options, take_span, use_of
from ..conversation.reading import MediaUse, Reading, Unread
from ..conversation.values import Fields, as_list, as_number, as_text, malformed, take
from ..errors import DataError
from .columns import FILE_NAMES, Columns, SampleType
from .leftovers import Doubt, Judge, kind_of_name
from .transforms import Transform

_MEDIA_KEYS = [name for kind in Media for name in (kind.value, f"{kind.value}s")]
_CAPTIONS = frozenset(CAPTIONS)
_LISTS = ("options", "context", "image", "video", "audio")
_SHORT = reprlib.Repr()
_SHORT.maxstring = 80


class Draft(NamedTuple):
    #: For an image or a clip with a caption, `text` is that caption.
    conversation: Conversation
    uses: MediaUses
    #: The names of the row's keys that aren't stored.
    left_out: set[str]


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
            for each in self._one_for_each_caption(fields):
                drafts.append(self._draft(each, dict(kept), unread.copy()))
        return drafts

    def _one_for_each_caption(self, fields: Fields) -> list[Fields]:
        if not _CAPTIONS.isdisjoint(fields) and (self.sample_type != "chat" or _is_captioned_video(fields)):
            name = next((name for name in CAPTIONS if fields.get(name)), None)
            if name and isinstance(fields[name], list):
                return [fields | {name: caption} for caption in fields[name]]
        return [fields]

    def _draft(self, fields: Fields, kept: dict[str, Any], unread: Unread) -> Draft:
        if self.sample_type == "chat":
            conversation, uses = parse_row(fields, unread)
        else:
            conversation, uses = _parse_captioned(fields, unread, self.sample_type)
        conversation.meta = kept
        return Draft(
            conversation, uses, self._account_for(unread, fields, conversation, uses) if unread else set()
        )

    def _account_for(
        self, unread: Unread, fields: Fields, conversation: Conversation, uses: MediaUses
    ) -> set[str]:
        """Keep, leave out or refuse each key. An option may name "message.note" as "note" too."""
        keep, ignore = self.columns.keep, self.columns.ignore
        judge = Judge(conversation, uses, [name for name, _ in unread], is_chat=self.sample_type == "chat")
        columns_kept, left_out = set(conversation.meta), set()
        doubts: dict[str, tuple[Doubt, object]] = {}
        for name, value in unread:
            short = name.rpartition(".")[2]
            if name in columns_kept:
                continue
            if value is not None and (name in keep or short in keep):  # one value from each message or part
                conversation.meta.setdefault(name, []).append(value)
                continue
            left_out.add(name)
            is_empty = value is None or (isinstance(value, str | list | dict) and not value)
            if not (is_empty or name in ignore or short in ignore) and (doubt := judge.doubt(name, value)):
                doubts.setdefault(name, (doubt, value))
        if doubts:
            raise UnknownContent(_advice(doubts, fields))
        return left_out


def _is_captioned_video(fields: Fields) -> bool:
    dialect = dialect_of({name: value for name, value in fields.items() if value is not None})
    return dialect is not None and dialect.matches is is_video_caption


def _parse_captioned(row: Fields, unread: Unread, sample_type: SampleType) -> tuple[Conversation, MediaUses]:
    kind = Media.IMAGE if sample_type == "captioned-image" else Media.AUDIO
    fields = {name: value for name, value in row.items() if value is not None}
    if dialect_of(fields):
        raise _unmatched(row, f"it is a chat, in a dataset of the type {sample_type}. Convert chats apart")
    reading = Reading(fields, unread)
    # Without a column for the file, the id may name it.
    own_keys = (kind.value, f"{kind.value}s")
    has_other_media = any(fields.get(name) for name in _MEDIA_KEYS if name not in own_keys)
    keys = own_keys if has_other_media else (*own_keys, *FILE_NAMES, f"{kind.value}_id", "url", "id")
    key = next((name for name in keys if name in row), "")
    if len(files := as_list(fields.get(key))) != 1:
        why = f"it names {len(files)} {kind.value} files and needs one. Try --column {kind.value}=NAME"
        raise _unmatched(row, why)
    row_id = take(fields, "id", "image_id", "audio_id")
    fields.pop(key, None)
    use = use_of(files[0], kind, reading)
    caption = take(fields, *CAPTIONS)
    caption = None if caption in (None, "", []) else as_text(caption, "the caption")
    if caption is None and kind is Media.AUDIO:
        raise _unmatched(row, "an audio clip needs a caption. Add one, or name it with --column caption=NAME")
    if _CAPTIONS.isdisjoint(row) and any(_may_be_caption(name, value) for name, value in fields.items()):
        why = "none is known as a caption. Give --column caption=NAME, or --column caption= for none"
        raise _unmatched(row, why)
    uses: MediaUses = {Media.IMAGE: [], Media.VIDEO: [], Media.AUDIO: [], kind: [use]}
    if fields:
        apply_row_options(fields, uses)
        if kind is Media.AUDIO and use.start_seconds is None and use.end_seconds is None:
            _take_segment(fields, use)
        reading.leave(fields)
    return Conversation(text=caption, id=row_id), uses


def _take_segment(fields: Fields, use: MediaUse) -> None:
    take_span(fields, use, SPAN_STARTS, SPAN_ENDS)
    if use.start_seconds is None and use.end_seconds is None and "duration" in fields:
        with contextlib.suppress(DataError):  # "3:25" is only a description
            use.stated_seconds = as_number(fields["duration"], '"duration"')
            del fields["duration"]


def _may_be_caption(name: str, value: object) -> bool:
    return isinstance(value, str | list) and (name == "title" or kind_of_name(name) != "about")


def _unmatched(row: Fields, why: str) -> DataError:
    return DataError("unknown_dialect", f"the row has the keys {list(row)!r:.400}, but {why}.")
