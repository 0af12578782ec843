"""Deciding where in the turns each image, video and audio clip belongs."""

import re
from collections.abc import Mapping

from ..errors import DataError
from .model import Media, Turn

_ABOUT_MARKUP = re.compile(r"</(image|video|audio)>|\b(tag|element|html5?|svg)\b|标签", re.IGNORECASE)


def place_media(turns: list[Turn], counts: Mapping[Media, int]) -> None:
    """Give `turns` exactly `counts[kind]` places of each kind, or raise.

    Typed parts win. Without them, tags such as <image> mark the places, and without tags the media go in
    front of the first user turn. A tag that marks no place stays text.
    """
    typed = [kind for turn in turns for kind in turn.media]
    unplaced: list[Media] = []
    for kind in Media:
        count = counts.get(kind, 0)
        if kind in typed:
            _require_equal(typed.count(kind), f"{kind.value} parts", count, kind)
        elif count and not _replace_tags(turns, kind, count):
            unplaced += [kind] * count
    if unplaced:
        first_user_turn = next((turn for turn in turns if turn.role == "user"), None)
        if first_user_turn is None:
            raise DataError("media_mismatch", "the row has media but no user turn to put them in. Add one.")
        first_user_turn.parts[:0] = unplaced
    for turn in turns:
        if turn.role == "user":
            _refuse_orphan_tags(turn, counts, turns)


def _require_equal(places: int, what: str, count: int, kind: Media) -> None:
    if places != count:
        raise DataError(
            "media_mismatch",
            f"the prompts have {places} {what} but the row lists {count} {kind.value}s. "
            f"Give one {kind.value} for each.",
        )


def _count_tags(turns: list[Turn], kind: Media) -> int:
    return sum(part.count(kind.tag) for turn in turns for part in turn.parts)


def _replace_tags(turns: list[Turn], kind: Media, count: int) -> bool:
    tagged = [turn for turn in turns if turn.role != "assistant"]
    tags = _count_tags(tagged, kind)
    if not tags:
        return False
    if tags < count == _count_tags(turns, kind):  # the answers show media too
        tagged, tags = turns, count
    _require_equal(tags, f"{kind.tag} tags", count, kind)
    for turn in tagged:
        parts: list[str | Media] = []
        for part in turn.parts:
            first, *rest = (part,) if isinstance(part, Media) else part.split(kind.tag)
            parts.append(first)
            for text in rest:
                parts += (kind, text)
        turn.parts = [part for part in parts if part]
    return True


def _refuse_orphan_tags(turn: Turn, counts: Mapping[Media, int], turns: list[Turn]) -> None:
    """With no media of its kind, a tag at the edge of a line means a lost file, unless it is HTML."""
    for part in turn.parts:
        if "<" not in part or _ABOUT_MARKUP.search(part):
            continue
        for kind in Media:
            if counts.get(kind) or kind.tag not in part:
                continue
            if any(
                line.startswith(kind.tag) or line.endswith(kind.tag) for line in part.strip().splitlines()
            ):
                prompts = [turn for turn in turns if turn.role != "assistant"]
                _require_equal(_count_tags(prompts, kind), f"{kind.tag} tags", 0, kind)
