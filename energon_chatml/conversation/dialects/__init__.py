"""The registry of dialects. To add one, write a function that parses its rows, and list it here.

A parser takes the keys that it understands out of `reading.fields`. What it leaves there is reported.
"""

import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

from ..model import Conversation
from ..reading import Reading
from ..values import Fields
from . import chats, documents, gemini, pairs, preferences


class Dialect(NamedTuple):
    #: A row of this dialect has at least one key of each group.
    needs: tuple[Collection[str], ...]
    parse: Callable[[Reading], Conversation]
    #: Looks at the values, where the keys don't settle it.
    matches: Callable[[Fields], bool] | None = None


VIDEO_CAPTION = Dialect((["video", "videos"], pairs.CAPTIONS), pairs.parse_video_caption, pairs.has_video)
#: The first that suits a row parses it.
DIALECTS = (
    Dialect((preferences.CHOSEN,), preferences.parse_chosen, preferences.has_chosen),
    Dialect((["texts"], ["images"]), documents.parse_obelics, documents.is_obelics),
    Dialect((chats.MESSAGE_LISTS,), chats.parse_chat),
    Dialect((["contents"],), gemini.parse_contents, gemini.has_parts),
    Dialect((pairs.PROMPTS, ["answers"], ["tools"]), pairs.parse_xlam, pairs.answers_with_calls),
    Dialect((pairs.PROMPTS, pairs.ANY_ANSWER), pairs.parse_pair),
    Dialect((["question"], ["label"]), pairs.parse_pair, pairs.answers_in_label),
    Dialect((["text"], pairs.BESIDE_A_QUESTION), pairs.parse_question_in_text, pairs.asks_in_text),
    VIDEO_CAPTION,
    Dialect((["text_list"], ["image_info"]), documents.parse_mmc4),
    Dialect((["text"], ["image", "images"]), documents.parse_tagged_text, documents.has_image_tags),
)

#: The keys of a row that some dialect reads.
ROW_KEYS = frozenset(
    (*chats.KEYS, *documents.KEYS, *gemini.KEYS, *pairs.KEYS, *preferences.KEYS, "id", "objects")
)


def dialect_of(fields: Fields) -> Dialect | None:
    """None also for a lone "text", which is a document or a caption, depending on the dataset."""
    for dialect in _dialects_with(tuple(fields)):
        if dialect.matches is None or dialect.matches(fields):
            return dialect
    return None


@functools.lru_cache(maxsize=256)  # a file's rows nearly always have the same keys
def _dialects_with(keys: tuple[str, ...]) -> list[Dialect]:
    return [dialect for dialect in DIALECTS if not any(map(set(keys).isdisjoint, dialect.needs))]
