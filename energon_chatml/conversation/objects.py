"""ms-swift's "objects": the names and boxes for which <ref-object> and <bbox> stand in the text."""

from typing import Annotated, Literal, TypeVar

import msgspec

from ..errors import DataError
from .model import BOX_TAG, REF_TAG, Box, Conversation, Turn
from .values import Fields, fields_of, from_json, malformed

T = TypeVar("T")


class _Objects(msgspec.Struct, forbid_unknown_fields=True):
    ref: list[str] = []
    bbox: list[list[Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]]] = []
    bbox_type: Literal["real", "norm1"] = "real"
    image_id: list[Annotated[int, msgspec.Meta(ge=0)]] = []


def place_objects(conversation: Conversation, fields: Fields, image_count: int) -> None:
    """Give each turn the objects for its tags. A row with no such tag keeps its "objects" unread."""
    texts = [part for turn in conversation.turns + conversation.rejected for part in turn.parts]
    if not any(REF_TAG in text or (BOX_TAG in text and "</bbox>" not in text) for text in texts):
        return
    if "objects" not in fields:
        answers = (part for turn in conversation.turns if turn.is_trained for part in turn.parts)
        if any(REF_TAG in text or BOX_TAG in text for text in answers):
            raise DataError(
                "malformed_row", f'an answer has {REF_TAG} or {BOX_TAG}, but no "objects". Add them.'
            )
        return
    objects = fields.pop("objects")
    _deal(conversation.turns, objects, image_count, uses_all=True)
    if conversation.rejected:
        prompt = [Turn(turn.role, turn.parts) for turn in conversation.turns[: conversation.answer_start]]
        _deal(
            prompt + conversation.rejected,
            fields.pop("rejected_objects", objects),
            image_count,
            uses_all=False,
        )


def _deal(turns: list[Turn], given: object, image_count: int, *, uses_all: bool) -> None:
    try:
        objects = msgspec.convert(fields_of(from_json(given, '"objects"'), '"objects"'), _Objects)
    except msgspec.ValidationError as error:
        raise malformed(
            '"objects"', given, f'it must list "ref" and "bbox" as ms-swift does ({error})'
        ) from None
    images = objects.image_id + [0] * (len(objects.bbox) - len(objects.image_id))
    boxes = []
    for coordinates, image in zip(objects.bbox, images, strict=False):
        if len(coordinates) not in (2, 4) or image >= image_count:
            rule = f"it must have 2 or 4 numbers, and lie on one of the row's {image_count} images"
            raise malformed('a box of "objects"', coordinates, rule)
        boxes.append(Box(coordinates, image, "fraction" if objects.bbox_type == "norm1" else "pixels"))
    shares = zip(
        _shares(turns, REF_TAG, objects.ref, uses_all), _shares(turns, BOX_TAG, boxes, uses_all), strict=True
    )
    for turn, (turn_refs, turn_boxes) in zip(turns, shares, strict=True):
        turn.refs, turn.boxes = turn_refs, turn_boxes


def _shares(turns: list[Turn], tag: str, items: list[T], uses_all: bool) -> list[list[T]]:
    counts = [sum(part.count(tag) for part in turn.parts) for turn in turns]
    if sum(counts) > len(items) or (uses_all and sum(counts) < len(items)):
        raise DataError(
            "malformed_row",
            f'the chat has {sum(counts)} {tag} tags but "objects" lists {len(items)}. Give one for each tag.',
        )
    remaining = iter(items)
    return [[next(remaining) for _ in range(count)] for count in counts]
