"""A row in any dialect, or the JSON part of a shard, as a conversation."""

from collections.abc import Mapping
from typing import TypeVar

import msgspec

from ..errors import DataError
from .dialects import chats, dialect_of, preferences
from .media_uses import MEDIA_KEYS, NO_MEDIA, MediaUses, media_of_row
from .model import Conversation, Media
from .objects import place_objects
from .placement import place_media, place_named_files
from .reading import Reading, Unread
from .stored import Seconds, decode
from .tools import settle_tools
from .values import Fields, as_list, as_text, fields_of, from_json, malformed, take
from .weights import join_answers

T = TypeVar("T")

_COLUMNS = frozenset((*chats.KEYS, *preferences.KEYS))


def has_dialect(row: object) -> bool:
    """Whether `row` is a chat. A lone "text" isn't: beside an image or a clip it is a caption."""
    return dialect_of(fields_of(row, "the row")) is not None


def parse_row(row: object) -> tuple[Conversation, MediaUses]:
    """Parse a source row. Also returns its files of each kind, in order."""
    return parse_fields(_row_fields(row), [])


def parse_fields(fields: Fields, unread: Unread) -> tuple[Conversation, MediaUses]:
    """Like `parse_row`, for fields with lower-case names and no nulls, which it uses up.

    Every key of the row, its messages and their parts that isn't understood is added to `unread`.
    """
    reading = Reading(fields, unread, [])
    conversation = _parse(reading)
    turns = conversation.turns
    has_tags = has_answer = False
    for turn in turns:
        if turn.role == "assistant" and (turn.parts or turn.tool_calls or turn.reasoning):
            has_answer = True
        for part in turn.parts:
            has_tags = has_tags or "<" in part
    if has_tags and not reading.parts:
        place_named_files(turns, reading, [file for key in MEDIA_KEYS for file in as_list(fields.get(key))])
    uses = media_of_row(reading, ids_name_files=len(turns) > 1)
    if has_tags or reading.parts or uses is not NO_MEDIA or len(turns) == 1:
        _place(conversation, {kind: len(found) for kind, found in uses.items()}, fields)
    if turns and not has_answer:
        raise DataError(
            "no_answer",
            "the chat has no assistant turn, or only empty ones, so nothing to train on. Add an answer, or "
            "name its column with --column answer=NAME.",
        )
    if len(turns) == 2 and turns[0].role == "user" and not turns[0].parts:
        raise DataError("malformed_row", "the prompt is empty, so the answer would follow nothing. Add one.")
    unread += fields.items()
    return conversation, uses


def parse_stored(stored: object, counts: Mapping[Media, int]) -> Conversation:
    """Parse a shard's conversation, ours or another tool's, beside which `counts` media are stored."""
    if (ours := decode(stored, counts)) is not None:
        return ours
    reading = Reading(_row_fields(from_json(stored, "the conversation")), [], [])
    is_pair = not chats.has_messages(reading.fields)
    conversation = _parse(reading)
    if is_pair and conversation.turns and (options := take(reading.fields, "choices", "options")):
        raise malformed("the list of choices", options, "we don't know how to word it. Put it in the prompt")
    _place(conversation, counts, reading.fields)
    if counts.get(Media.VIDEO):
        conversation.video_timestamps = _seconds(reading.fields, "video_timestamps", list[list[Seconds]])
        conversation.video_frame_seconds = _seconds(reading.fields, "second_per_grid_ts", list[Seconds])
    return conversation


def _seconds(fields: Fields, name: str, shape: type[T]) -> T:
    try:
        return msgspec.convert(fields.get(name, []), shape)
    except msgspec.ValidationError as error:
        raise malformed(f'"{name}"', fields[name], f"it must list seconds for each video ({error})") from None


def _row_fields(row: object) -> Fields:
    return {"messages": row} if isinstance(row, list) else fields_of(row, "the row")


def _parse(reading: Reading) -> Conversation:
    fields = reading.fields
    if dialect := dialect_of(fields):
        row_id = fields.pop("id", None)
        conversation = dialect.parse(reading)
        conversation.id = row_id
        _complete(conversation, reading)
        return conversation
    if "text" in fields:
        return Conversation(text=as_text(fields.pop("text"), '"text"'), id=fields.pop("id", None))
    raise DataError(
        "unknown_dialect",
        f"the row has the keys {list(fields)!r:.400}, which match no dialect. It needs messages or "
        "conversations, instruction and output, prompt and completion, or text. Name its columns, as in "
        "--column prompt=NAME --column answer=NAME, or rewrite it with --transform.",
    )


def _complete(conversation: Conversation, reading: Reading) -> None:
    """What all dialects share."""
    has_columns = not _COLUMNS.isdisjoint(reading.fields)
    if has_columns:
        preferences.add_rejected(conversation, reading)
    conversation.turns = join_answers(conversation.turns)
    if has_columns:
        chats.add_columns(conversation, reading)
        preferences.add_label(conversation, reading.fields)
    settle_tools(conversation, reading)


def _place(conversation: Conversation, counts: Mapping[Media, int], fields: Fields) -> None:
    if conversation.text is not None:
        if any(counts.values()):
            raise DataError(
                "media_mismatch",
                "the row is a text with media, in a dataset of chats. Mark each image's place in the text "
                "with <image>, write the row as a chat, or convert captions apart.",
            )
        return
    place_media(conversation.turns, counts)
    if counts.get(Media.IMAGE) or "objects" in fields:
        place_objects(conversation, fields, counts.get(Media.IMAGE, 0))
    if len(conversation.turns) == 1 and _is_document(conversation):
        turn = conversation.turns.pop()
        if turn.media:
            conversation.document = turn.parts
        else:
            conversation.text = "".join(turn.parts)


def _is_document(conversation: Conversation) -> bool:
    """ms-swift writes a text for pre-training as a chat with one plain assistant turn."""
    turn = conversation.turns[0]
    extras = (turn.reasoning, turn.tool_calls, turn.part_weights, turn.refs, turn.boxes, conversation.tools)
    is_judged = conversation.rejected or conversation.label is not None
    return turn.role == "assistant" and turn.weight == 1 and not (any(extras) or is_judged)
