"""A conversation as the JSON part of a shard, in formats 1 and 2. docs/format.md describes both.

A conversation is written in format 1 if that can hold it. Otherwise it is marked as format 2, and if a
reader of format 1 would train on the wrong thing, its messages move from "conversations" to "turns".
Such a reader then finds no conversation, and refuses the sample.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from ..errors import DataError
from .model import Box, Conversation, Media, ToolCall, Turn

#: A null in the JSON. A field map can't leave a field out, so bridge.yaml falls back on this.
ABSENT = "absent"
_QUOTED_ABSENT = f'"{ABSENT}"'
#: Marks a chat with an answer that isn't trained. Bridge would train it, so bridge.yaml gives it this
#: field in place of the conversation, and it refuses the sample.
MASKED_TURNS = "masked_turns"
NEWEST_FORMAT = 2
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e7)]
_Weight = Annotated[float, msgspec.Meta(ge=0)]


def as_stored(conversation: Conversation) -> dict[str, object]:
    stored: dict[str, object] = {} if conversation.id is None else {"id": conversation.id}
    is_misread = _is_misread_as_format_1(conversation)
    if is_misread or conversation.rejected or conversation.meta or conversation.label is not None:
        stored = {"format": 2, **stored}
    if conversation.text is not None:
        stored["text"] = conversation.text
    elif conversation.document:
        stored["document"] = Turn("assistant", conversation.document).to_openai(typed_parts=True)["content"]
    else:
        stored["turns" if is_misread else "conversations"] = [_message(turn) for turn in conversation.turns]
        for turn in conversation.turns:
            if not turn.weight and turn.role == "assistant":
                stored[MASKED_TURNS] = True
    if conversation.tools:
        stored["tools"] = conversation.tools
    if conversation.video_timestamps:
        stored["video_timestamps"] = conversation.video_timestamps
    if "format" in stored:
        stored |= _format_2_fields(conversation)
    stored[ABSENT] = None
    return stored


def stored_format(json_part: bytes) -> int:
    """The format of a JSON part that we wrote."""
    return 2 if json_part.startswith(b'{"format":2') else 1


def _is_misread_as_format_1(conversation: Conversation) -> bool:
    if conversation.label is False or conversation.document or conversation.soundtracks:
        return True
    for turn in conversation.turns:
        if turn.part_weights or turn.refs or turn.boxes or turn.weight not in (0, 1):
            return True
    return False


def _format_2_fields(conversation: Conversation) -> dict[str, object]:
    fields = {
        "rejected": [_message(turn) for turn in conversation.rejected] or None,
        "label": conversation.label,
        "soundtracks": conversation.soundtracks or None,
        "meta": conversation.meta or None,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _message(turn: Turn) -> dict[str, Any]:
    message = turn.to_openai(typed_parts=True) if turn.part_weights else turn.to_openai()
    if turn.weight != 1:
        message["weight"] = turn.weight or 0
    if turn.part_weights:
        for part, (_, weight) in zip(message["content"], turn.weighted_parts(), strict=True):
            part["weight"] = weight
    if turn.refs:
        message["refs"] = turn.refs
    if turn.boxes:
        message["boxes"] = turn.boxes
    return message


class _Part(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text", "image", "video", "audio"]
    text: str = ""
    weight: _Weight | None = None

    def to_part(self) -> str | Media:
        return self.text if self.type == "text" else Media(self.type)


class _Function(msgspec.Struct):
    name: str
    arguments: dict[str, object]


class _Call(msgspec.Struct):
    function: _Function
    id: str | None = None


class _Message(msgspec.Struct, forbid_unknown_fields=True):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | list[_Part]
    reasoning_content: str | None = None
    tool_calls: list[_Call] = []
    tool_call_id: str | None = None
    name: str | None = None
    weight: _Weight = 1
    refs: list[str] = []
    boxes: list[Box] = []

    def to_turn(self) -> Turn:
        calls = [ToolCall(call.function.name, call.function.arguments, call.id) for call in self.tool_calls]
        turn = Turn(self.role, [], self.reasoning_content, calls, self.tool_call_id, self.name, self.weight)
        turn.refs, turn.boxes = self.refs, self.boxes
        if isinstance(self.content, str):
            turn.parts = [self.content] if self.content else []
        else:
            turn.parts = [part.to_part() for part in self.content]
            if any(part.weight is not None for part in self.content):
                turn.part_weights = [1 if part.weight is None else part.weight for part in self.content]
        return turn


class _Marks(msgspec.Struct):
    """What tells our JSON from another tool's."""

    absent: None
    format: int = 1


class _Stored(_Marks, forbid_unknown_fields=True):
    id: object = None
    conversations: list[_Message] = []
    turns: list[_Message] = []
    masked_turns: bool = False
    text: str | None = None
    document: list[_Part] = []
    tools: list[dict[str, Any]] = []
    video_timestamps: list[list[Seconds]] = []
    rejected: list[_Message] = []
    label: bool | None = None
    soundtracks: dict[int, int] = {}
    meta: dict[str, Any] = {}


_DECODER = msgspec.json.Decoder(_Stored)


def decode(json_part: object, counts: Mapping[Media, int]) -> Conversation | None:
    """The conversation exactly as `as_stored` was given it, or None if another tool wrote this JSON."""
    if isinstance(json_part, str) and _QUOTED_ABSENT not in json_part:
        return None
    try:
        if isinstance(json_part, str | bytes):
            stored = _DECODER.decode(json_part)
        else:
            stored = msgspec.convert(json_part, _Stored, str_keys=True)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        _refuse_if_ours(json_part, str(error))
        return None
    if stored.format > NEWEST_FORMAT:
        _refuse_if_ours(json_part, "")
    conversation = Conversation(
        turns=[message.to_turn() for message in stored.turns or stored.conversations],
        tools=stored.tools,
        text=stored.text,
        id=stored.id,
        video_timestamps=stored.video_timestamps,
        document=[part.to_part() for part in stored.document],
        rejected=[message.to_turn() for message in stored.rejected],
        label=stored.label,
        soundtracks=stored.soundtracks,
        meta=stored.meta,
    )
    _check_media(conversation, counts)
    return conversation


def _refuse_if_ours(json_part: object, fault: str) -> None:
    """JSON in format 1 that somebody edited can still be read as a dialect. Later formats can't."""
    try:
        if isinstance(json_part, str | bytes):
            marks = msgspec.json.decode(json_part, type=_Marks)
        else:
            marks = msgspec.convert(json_part, _Marks)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return
    if marks.format > NEWEST_FORMAT:
        raise DataError("damaged_part", f"the sample is in format {marks.format}. Upgrade energon_chatml.")
    if marks.format > 1:
        raise DataError("damaged_part", f"the conversation is not valid ({fault}). Convert it again.")


def _check_media(conversation: Conversation, counts: Mapping[Media, int]) -> None:
    places = conversation.media + [Media.AUDIO] * len(conversation.soundtracks)
    if not places and not any(counts.values()):
        return
    for kind in Media:
        if places.count(kind) != counts.get(kind, 0):
            raise DataError(
                "media_mismatch",
                f"the conversation has {places.count(kind)} {kind.value} parts but the sample has "
                f"{counts.get(kind, 0)} {kind.value}s. Check the field map in dataset.yaml.",
            )
