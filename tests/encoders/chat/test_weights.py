import itertools
import random

import numpy as np
import pytest
from chat_models import family_tokenizer, qwen_chat_tokenizer
from encoded import packed, padded, sequences, stored, turns
from family_processors import small_processor
from shards import jpeg

from energon_chatml import ChatMLTaskEncoder, Conversation, Turn
from energon_chatml.conversation import Media, ToolCall
from energon_chatml.errors import UserError


def weighted_texts(encoder, batch):
    pairs = zip(batch["labels"].flatten().tolist(), batch["loss_mask"].flatten().tolist(), strict=True)
    runs = itertools.groupby(pairs, lambda pair: round(pair[1], 4))
    return [(encoder.tokenizer.decode([label for label, _ in run]), weight) for weight, run in runs if weight]


def answer(*parts, **fields):
    return Turn("assistant", list(parts[::2]), part_weights=list(parts[1::2]), **fields)


@pytest.fixture(scope="module")
def qwen3():
    return ChatMLTaskEncoder(qwen_chat_tokenizer("qwen3"), seq_length=256)


@pytest.mark.parametrize("layout", ["megatron", "bridge"])
def test_the_weights_of_turns_reach_the_loss_mask(layout):
    encoder = ChatMLTaskEncoder(family_tokenizer("qwen2_5"), seq_length=512, layout=layout, pad_multiple=8)
    chat = Conversation(turns(*"qaqbqcqd"))
    for turn, weight in zip(chat.turns[1::2], (0.25, 0, 1, 3), strict=True):
        turn.weight = weight
    batch = packed(encoder, stored(Conversation(turns("q", "e"))), stored(chat))
    expected = [("e", 1), ("a", 0.25), ("c", 1), ("d", 3)]
    assert weighted_texts(encoder, batch) == [(f"{text}<|im_end|>", weight) for text, weight in expected]


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        (
            answer("Hello ", 0, "world", 2, "!", 1, weight=0.5, reasoning="Hello world!"),
            [("<think>\nHello world!\n</think>\n\n", 0.5), (" world", 1), ("!<|im_end|>", 0.5)],
        ),
        (
            answer("<think>Hmm</think>", 0.1, "你好<|im_", 2, "end|>", 2),
            [("<think>\nHmm\n</think>\n\n", 0.1), ("你好<|im_end|>", 2), ("<|im_end|>", 1)],
        ),
        (
            answer("look", 0, "ing", 0, tool_calls=[ToolCall("look", {})], reasoning="x"),
            [
                ("<think>\nx\n</think>\n\n", 1),
                ('\n<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call><|im_end|>', 1),
            ],
        ),
    ],
)
def test_the_weights_of_spans_reach_the_loss_mask(qwen3, turn, expected):
    assert weighted_texts(qwen3, padded(qwen3, stored(Conversation([*turns("q"), turn])))) == expected


def test_spans_agree_with_the_tokenizers_own_offsets():
    tokenizer, rng = qwen_chat_tokenizer(), random.Random(0)
    encoder = ChatMLTaskEncoder(tokenizer, seq_length=512)
    words = ["a", "the", " ", "  ", "\n", "ing", " word", "中", "文", "🙂", "🧿", "12", ".", "é"]
    for _ in range(200):
        parts = ["A", *("".join(rng.choices(words, k=rng.randint(1, 4))) for _ in range(6)), "Z"]
        weights = [rng.choice([0, 0.5, 2]) for _ in parts]
        [ours] = sequences(
            encoder, stored(Conversation([*turns("q"), Turn("assistant", parts, part_weights=weights)]))
        )
        by_character = np.repeat(weights, list(map(len, parts)))
        offsets = tokenizer("".join(parts), return_offsets_mapping=True).offset_mapping
        found = ours.trained * (1 if ours.weights is None else ours.weights)
        assert found[-2 - len(offsets) : -2].tolist() == [by_character[end - 1] for _, end in offsets], parts


def test_spans_keep_their_place_after_a_video_with_timestamps():
    encoder = ChatMLTaskEncoder(small_processor("qwen3_vl"), seq_length=512)
    chat = Conversation([*turns([Media.VIDEO, "q"]), answer("No", 0, " yes", 0.5)])
    batch = padded(encoder, stored(chat, videos=[[jpeg()] * 6]))
    assert weighted_texts(encoder, batch) == [(" yes", 0.5), ("<|im_end|>", 1)]


@pytest.mark.parametrize("layout", ["hf", "flat"])
def test_weights_are_refused_where_the_layout_cant_carry_them(layout):
    tokenizer = family_tokenizer("qwen2_5")
    encoder = ChatMLTaskEncoder(tokenizer, seq_length=256, layout=layout)
    on_or_off, fractional = (stored(Conversation([*turns("q"), answer("a", w, " b", 1)])) for w in (0, 0.5))
    assert len(sequences(encoder, on_or_off, fractional)) == 1
    assert encoder.counts == {"unsupported_weights": 1}
    with pytest.raises(UserError, match=f"the {layout} layout has no loss_mask to carry weights"):
        ChatMLTaskEncoder(tokenizer, seq_length=256, layout=layout, weigh_by="samples")


@pytest.mark.parametrize(("weigh_by", "power"), [("tokens", 1), ("sqrt_tokens", 0.5), ("samples", 0)])
def test_samples_weigh_as_their_length_to_a_power(weigh_by, power):
    encoder = ChatMLTaskEncoder(family_tokenizer("qwen3_5_think"), seq_length=256, weigh_by=weigh_by)
    split_chat, long_document = Conversation(turns(*"qaqbqc")), Conversation(text="word " * 400)
    for conversation in (Conversation(turns("q", "a")), split_chat, long_document):
        mask = padded(encoder, stored(conversation))["loss_mask"]
        assert float(mask.sum()) == pytest.approx(
            1024 * (int(mask.count_nonzero()) / 1024) ** power, rel=1e-4
        )
    for item in encoder.items_of(stored(split_chat)):
        thawed = encoder.thaw(encoder.freeze(item))
        assert thawed.notes == item.notes
        assert [array.tolist() for array in encoder.tokens_of(thawed)] == [
            array.tolist() for array in encoder.tokens_of(item)
        ]
