"""One self-contained web page that shows samples as the model gets them."""

import functools
import json
import os
import random
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2

from ..conversation import Media
from ..encoders.chat.example import read_sample
from ..errors import DataError, UserError
from ..loading.plan import EmptyMemberError, EmptySplitError
from .check import SPLITS
from .datasets import SplitReader, open_split
from .dry_run import CountingEncoder, dry_run
from .embedding import embed

#: The histogram and the packs are made from this many samples, one packing buffer.
MEASURED_SAMPLES = 2000


def preview(
    path: str | os.PathLike[str],
    *,
    encoder: CountingEncoder | None,
    split: str,
    keys: Sequence[str],
    count: int,
    seed: int,
) -> str:
    """The page, with the samples that have `keys`, or else `count` drawn at random."""
    readers = open_split(path, split)
    total = sum(map(len, readers))
    chosen = [_find(path, split, key) for key in keys] or _draw(readers, count, seed)
    cards = [card for reader, index in chosen if (card := _card(reader, index, encoder))]
    run = None
    if encoder is not None:
        encoder.limit = MEASURED_SAMPLES
        run = dry_run(path, encoder, split=split, workers=0)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["number"] = "{:,}".format
    environment.filters["json"] = functools.partial(json.dumps, ensure_ascii=False)
    return environment.get_template("preview.html").render(
        name=Path(path).resolve().name,
        split=split,
        total=total,
        measured=min(total, MEASURED_SAMPLES),
        cards=cards,
        run=run,
    )


def _draw(readers: list[SplitReader], count: int, seed: int) -> Iterator[tuple[SplitReader, int]]:
    total = sum(map(len, readers))
    for index in sorted(random.Random(seed).sample(range(total), min(count, total))):
        for reader in readers:
            if 0 <= index < len(reader):
                yield reader, reader.indexes[index]
            index -= len(reader)


def _find(path: str | os.PathLike[str], first_split: str, key: str) -> tuple[SplitReader, int]:
    for split in dict.fromkeys((first_split, *SPLITS)):
        try:
            readers = open_split(path, split)
        except (EmptySplitError, EmptyMemberError):
            continue
        for reader in readers:
            if (index := reader.find(key)) is not None:
                return reader, index
    raise UserError(
        f"{path} has no sample with the key {key!r}. Keys are the names in the tars, up to the dot."
    )


def _card(reader: SplitReader, index: int, encoder: CountingEncoder | None) -> dict[str, Any] | None:
    raw = reader.raw(index)
    if (parts := raw.data[0]) is None:
        return None
    card = {"key": parts["__key__"], "shard": parts["__shard__"]}
    try:
        sample = reader.load(raw)
        conversation, media = read_sample(sample)
        shown = map(embed, media)
        turns = [
            (turn, [next(shown) if isinstance(part, Media) else part for part in turn.parts])
            for turn in conversation.turns
        ]
        if turns and not hasattr(sample, "conversation") and not hasattr(sample, "context"):
            turns[0] = turns[0][0], turns[0][1][:1]  # a caption's prompt is the encoder's, not the data's
        card.update(conversation=conversation, turns=turns, id=getattr(sample, "id", conversation.id))
        if encoder is not None:
            card["sequences"] = [
                {
                    "runs": list(_runs(encoder, sequence)),
                    "size": encoder.segment(sequence),
                    "cut": sequence.truncated_from,
                }
                for sequence in encoder.measure(sample)
            ]
    except DataError as error:
        card["error"] = error
    return card


def _runs(encoder: CountingEncoder, sequence: Any) -> Iterator[dict[str, Any]]:
    """Stretches of text that are alike in being trained, and runs of one media token."""
    is_media = encoder.is_media(sequence.ids).tolist()
    tokens = zip(sequence.ids.tolist(), sequence.trained.tolist(), is_media, strict=True)
    for (trained, media_id), group in groupby(
        tokens, lambda token: (token[1], token[0] if token[2] else None)
    ):
        ids = [token[0] for token in group]
        is_folded = media_id is not None and len(ids) > 1
        text = encoder.tokenizer.decode(ids[:1] if is_folded else ids, clean_up_tokenization_spaces=False)
        yield {"text": text, "trained": trained, "folded": len(ids) * is_folded}
