"""The stored form of a conversation."""

import json

import pytest

from energon_chatml.conversation import Box, Conversation, Media, ToolCall, Turn, parse_stored
from energon_chatml.errors import DataError

ASK, ANSWER = Turn("user", ["Name a fruit."]), Turn("assistant", ["Plum."])
BOXED = Turn("assistant", ["<ref-object> at <bbox>"], refs=["kettle"], boxes=[Box([1, 2, 3, 4])])
#: Each conversation, with its format and whether a reader of format 1 finds its messages.
CASES = {
    "plain": (Conversation([ASK, ANSWER], id=7), 1, True),
    "neighbours": (Conversation([ASK, Turn("assistant", [], weight=0), ANSWER]), 1, True),
    "call": (Conversation([ASK, Turn("assistant", [], "Hm.", [ToolCall("f", {"a": None}, "1")])]), 1, True),
    "pair": (Conversation([ASK, ANSWER], rejected=[Turn("assistant", ["Brick."])]), 2, True),
    "good": (Conversation([ASK, ANSWER], label=True), 2, True),
    "meta": (Conversation([ASK, ANSWER], meta={"score": 3}), 2, True),
    "bad": (Conversation([ASK, ANSWER], label=False), 2, False),
    "fraction": (Conversation([ASK, Turn("assistant", ["Plum."], weight=0.5)]), 2, False),
    "spans": (Conversation([ASK, Turn("assistant", ["No.", "Plum."], part_weights=[0, 1])]), 2, False),
    "boxes": (Conversation([Turn("user", [Media.IMAGE]), BOXED]), 2, False),
    "document": (Conversation(document=[Media.IMAGE, "A wall."]), 2, False),
    "soundtrack": (Conversation([Turn("user", [Media.VIDEO]), ANSWER], soundtracks={0: 0}), 2, False),
}


@pytest.mark.parametrize("name", CASES)
def test_round_trip(name):
    conversation, version, is_visible = CASES[name]
    media = conversation.media + [Media.AUDIO] * len(conversation.soundtracks)
    counts = {kind: media.count(kind) for kind in Media}
    stored = json.loads(conversation.to_json())
    assert parse_stored(conversation.to_json(), counts) == parse_stored(stored, counts) == conversation
    assert (stored.get("format", 1), "conversations" in stored) == (version, is_visible)


def test_a_later_format_is_refused():
    with pytest.raises(DataError, match=r"format 3\. Upgrade"):
        parse_stored('{"format": 3, "conversations": [], "novelty": 1, "absent": null}', {})


def test_objects_are_written_in_their_places():
    assert BOXED.with_objects(str.upper, lambda box: str(box.coordinates)).parts == ["KETTLE at [1, 2, 3, 4]"]


def test_weights_that_an_edit_left_behind_are_refused():
    with pytest.raises(DataError, match="1 parts and 2 part_weights"):
        Turn("assistant", ["Plum."], part_weights=[0, 1]).weighted_parts()
