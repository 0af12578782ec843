import json
import random

import pytest
from shards import messages

from energon_chatml.conversation import Media, ToolCall, Turn, parse_row, parse_stored
from energon_chatml.errors import DataError

IMAGE, VIDEO, AUDIO = Media
EXCHANGE = [Turn("user", ["Hi"]), Turn("assistant", ["Hello"])]
CALL = {"name": "add", "arguments": {"a": 1}}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": messages("Hi", "Hello")},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {
            "Conversations": [{"From": "Human", "Value": "Hi"}, {"From": "GPT", "Value": "Hello"}],
            "images": None,
        },
        {"conversations": {"from": ["human", "gpt"], "value": ["Hi", "Hello"]}},
        {"messages": json.dumps(messages("Hi", "Hello")), "tools": ""},
        {
            "messages": messages(
                [{"type": "text", "text": "Hi", "image_url": None}], [{"type": "text", "value": "Hello"}]
            )
        },
        {"texts": [{"user": "Hi", "assistant": "Hello", "source": "x"}]},
        {"instruction": "Hi", "input": "", "output": "Hello", "text": "ignored"},
        {"prompt": "Hi", "completion": "Hello"},
        {"instruction": "Hi", "prompt": "### Instruction: Hi", "output": "", "response": "Hello"},
        {"messages": [*messages("Hi"), {"role": "assistant", "content": None, "refusal": "Hello"}]},
        {"prompt": messages("Hi"), "completion": messages("", "Hello")[1:]},
        messages("Hi", "Hello"),
    ],
)
def test_every_dialect_gives_the_same_turns(row):
    assert parse_row(row)[0].turns == EXCHANGE


def test_alpaca_with_history_and_system():
    row = {
        "system": "Be brief",
        "history": [["Hi", "Hello"]],
        "instruction": "Add",
        "question": "1",
        "input": "2",
        "output": 2,
    }
    assert parse_row(row)[0].turns == [
        Turn("system", ["Be brief"]),
        *EXCHANGE,
        Turn("user", ["Add\n1\n2"]),
        Turn("assistant", ["2"]),
    ]


@pytest.mark.parametrize(
    "call",
    [
        {"from": "function_call", "value": json.dumps(CALL)},
        {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": CALL}]},
        {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}]},
        {"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(CALL)}]},
    ],
)
def test_tool_calls_in_every_spelling(call):
    results = [{"from": "observation", "value": "1"}, {"role": "tool", "content": {"sum": 1}}]
    row = {"messages": [*messages("Hi"), call, *results], "tools": json.dumps([{"name": "add"}])}
    conversation, _ = parse_row(row)
    assert conversation.turns[1:] == [
        Turn("assistant", [], tool_calls=[ToolCall("add", {"a": 1})]),
        Turn("tool", ["1"]),
        Turn("tool", ['{"sum": 1}']),
    ]
    assert conversation.tools == [{"type": "function", "function": {"name": "add"}}]


@pytest.mark.parametrize(
    ("prompt", "media", "parts"),
    [
        ("a<image>b<video>", {"image": "1.png", "videos": ["v.mp4"]}, ["a", IMAGE, "b", VIDEO]),
        ("Look", {"images": ["1.png", "2.png"]}, [IMAGE, IMAGE, "Look"]),
        ("<video>", {"video": ["1.jpg", "2.jpg"]}, [VIDEO]),
        ("How do I use the HTML tag <video>", {}, ["How do I use the HTML tag <video>"]),
        ("What does the <video> tag do?", {}, ["What does the <video> tag do?"]),
        (
            [{"type": "image_url", "image_url": {"url": "1.png"}}, "is <image> a tag"],
            {},
            [IMAGE, "is <image> a tag"],
        ),
    ],
)
def test_media_keep_their_place_and_other_tags_stay_text(prompt, media, parts):
    conversation, _ = parse_row({"messages": messages(prompt, "<video> and <image> are tags"), **media})
    assert [turn.parts for turn in conversation.turns] == [parts, ["<video> and <image> are tags"]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {"messages": messages("<image><image><image>", "a"), "images": ["1", "2"]},
            "3 <image> tags but the row lists 2",
        ),
        (
            {"messages": messages("<image>\nWhat?", "a"), "img_path": "1.png"},
            "1 <image> tags but the row lists 0",
        ),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "role of message 1 is 'narrator'"),
        ({"messages": [{"role": "user", "body": "a"}]}, 'must have a "content"'),
        ({"messages": [{"role": "assistant", "content": "a", "weight": -1}]}, "of message 1 is -1"),
        ({"question": "q", "response": "a", "answer": "b"}, "different answers"),
        ({"messages": messages("Hi")}, "no assistant turn"),
        ({"title": "a", "body": "b"}, r"keys \['title', 'body'\]"),
    ],
)
def test_errors_name_the_place_and_the_value(row, message):
    with pytest.raises(DataError, match=message):
        parse_row(row)


def test_another_tools_sample_does_not_lose_its_options():
    with pytest.raises(DataError, match="list of choices"):
        parse_stored({"question": "q", "choices": ["x", "y"], "answer": 1}, {})


def random_json(rng, depth=0):
    words = [
        *[
            "messages",
            "role",
            "content",
            "from",
            "value",
            "type",
            "text",
            "image",
            "images",
            "video",
            "tool_calls",
            "function",
            "name",
        ],
        *[
            "arguments",
            "weight",
            "user",
            "assistant",
            "tool",
            "system",
            "prompt",
            "completion",
            "history",
            "tools",
            "url",
        ],
        *("<image>", "a <video> b", "", "{}", "[1]", "function_call", "image_url", "reasoning"),
    ]
    choice = rng.random() + depth / 8
    if choice < 0.4:
        return {rng.choice(words): random_json(rng, depth + 1) for _ in range(rng.randrange(4))}
    if choice < 0.6:
        return [random_json(rng, depth + 1) for _ in range(rng.randrange(3))]
    return rng.choice([*words, None, 0, 1, 2.5, True])


def test_any_row_is_refused_or_survives_storage_unchanged():
    rng, accepted = random.Random(0), 0
    for _ in range(20_000):
        row = {"messages": messages("<image>Hi", "Hello", "More", "No"), "images": ["1.png"]}
        target = rng.choice([row, *row["messages"]])
        names = ["content", "tool_calls", "role", "weight", "name", "tools", "video", "system", "messages"]
        target[rng.choice(names)] = random_json(rng)
        try:
            conversation, references = parse_row(row)
        except DataError:
            continue
        accepted += 1
        counts = {kind: len(found) for kind, found in references.items()}
        assert parse_stored(conversation.to_json(), counts).to_json() == conversation.to_json()
    assert 2000 < accepted < 18_000
