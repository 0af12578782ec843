"""What the chat encoder needs to know about a model's media, and the answers for a model without any."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from ....conversation import Box, Media
from ....errors import DataError, UserError
from ....media.images import Picture, PixelBudget
from ..example import MediaItem, Video
from ..templates.template import ChatTemplate

if TYPE_CHECKING:
    from transformers import ProcessorMixin


@dataclass(frozen=True, kw_only=True)
class FamilyOptions:
    """The encoder's options that concern media."""

    as_uint8: bool = False
    #: Whether a large JPEG may be decoded at a reduced scale, when it is about to be shrunk anyway.
    reduces_jpegs: bool = False
    #: The rate of time positions in videos, where it isn't the one in the model's config.json.
    tokens_per_second: float | None = None


class Expansion(NamedTuple):
    #: The rendered text, with what the processor puts in place of each placeholder.
    text: str
    #: How often each placeholder token in `text` is repeated in the ids. It is empty if none is repeated.
    repeats: tuple[int, ...] = ()
    #: Whatever `decode` needs to know of the text.
    context: str = ""


class ModelFamily:
    """How one kind of model turns media into tokens, tensors and positions.

    A sample goes through `expand` and `patch_counts` when it is measured, and these may read only headers.
    `decode` runs once the sample has its place in a batch, and `collate` joins the results.
    """

    #: The token that the template renders for each kind of media that the model takes.
    placeholders: dict[Media, str]
    #: Whether the model has three position axes (M-RoPE), which `positions` gives.
    has_mrope = False
    position_dtype: type[np.generic] = np.int64
    #: Whether it has such positions, but only the model itself can compute them.
    needs_own_positions = False
    #: Whether the tokens of an image attend to each other in both directions.
    has_image_attention = False
    #: Whether a video's `soundtrack` reaches the model.
    takes_soundtracks = False
    #: Whether the chat template writes the tokens around a placeholder, where other processors add them.
    needs_template = False
    #: The fields of a dataset's `PixelBudget` that the family can honour.
    budget_fields: tuple[str, ...] = ()

    def __init__(
        self,
        processor: "ProcessorMixin" = None,
        template: ChatTemplate | None = None,
        options: FamilyOptions | None = None,
    ) -> None:
        self.processor = processor
        self.options = options or FamilyOptions()
        self.placeholders = {}

    def length_settings(self) -> dict[str, object]:
        """All that decides the media's tokens, by the names that users know."""
        family = type(self)
        # A user's class counts with its code, so that editing it measures the lengths again.
        return {"model family": family.__name__ if family.__module__.startswith(__package__) else family}

    def patch_counts(self, media: list[MediaItem]) -> list[int]:
        """The patches of each image or group of frames that the vision tower attends over, for its cost."""
        return []

    def expand(self, text: str, media: list[MediaItem]) -> Expansion:
        """Work out the media's tokens from their headers."""
        raise NotImplementedError

    def is_placeholder(self, ids: np.ndarray) -> np.ndarray:
        """Which of the ids are the placeholder tokens that `Expansion.repeats` counts."""
        raise NotImplementedError

    def decode(self, media: list[MediaItem], context: str) -> object:
        """One sample's media, decoded into whatever form `collate` takes."""
        raise NotImplementedError

    def positions(self, ids: np.ndarray, media: list[MediaItem]) -> np.ndarray:
        """The M-RoPE positions, with the shape [3, len(ids)]. It is called only if `has_mrope`."""
        raise NotImplementedError

    def collate(self, decoded: list[Any]) -> dict[str, torch.Tensor]:
        """The media tensors of a batch. Every name is there, with no rows for a kind that is absent."""
        return {}

    def token_types(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        """The processor's other outputs that have a value for each token."""
        return {}

    def finish(self, tensors: dict[str, torch.Tensor]) -> None:
        """Replace uint8 pixels by the processor's floats, on whichever device they are."""

    def resized_size(self, picture: Picture) -> tuple[int, int]:
        """The width and height to which the model scales an image, before any padding or tiling."""
        raise UserError(f"The size that {self._name} gives an image isn't known. Use a family that knows it.")

    def box_coordinates(self, box: Box, picture: Picture) -> list[int]:
        """A box or a point on `picture`, as the model counts them. Most count from 0 to 1000."""
        return scaled_coordinates(box, picture, (1000, 1000))

    def write_box(self, box: Box, picture: Picture) -> str:
        raise self._no_grounding()

    def write_ref(self, name: str) -> str:
        """The name of an object that a box belongs to."""
        raise self._no_grounding()

    def check_pixel_budget(self, budget: PixelBudget) -> None:
        for name, value in budget._asdict().items():
            if value is not None and name not in self.budget_fields:
                raise UserError(
                    f"{name} is {value}, but {self._name} can't size one dataset's images by it. "
                    "Remove it, and set the size on the processor."
                )
        if budget.min_pixels and budget.max_pixels and budget.min_pixels > budget.max_pixels:
            raise UserError(
                f"min_pixels is {budget.min_pixels}, which is more than max_pixels, {budget.max_pixels}. "
                "Lower it."
            )

    def with_pixel_budget(self, media: list[MediaItem], budget: PixelBudget) -> list[MediaItem]:
        """The same media, with each image and frame marked to be sized by `budget`."""
        self.check_pixel_budget(budget)
        return map_pictures(media, lambda picture: dataclasses.replace(picture, budget=budget))

    def check_kinds(self, media: list[MediaItem]) -> None:
        for kind in map(media_type_of, media):
            if kind not in self.placeholders:
                raise DataError(
                    "unsupported_media",
                    f"the sample has {kind.value} input, which this processor or its template lacks. "
                    "Pass the processor of a model that takes it, and not only its tokenizer.",
                )

    def check_placeholders(self, text: str, media: list[MediaItem]) -> None:
        kinds = list(map(media_type_of, media))
        for kind in dict.fromkeys(kinds):
            rendered, count = text.count(self.placeholders[kind]), kinds.count(kind)
            if rendered != count:
                raise DataError(
                    "template_refused",
                    f"the template renders {rendered} of the sample's {count} {kind.value}s. "
                    "Move them to a user turn.",
                )

    def template_needed(self) -> UserError:
        return UserError(
            f"{self._name} has no chat template, and only that says which tokens stand around its media. "
            "Set processor.chat_template, such as to that of the model's instruct version."
        )

    @property
    def _name(self) -> str:
        return "a tokenizer alone" if self.processor is None else type(self.processor).__name__

    def _no_grounding(self) -> UserError:
        return UserError(
            f"The data has objects, but we don't know how the model of {self._name} writes boxes. Put them "
            "in the text, or pass a family with write_box and write_ref."
        )


def media_type_of(item: MediaItem) -> Media:
    if isinstance(item, Picture):
        return Media.IMAGE
    return Media.VIDEO if isinstance(item, Video) else Media.AUDIO


def map_pictures(media: list[MediaItem], function: Callable[[Picture], Picture]) -> list[MediaItem]:
    """The media, with `function` applied to each image and each frame."""

    def mapped(item: MediaItem) -> MediaItem:
        if isinstance(item, Video):
            return dataclasses.replace(item, frames=[function(frame) for frame in item.frames])
        return function(item) if isinstance(item, Picture) else item

    return [mapped(item) for item in media]


def scaled_coordinates(box: Box, picture: Picture, size: tuple[int, int]) -> list[int]:
    """The box's coordinates if `picture` had the given width and height."""
    stored = (picture.width, picture.height) if box.unit == "pixels" else (1, 1)
    return [round(value / stored[n % 2] * size[n % 2]) for n, value in enumerate(box.coordinates)]
