"""Users' own steps: `transforms` change an example before it is measured, and `augment` its pixels after."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import xxhash
from PIL import Image

from ...errors import DataError, UserError
from ...media.audio import Recording
from ...media.images import Picture
from ...media.specs import as_picture
from ..items import Origin
from .example import Example, MediaItem, Video
from .families import map_pictures
from .families.base import media_type_of

ExampleTransform = Callable[[Example, np.random.Generator], Example | None]
#: It takes uint8 [height, width, 3], and returns an array or a PIL image of the same size.
Augment = Callable[[np.ndarray, np.random.Generator], np.ndarray | Image.Image]

_ROLES = ("system", "user", "assistant", "tool")


def transformed(example: Example, transforms: Sequence[ExampleTransform], origin: Origin) -> Example:
    """The example after each transform in turn.

    The same sample always gets the same random numbers, because its length is planned before the run.
    """
    rng = np.random.default_rng(xxhash.xxh3_64_intdigest(f"{origin.shard}/{origin.key}".encode()))
    for transform in transforms:
        result = _call(transform, example, rng)
        if result is None:
            raise DataError("filtered", f"the transform {_name(transform)} returned None.")
        if not isinstance(result, Example):
            raise UserError(
                f"The transform {_name(transform)} returned a {type(result).__name__}. "
                "It must return an Example, or None to drop the sample."
            )
        example = result
        example.media = [
            item if isinstance(item, Video | Recording) else as_picture(item) for item in example.media
        ]
        _check(example, _name(transform))
        if example.conversation.label is not None:  # it may be 0, or one of numpy's booleans
            example.conversation.label = bool(example.conversation.label)
    return example


def _check(example: Example, transform_name: str) -> None:
    conversation = example.conversation
    places, kinds = conversation.media, list(map(media_type_of, example.media))
    if places != kinds:
        raise UserError(
            f"After the transform {transform_name}, the conversation has places for "
            f"{[kind.value for kind in places]} but example.media holds {[kind.value for kind in kinds]}. "
            "Change both alike."
        )
    if conversation.label not in (None, True, False):
        raise UserError(
            f"After the transform {transform_name}, the label is {conversation.label!r}. "
            "It must be True for a good answer, False for a bad one, or None."
        )
    for turn in conversation.turns + conversation.rejected:
        if turn.role not in _ROLES or not isinstance(turn.parts, list) or not turn.weight >= 0:
            raise UserError(
                f"After the transform {transform_name}, there is the turn {turn!r:.200}. Its role must be "
                f"one of {', '.join(_ROLES)}, its parts a list, and its weight 0 or more."
            )


def augmented(media: list[MediaItem], augment: Augment, seed: int) -> list[MediaItem]:
    """The media, marked to be augmented as they are decoded. All frames of a video get the same draws."""

    def marked(item: MediaItem, number: int) -> MediaItem:
        def edit(pixels: np.ndarray) -> np.ndarray:
            result = _call(augment, pixels, np.random.default_rng([seed, number]))
            picture = None if result is None else as_picture(result)
            if picture is None or (picture.height, picture.width) != pixels.shape[:2]:
                got = f"{picture.width}×{picture.height}" if picture else "None"
                raise UserError(
                    f"augment returned {got} for an image of {pixels.shape[1]}×{pixels.shape[0]}. It must "
                    "keep the size, since the tokens are planned already. Crop or resize in a transform."
                )
            return picture.pixels()

        def with_edit(picture: Picture) -> Picture:
            return dataclasses.replace(picture, edit=edit)

        return map_pictures([item], with_edit)[0]

    return [marked(item, number) for number, item in enumerate(media)]


def _call(step: Callable[..., object], *arguments: object) -> object:
    """A fault in the user's code ends the run. Stock Energon would skip the sample and go on."""
    try:
        return step(*arguments)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"{_name(step)} raised {error!r}. Mend it, or raise a DataError to have the sample skipped."
        ) from error


def _name(step: object) -> str:
    return getattr(step, "__name__", type(step).__name__)
