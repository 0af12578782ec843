"""What the preview page shows of one sample: the conversation on the left, and its tokens on the right."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
from megatron.energon import Sample

from .._energon.datasets import Dataset
from ..conversation import Conversation, Media, Turn
from ..encoders.chat.encoder import ChatMLTaskEncoder
from ..encoders.chat.example import Example, read_sample
from ..encoders.chat.sequences import ChatItem, Pair, TokenSequence
from ..encoders.items import Origin
from ..errors import DataError
from ..media.images import Picture
from .embedding import embed

_VERDICTS = {True: "good", False: "bad", None: ""}


def card_of(
    dataset: Dataset, index: int, encoder: ChatMLTaskEncoder | None, piece: int | None = None
) -> dict[str, object] | None:
    """`piece` shows only that one of the sample's items."""
    if (parts := dataset.parts(index)) is None:
        return None
    card: dict[str, object] = {"key": parts["__key__"], "shard": f"{dataset.name}/{parts['__shard__']}"}
    try:
        sample = dataset.load(parts)
        card |= _conversation(Example(*read_sample(sample)), sample)
        if encoder is not None:
            # Once more, after the transforms and settings. If they drop it, it stays shown as it is stored.
            card |= _conversation(encoder.example_of(sample, Origin.of(sample, dataset.name)), sample)
            items = encoder.items_of(sample, dataset.name)
            card["notes"] = [note for item in items for note in item.notes]
            card["sequences"] = [
                shown
                for number, item in enumerate(items)
                if piece in (None, number)
                for shown in _sequences(encoder, item, f"{number + 1} of {len(items)}" * (len(items) > 1))
            ]
    except DataError as error:
        card["error"] = error
    return card


class _ShownTurn(NamedTuple):
    turn: Turn
    #: Such as "chosen" or "bad". It is empty if nobody judged the turn.
    verdict: str
    #: Each text, or embedded image, video or clip, with its factor on the turn's weight.
    parts: list[tuple[str | dict[str, object], float]]


def _conversation(example: Example, sample: Sample) -> dict[str, object]:
    conversation, boxes = example.conversation, _boxes_by_image(example)
    media = (
        embed(item) | {"boxes": next(boxes) if isinstance(item, Picture) else []} for item in example.media
    )
    turns = []
    for turn, verdict in _judged_turns(conversation):
        parts = turn.with_objects(str, lambda box: str(box.coordinates)).weighted_parts()
        shown = [(next(media) if isinstance(part, Media) else part, weight) for part, weight in parts]
        turns.append(_ShownTurn(turn, verdict, shown))
    if not hasattr(sample, "conversation") and not hasattr(sample, "context"):
        for one in turns:
            if one.turn.role == "user":
                del one.parts[1:]  # a caption's prompt is the encoder's, not the data's
    return {"conversation": conversation, "turns": turns, "id": getattr(sample, "id", conversation.id)}


def _judged_turns(conversation: Conversation) -> Iterator[tuple[Turn, str]]:
    if conversation.document:
        yield Turn("document", conversation.document), ""
    verdict = "chosen" if conversation.rejected else _VERDICTS[conversation.label]
    answer_start = conversation.answer_start
    for index, turn in enumerate(conversation.turns):
        yield turn, verdict if index >= answer_start else ""
    for turn in conversation.rejected:
        yield turn, "rejected"


def _boxes_by_image(example: Example) -> Iterator[list[dict[str, object]]]:
    """For each image, its boxes and points, in hundredths of its width and height."""
    turns = example.conversation.turns + example.conversation.rejected
    images = [item for item in example.media if isinstance(item, Picture)]
    for number, image in enumerate(images):
        drawn: list[dict[str, object]] = []
        for turn in turns:
            names = turn.refs if len(turn.refs) == len(turn.boxes) else [""] * len(turn.boxes)
            for name, box in zip(names, turn.boxes, strict=True):
                if box.image == number:
                    size = (image.width, image.height) if box.unit == "pixels" else (1, 1)
                    corners = 100 * np.reshape(box.coordinates, (-1, 2)) / size
                    (left, top), (width, height) = corners[0], corners[-1] - corners[0]
                    drawn.append({"name": name, "left": left, "top": top, "width": width, "height": height})
        yield drawn


def _sequences(encoder: ChatMLTaskEncoder, item: ChatItem, place: str) -> Iterator[dict[str, object]]:
    for sequence in item.sequences:
        title = _VERDICTS[sequence.label] or place
        if isinstance(item, Pair):
            title = "chosen" if sequence.label else "rejected"
        yield {"title": title, "size": encoder.size_of(sequence), "runs": list(_runs(encoder, sequence))}


def _runs(encoder: ChatMLTaskEncoder, sequence: TokenSequence) -> Iterator[dict[str, object]]:
    """Stretches of text that have one weight in the loss, and runs of one media token."""
    weights = sequence.trained * (1 if sequence.weights is None else sequence.weights)
    media_ids = np.where(encoder.is_media(sequence.ids), sequence.ids.astype(int), -1)
    tokens = zip(sequence.ids.tolist(), weights.tolist(), media_ids.tolist(), strict=True)
    for (weight, media_id), group in groupby(tokens, lambda token: token[1:]):
        ids = [token[0] for token in group]
        is_folded = media_id >= 0 and len(ids) > 1
        text = encoder.tokenizer.decode(ids[:1] if is_folded else ids, clean_up_tokenization_spaces=False)
        yield {"text": text, "weight": weight, "folded": len(ids) * is_folded}
