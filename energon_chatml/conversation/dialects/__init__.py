"""The registry of dialects. To add one, write a function that knows its rows and one that parses them.

A parser takes the keys that it understands out of `reading.fields`. What it leaves there is reported.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..model import Conversation
from ..reading import Reading
from ..values import Fields
from . import chats, documents, gemini, pairs, preferences


class Dialect(NamedTuple):
    matches: Callable[[Fields], bool]
    parse: Callable[[Reading], Conversation]


#: The first that matches a row parses it.
DIALECTS = [
    Dialect(preferences.has_chosen, preferences.parse_chosen),
    Dialect(documents.is_obelics, documents.parse_obelics),
    Dialect(chats.has_messages, chats.parse_chat),
    Dialect(gemini.has_contents, gemini.parse_contents),
    Dialect(pairs.is_xlam, pairs.parse_xlam),
    Dialect(pairs.is_pair, pairs.parse_pair),
    Dialect(pairs.asks_in_text, pairs.parse_question_in_text),
    Dialect(pairs.is_video_caption, pairs.parse_video_caption),
    Dialect(documents.is_mmc4, documents.parse_mmc4),
    Dialect(documents.is_tagged_text, documents.parse_tagged_text),
]

#: The keys of a row that some dialect reads.
ROW_KEYS = frozenset(
    (*chats.KEYS, *documents.KEYS, *gemini.KEYS, *pairs.KEYS, *preferences.KEYS, "id", "objects")
)


def dialect_of(fields: Fields) -> Dialect | None:
    """None also for a lone "text", which is a document or a caption, depending on the dataset."""
    for dialect in DIALECTS:
        if dialect.matches(fields):
            return dialect
    return None
