"""A conversation, whichever dialect it came from, and its stored JSON form."""

import enum
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ..errors import DataError


class Media(str, enum.Enum):
    """The place of one image, video or audio clip in a turn. The n-th place takes the n-th file."""

    IMAGE = "image"
    VIDEO = "video"
    AUDIO = "audio"

    @property
    def tag(self) -> str:
        return f"<{self.value}>"


@dataclass(slots=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str | None = None

    def to_openai(self) -> dict[str, Any]:
        call = {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}
        return call if self.id is None else {"id": self.id, **call}


@dataclass(slots=True)
class Turn:
    role: str  # system, user, assistant or tool
    parts: list[str | Media]
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_id: str | None = None
    name: str | None = None
    weight: int = 1

    @property
    def media(self) -> list[Media]:
        return [part for part in self.parts if isinstance(part, Media)]

    @property
    def is_trained(self) -> bool:
        return self.role == "assistant" and self.weight == 1

    def to_openai(self, *, typed_parts: bool = False) -> dict[str, Any]:
        """The message that chat templates take. Content is a string unless it needs typed parts."""
        message: dict[str, Any] = {"role": self.role}
        if typed_parts or self.media:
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
    """A chat, or a plain-text document when `text` is set and there are no turns."""

    turns: list[Turn] = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)
    text: str | None = None
    id: Any = None
    #: For each video, the time of each of its frames, in seconds. Empty where they aren't known.
    video_timestamps: list[list[float]] = field(default_factory=list)
    #: For each video, the time between its frames, which is all that Pai-Megatron-Patch stores.
    video_frame_seconds: list[float] = field(default_factory=list)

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
        return [kind for turn in self.turns for kind in turn.media]

    def to_json(self) -> bytes:
        """The `KEY.json` part of a shard, which `parse_stored` reads back."""
        stored: dict[str, Any] = {} if self.id is None else {"id": self.id}
        if self.text is not None:
            stored["text"] = self.text
        else:
            stored["conversations"] = [
                turn.to_openai() if turn.weight else {**turn.to_openai(), "weight": 0} for turn in self.turns
            ]
        if self.tools:
            stored["tools"] = self.tools
        if self.video_timestamps:
            stored["video_timestamps"] = self.video_timestamps
        return msgspec.json.encode(stored)
