"""What `check` finds."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from ..conversation import Conversation
from ..encoders.chat.example import MediaItem, Video, encoded_bytes
from ..encoders.chat.families.base import media_type_of
from ..media.audio import Recording


@dataclass(frozen=True)
class Problem:
    dataset: str
    split: str
    shard: str | None
    key: str | None
    reason: str
    message: str


@dataclass
class Measure:
    """The least, the mean and the greatest of many numbers, in constant memory."""

    count: int = 0
    total: float = 0
    least: float = math.inf
    greatest: float = -math.inf

    def add(self, other: "Measure") -> None:
        self.count += other.count
        self.total += other.total
        self.least, self.greatest = min(self.least, other.least), max(self.greatest, other.greatest)

    def as_json(self) -> dict[str, float]:
        return {"min": self.least, "mean": self.total / self.count, "max": self.greatest, "total": self.total}


@dataclass
class Findings:
    problems: list[Problem] = field(default_factory=list)
    samples_by_split: Counter[str] = field(default_factory=Counter)
    #: The reason for each sample that has a problem, by its split, its dataset and its index.
    unusable: dict[tuple[str, str, int], str] = field(default_factory=dict)
    #: By kind of media and quantity, such as ("image", "width").
    measures: dict[tuple[str, str], Measure] = field(default_factory=dict)
    #: How many samples have each thing that goes beyond a plain chat, such as "weights".
    contents: Counter[str] = field(default_factory=Counter)

    def add(self, other: "Findings") -> None:
        self.contents.update(other.contents)
        self.problems += other.problems
        self.unusable |= other.unusable
        self.samples_by_split.update(other.samples_by_split)
        for name, measure in other.measures.items():
            self.measures.setdefault(name, Measure()).add(measure)

    def count_contents(self, conversation: Conversation) -> None:
        turns = conversation.turns
        has = {
            "reasoning": any(turn.reasoning for turn in turns),
            "a rejected answer": bool(conversation.rejected),
            "a good label": conversation.label is True,
            "a bad label": conversation.label is False,
            "weights": any(turn.part_weights or turn.weight not in (0, 1) for turn in turns),
            "boxes": any(turn.boxes for turn in turns),
        }
        self.contents.update(name for name, is_there in has.items() if is_there)

    def measure(self, item: MediaItem) -> None:
        values: dict[str, float] = {"bytes": encoded_bytes([item])}
        if isinstance(item, Recording):
            values.update(seconds=item.seconds, sampling_rate=item.sampling_rate)
        else:
            picture = item.frames[0] if isinstance(item, Video) else item
            values.update(width=picture.width, height=picture.height)
        if isinstance(item, Video):
            values.update(frames=len(item.frames))
        for quantity, value in values.items():
            self.measures.setdefault((media_type_of(item).value, quantity), Measure()).add(
                Measure(1, value, value, value)
            )

    def as_json(self) -> dict[str, object]:
        problems = list(map(asdict, self.problems))
        return {
            "problems": problems,
            "samples": self.samples_by_split,
            "contents": self.contents,
            "media": self.media_as_json(),
        }

    def media_as_json(self) -> dict[str, dict[str, Any]]:
        media: dict[str, dict[str, Any]] = {}
        for (kind, quantity), measure in self.measures.items():
            media.setdefault(kind, {"count": measure.count})[quantity] = measure.as_json()
        return media
