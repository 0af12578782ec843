"""The settings that each dataset of a blend may have for itself, as its `subflavors` (Energon 8: `tags`)."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np

from ..._energon.names import Tags
from ...conversation import Media, Turn
from ...errors import UserError
from ...media.images import PixelBudget
from .chats import ChatTokenizer
from .example import Example, MediaItem, Video
from .families import ModelFamily
from .tasks import ItemMaker, Room
from .templates.template import ChatTemplate

_Count = Annotated[int, msgspec.Meta(ge=1)]


@dataclass(frozen=True, kw_only=True)
class DatasetSettings:
    #: The system prompt of the chats that have none.
    system: str | None = None
    train_on: Literal["all_turns", "last_turn"] = "all_turns"
    #: Variables for the chat template, beyond the encoder's own.
    template_kwargs: dict[str, Any] | None = None
    min_pixels: _Count | None = None
    max_pixels: _Count | None = None
    max_frames: _Count | None = None
    max_fps: Annotated[float, msgspec.Meta(gt=0)] | None = None

    def updated(self, values: Mapping[str, object]) -> "DatasetSettings":
        """A copy with the settings that `values` names. Any other names are the user's own, and ignored."""
        changes = {}
        for setting in dataclasses.fields(self):
            if setting.name in values:
                value = values[setting.name]
                try:  # not strictly, since YAML reads 1e6 as a string
                    changes[setting.name] = msgspec.convert(value, setting.type, strict=False)
                except msgspec.ValidationError:
                    raise UserError(
                        f"{setting.name} is {value!r}, but it must be {_RULES[setting.name]}."
                    ) from None
        return dataclasses.replace(self, **changes)

    @property
    def pixel_budget(self) -> PixelBudget:
        return PixelBudget(self.min_pixels, self.max_pixels)

    def check_can_be_honoured(self, template: ChatTemplate, family: ModelFamily) -> None:
        family.check_pixel_budget(self.pixel_budget)
        for name in ("max_frames", "max_fps"):
            if getattr(self, name) and Media.VIDEO not in family.placeholders:
                raise UserError(f"{name} is set, but this processor or layout takes no video. Remove it.")
        if self.system is not None and "a system turn" not in template.traits.renders:
            raise UserError("system is set, but the chat template doesn't render a system turn. Remove it.")
        if self.template_kwargs and (unread := template.traits.render.never_reads(self.template_kwargs)):
            raise UserError(
                f"template_kwargs has {unread[0]!r}, which the chat template never reads. "
                "Check its spelling, or remove it."
            )

    def apply(self, example: Example, family: ModelFamily) -> None:
        conversation = example.conversation
        turns = conversation.turns
        if self.system is not None and turns and turns[0].role != "system":
            conversation.turns = [Turn("system", [self.system]), *turns]
        if self.train_on == "last_turn":
            conversation.turns = _last_turn_only(conversation.turns)
            conversation.rejected = _last_turn_only(conversation.rejected)
        if example.media:
            if self.max_frames or self.max_fps:
                example.media = [self._thinned(item) for item in example.media]
            if self.min_pixels or self.max_pixels:
                example.media = family.with_pixel_budget(example.media, self.pixel_budget)

    def _thinned(self, item: MediaItem) -> MediaItem:
        """A video with frames spread evenly from its first to its last, each keeping its own time."""
        if not isinstance(item, Video):
            return item
        times = item.timestamps_seconds
        count = min(len(times), self.max_frames or len(times))
        if self.max_fps:
            count = min(count, int((times[-1] - times[0]) * self.max_fps + 1e-6) + 1)
        kept = np.linspace(0, len(times) - 1, count).round().astype(int).tolist()
        frames, times = [item.frames[index] for index in kept], [times[index] for index in kept]
        return dataclasses.replace(item, frames=frames, timestamps_seconds=times)


class Recipe(NamedTuple):
    """How the samples of one dataset are encoded."""

    settings: DatasetSettings
    maker: ItemMaker


class Recipes:
    """The recipe of each dataset. Each is made once, because new `template_kwargs` mean probing again."""

    def __init__(
        self, defaults: Mapping[str, object], chats: ChatTokenizer, family: ModelFamily, room: Room
    ) -> None:
        self._chats, self._family, self._room = chats, family, room
        self._by_settings: dict[str, Recipe] = {}
        self._default = self._make(DatasetSettings().updated(defaults))

    def of(self, tags: Tags) -> Recipe:
        if not tags or _SETTING_NAMES.isdisjoint(tags):
            return self._default
        key = repr([(name, value) for name, value in tags.items() if name in _SETTING_NAMES])
        if key not in self._by_settings:
            self._by_settings[key] = self._make(self._default.settings.updated(tags))
        return self._by_settings[key]

    def _make(self, settings: DatasetSettings) -> Recipe:
        chats = self._chats
        settings.check_can_be_honoured(chats.template, self._family)
        if settings.template_kwargs:
            chats = chats.with_variables(settings.template_kwargs)
        return Recipe(settings, ItemMaker(chats, self._family, self._room))


_SETTING_NAMES = frozenset(setting.name for setting in dataclasses.fields(DatasetSettings))
_RULES = {
    "system": "text",
    "train_on": "one of 'all_turns', 'last_turn'",
    "template_kwargs": "a mapping from names to values",
    "max_fps": "a number above 0",
    **dict.fromkeys(("min_pixels", "max_pixels", "max_frames"), "a whole number above 0"),
}


def _last_turn_only(turns: list[Turn]) -> list[Turn]:
    last = max((index for index, turn in enumerate(turns) if turn.role == "assistant"), default=0)
    return [dataclasses.replace(turn, weight=0) for turn in turns[:last]] + turns[last:]
