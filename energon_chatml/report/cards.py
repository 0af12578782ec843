"""What the preview page shows of one sample: the conversation on the left, and its tokens on the right."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np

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
) -> dict[str, Any] | None:
    """`piece` shows only that one of the sample's items."""
    if (parts := dataset.parts(index)) is None:
        return None
    card = {"key": parts["__key__"], "shard": f"{dataset.name}/{parts['__shard__']}"}
    try:
        sample = dataset.load(parts)
        card |= _conversation(Example(*read_sample(sample)), sample)
        if encoder is not None:
            # Once more, after the transforms and settings. If they drop it, it stays shown as it is stored.
            card |= _conversation(encoder.example_of(sample, Origin.of(sample, dataset.name)), sample)
            items: list[Any] = encoder.items_of(sample, dataset.name)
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


def _conversation(example: Example, sample: Any) -> dict[str, Any]:
    conversation = example.conversation
    boxes = _boxes_by_image(example)
    media = (
        embed(item) | {"boxes": next(boxes) if isinstance(item, Picture) else []} for item in example.media
    )
    own_turns = conversation.turns or [Turn("document", conversation.document)] * bool(conversation.document)
    turns = [
        {
            "turn": turn,
            "verdict": verdict,
            "parts": [
                (next(media) if isinstance(part, Media) else part, weight) for part, weight in _parts(turn)
            ],
        }
        for turn, verdict in zip(own_turns + conversation.rejected, _verdicts(conversation), strict=False)
    ]
    if turns and not hasattr(sample, "conversation") and not hasattr(sample, "context"):
        prompt = next(turn["parts"] for turn in turns if turn["turn"].role == "user")
        del prompt[1:]  # a caption's prompt is the encoder's, not the data's
    return {"conversation": conversation, "turns": turns, "id": getattr(sample, "id", conversation.id)}


def _parts(turn: Turn) -> list[tuple[str | Media, float]]:
    return turn.with_objects(str, lambda box: str(box.coordinates)).weighted_parts()


def _verdicts(conversation: Conversation) -> list[str]:
    """A word for each turn and each rejected turn, which is empty if nobody judged it."""
    verdict = "chosen" if conversation.rejected else _VERDICTS[conversation.label]
    judged = len(conversation.turns) - conversation.answer_start
    return [""] * conversation.answer_start + [verdict] * judged + ["rejected"] * len(
        conversation.rejected
    ) or [""]


def _boxes_by_image(example: Example) -> Iterator[list[dict[str, Any]]]:
    """For each image, its boxes and points, in hundredths of its width and height."""
    turns = example.conversation.turns + example.conversation.rejected
    images = [item for item in example.media if isinstance(item, Picture)]
    for number, image in enumerate(images):
        drawn = []
        for turn in turns:
            names = turn.refs if len(turn.refs) == len(turn.boxes) else [""] * len(turn.boxes)
            for name, box in zip(names, turn.boxes, strict=True):
                if box.image == number:
                    size = (image.width, image.height) if box.unit == "pixels" else (1, 1)
                    corners = 100 * np.reshape(box.coordinates, (-1, 2)) / size
                    (left, top), (width, height) = corners[0], corners[-1] - corners[0]
                    drawn.append({"name": name, "left": left, "top": top, "width": width, "height": height})
        yield drawn


def _sequences(encoder: ChatMLTaskEncoder, item: ChatItem, place: str) -> Iterator[dict[str, Any]]:
    for sequence in item.sequences:
        title = _VERDICTS[sequence.label] or place
        if isinstance(item, Pair):
            title = "chosen" if sequence.label else "rejected"
        yield {"title": title, "size": encoder.size_of(sequence), "runs": list(_runs(encoder, sequence))}


def _runs(encoder: ChatMLTaskEncoder, sequence: TokenSequence) -> Iterator[dict[str, Any]]:
    """Stretches of text that have one weight in the loss, and runs of one media token."""
    weights = sequence.trained * (1 if sequence.weights is None else sequence.weights)
    media_ids = np.where(encoder.is_media(sequence.ids), sequence.ids.astype(int), -1)
    tokens = zip(sequence.ids.tolist(), weights.tolist(), media_ids.tolist(), strict=True)
    for (weight, media_id), group in groupby(tokens, lambda token: token[1:]):
        ids = [token[0] for token in group]
        is_folded = media_id >= 0 and len(ids) > 1
        text = encoder.tokenizer.decode(ids[:1] if is_folded else ids, clean_up_tokenization_spaces=False)
        yield {"text": text, "weight": weight, "folded": len(ids) * is_folded}
