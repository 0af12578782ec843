"""What is gathered while one row is parsed, beside its conversation."""

from dataclasses import dataclass

import msgspec

from .model import Media
from .values import Fields

#: The keys that no parser understood, each with its value. A key of a message is named "message.KEY", and
#: one of a part "part.KEY". The value is None where a parser knows that the key is safe to leave out.
Unread = list[tuple[str, object]]


class MediaUse(msgspec.Struct, gc=False):
    """A file that a row names, and what the row says about using it."""

    #: Whatever the row holds: a path, a URI, Parquet's {"bytes", "path"}, a list of frames.
    file: object
    start_seconds: float | None = None
    end_seconds: float | None = None
    #: A duration with no start. It ends the clip only if it is clearly shorter than the file.
    stated_seconds: float | None = None
    #: Whether it stood beside a chat, where it might be in minutes, or be about something else.
    stated_loosely: bool = False
    fps: float | None = None
    frame_count: int | None = None
    min_frames: int | None = None
    max_frames: int | None = None
    #: The width and height to which the image or the frames are resized.
    size: tuple[int, int] | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None
    with_soundtrack: bool = False


@dataclass(slots=True)
class Reading:
    #: The row's keys that no parser has taken yet.
    fields: Fields
    unread: Unread
    #: One entry for each typed media part. Its `file` is None if the part names none.
    parts: list[tuple[Media, MediaUse]]
    #: How many turns the row gave as the prompt of its answer, where it sets the two apart.
    prompt_turns: int = 0
    #: Whether the answer came from a "chosen" column.
    has_chosen: bool = False

    def leave(self, fields: Fields, prefix: str = "") -> None:
        """Record the keys that remain in an object once it has been parsed."""
        for name, value in fields.items():
            self.unread.append((prefix + name, value))

    def note(self, name: str) -> None:
        """Record a key that is left out although we know what it is."""
        self.unread.append((name, None))
