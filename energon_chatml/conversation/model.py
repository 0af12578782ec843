"""A conversation, whichever dialect it came from."""

import enum
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import msgspec

from ..errors import DataError

#: The places, in a turn's text, of the name of an object and of its box.
REF_TAG, BOX_TAG = "<ref-object>", "<bbox>"
_OBJECT_TAGS = re.compile(f"{REF_TAG}|{BOX_TAG}")


class Media(str, enum.Enum):
    """The place of one image, video or audio clip in a turn. The n-th place takes the n-th file."""

    IMAGE = "image"
    VIDEO = "video"
    AUDIO = "audio"

    __hash__ = str.__hash__  # Enum's own is written in Python, and these are keys of many dicts

    @property
    def tag(self) -> str:
        return f"<{self.value}>"


@dataclass(slots=True)
class ToolCall:
    name: str
    arguments: dict[str, object]
    id: str | None = None

    def to_openai(self) -> dict[str, object]:
        call: dict[str, object] = {
            "type": "function",
            "function": {"name": self.name, "arguments": self.arguments},
        }
        return call if self.id is None else {"id": self.id, **call}


@dataclass(slots=True)
class Box:
    """A box (left, top, right, bottom) or a point (x, y) on one of the conversation's images."""

    coordinates: list[float]
    #: Which of the conversation's images it lies on, from 0.
    image: int = 0
    #: Pixels of the image as it is stored, or fractions of its width and height.
    unit: Literal["pixels", "fraction"] = "pixels"


@dataclass(slots=True)
class Turn:
    role: str  # system, user, assistant or tool
    parts: list[str | Media]
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_id: str | None = None
    name: str | None = None
    #: How much an assistant turn counts in the loss. At 0 it is context only.
    weight: float = 1
    #: A factor on `weight` for each of `parts`. It is empty if they all count alike.
    part_weights: list[float] = field(default_factory=list)
    #: The n-th <ref-object> in this turn's text stands for the n-th of these names.
    refs: list[str] = field(default_factory=list)
    #: The n-th <bbox> in this turn's text stands for the n-th of these.
    boxes: list[Box] = field(default_factory=list)

    @property
    def media(self) -> list[Media]:
        return [part for part in self.parts if isinstance(part, Media)]

    @property
    def is_trained(self) -> bool:
        return self.role == "assistant" and self.weight > 0

    def weighted_parts(self) -> list[tuple[str | Media, float]]:
        """Each part with its factor on the turn's weight."""
        if self.part_weights and len(self.part_weights) != len(self.parts):
            raise DataError(
                "malformed_row",
                f"a turn has {len(self.parts)} parts and {len(self.part_weights)} part_weights. "
                "Give one weight for each part, or none.",
            )
        return list(zip(self.parts, self.part_weights or [1] * len(self.parts), strict=True))

    def with_objects(self, write_ref: Callable[[str], str], write_box: Callable[[Box], str]) -> "Turn":
        """A copy in which the names and boxes are written out in their places."""
        written = {REF_TAG: [*map(write_ref, self.refs)], BOX_TAG: [*map(write_box, self.boxes)]}
        for tag, texts in written.items():
            places = sum(part.count(tag) for part in self.parts)
            if texts and places != len(texts):
                raise DataError(
                    "malformed_row",
                    f"a turn has {places} {tag} tags for {len(texts)} objects. Give one tag for each.",
                )
        queues = {tag: iter(texts) for tag, texts in written.items()}

        def write(text: str) -> str:
            return _OBJECT_TAGS.sub(lambda tag: next(queues[tag[0]], tag[0]), text)

        parts = [part if isinstance(part, Media) else write(part) for part in self.parts]
        return replace(self, parts=parts, refs=[], boxes=[])

    def to_openai(self, *, typed_parts: bool = False) -> dict[str, Any]:
        """The message that chat templates take. Content is a string unless it needs typed parts."""
        message: dict[str, Any] = {"role": self.role}
        if typed_parts or Media in map(type, self.parts):
            message["content"] = [
                {"type": part.value} if isinstance(part, Media) else {"type": "text", "text": part}
                for part in self.parts or [""]
            ]
        else:
            message["content"] = "".join(self.parts)
        if self.reasoning is not None:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.to_openai() for call in self.tool_calls]
        if self.tool_call_id is not None:
            message["tool_call_id"] = self.tool_call_id
        if self.name is not None:
            message["name"] = self.name
        return message


@dataclass(slots=True)
class Conversation:
    """A chat (`turns`), a plain-text document (`text`) or a document with media (`document`)."""

    turns: list[Turn] = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)
    text: str | None = None
    id: object = None
    #: For each video, the time of each of its frames, in seconds. Empty where they aren't known.
    video_timestamps: list[list[float]] = field(default_factory=list)
    #: For each video, the time between its frames, which is all that Pai-Megatron-Patch stores.
    video_frame_seconds: list[float] = field(default_factory=list)
    #: Text and media in reading order, with no roles. All of its text is trained.
    document: list[str | Media] = field(default_factory=list)
    #: The worse answer of a preference pair. `turns` end with the chosen one, from `answer_start` on.
    rejected: list[Turn] = field(default_factory=list)
    #: Whether the answer was judged good or bad. It is None if nobody judged it.
    label: bool | None = None
    #: The number of a video's soundtrack among the audio clips, by the video's number. Soundtracks
    #: come after the other clips, and have no place of their own in the turns.
    soundtracks: dict[int, int] = field(default_factory=dict)
    #: The columns that `convert --keep` stored.
    meta: dict[str, Any] = field(default_factory=dict)

    @property
    def answer_start(self) -> int:
        """Where the last answer begins in `turns`, which is after the last user or system turn."""
        prompts = (index for index, turn in enumerate(self.turns) if turn.role in ("user", "system"))
        return max(prompts, default=-1) + 1

    @property
    def rejected_turns(self) -> list[Turn]:
        """The whole chat with the rejected answer in place of the chosen one. It has the same media."""
        return self.turns[: self.answer_start] + self.rejected

    def timestamps(self, video: int, frame_count: int) -> list[float]:
        """The time of each frame of a video. With nothing stored, the usual 2 frames a second."""
        if video < len(self.video_timestamps) and (stored := self.video_timestamps[video]):
            if len(stored) != frame_count or stored != sorted(stored):
                raise DataError(
                    "media_mismatch",
                    f"video {video + 1} has {frame_count} frames and {len(stored)} timestamps. "
                    "Give one for each frame, in rising order.",
                )
            return stored
        step = self.video_frame_seconds[video] if video < len(self.video_frame_seconds) else 0.5
        return [index * step for index in range(frame_count)]

    @property
    def media(self) -> list[Media]:
        if self.document:
            return [part for part in self.document if isinstance(part, Media)]
        return [kind for turn in self.turns for kind in turn.media]

    def to_json(self) -> bytes:
        """The `KEY.json` part of a shard, which `parse_stored` reads back."""
        from .stored import as_stored  # that module needs this one

        return msgspec.json.encode(as_stored(self))
