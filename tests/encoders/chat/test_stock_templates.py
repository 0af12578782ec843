"""Every stock template that TRL ships: each turn is trained once, whole, after its prompt at inference."""

import contextlib
import itertools
import json
import random

import encoded
import jinja2
import pytest
import tokenizers
from chat_models import TEMPLATES, family_tokenizer, qwen_chat_tokenizer
from encoded import sample, sequences, trained_texts
from shards import messages

from energon_chatml import ChatMLTaskEncoder
from energon_chatml.conversation import Conversation, ToolCall, Turn
from energon_chatml.encoders.chat.templates.rendering import Renderer
from energon_chatml.encoders.items import Origin
from energon_chatml.errors import DataError

NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training"))
#: The templates that are refused, each with its reason.
REFUSED = {}
#: These close the thought in their prompt unless told otherwise, so a turn with reasoning needs the switch.
THINK_WHEN_ASKED = {
    **dict.fromkeys(["deepseekv3_v5", "deepseekv3_v6"], "thinking"),
    **dict.fromkeys(
        ["laguna", "laguna_v2", "laguna_v3", "minicpmv4_7", "qwen3_5_nothink"], "enable_thinking"
    ),
    **{f"gemma4_v{version}": "enable_thinking" for version in (6, 7, 8, 9, 10)},
}
PARAMETERS = {
    "type": "object",
    "properties": {"x": {"type": "string", "description": "x"}},
    "required": ["x"],
}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Does f.", "parameters": PARAMETERS}}]


def chat(shape):
    """s: system. u: user. t: tool. a: an answer. r: one with reasoning. i: with that in its text.
    n: one that starts with a newline. c: a call. k: one with reasoning. b: one beside text.
    """
    turns = []
    for n, letter in enumerate(shape):
        answer, thought = f"Answer{n}.", f"Thought{n}."
        call = [ToolCall("f", {"x": f"Argument{n}."}, f"call{n:05}")]
        turns.append(
            {
                "s": Turn("system", ["Be brief."]),
                "u": Turn("user", [f"Question{n}?"]),
                "t": Turn("tool", [f"Result{n}"], tool_call_id=f"call{n - 1:05}", name="f"),
                "a": Turn("assistant", [answer]),
                "r": Turn("assistant", [answer], reasoning=thought),
                "i": Turn("assistant", [f"<think>\n{thought}\n</think>\n\n{answer}"]),
                "n": Turn("assistant", [f"\n{answer}"]),
                "c": Turn("assistant", [], tool_calls=call),
                "k": Turn("assistant", [], reasoning=thought, tool_calls=call),
                "b": Turn("assistant", [answer], tool_calls=call),
            }[letter]
        )
    return turns


def stored(turns, tools=()):
    return encoded.stored(Conversation(turns, list(tools)))


def prompt_ids(tokenizer, spelling, turns, tools, **variables):
    """From transformers itself. Only the way in which this template spells a message is taken from us."""
    history = [turn.to_openai(typed_parts=spelling.typed_parts) for turn in turns]
    for message in history:
        if "reasoning_content" in message:
            message["thinking"] = message["reasoning"] = message["reasoning_content"]
        for call in message.get("tool_calls", ()) if spelling.arguments_as_json else ():
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    rendered = tokenizer.apply_chat_template(history, tools=tools, add_generation_prompt=True, **variables)
    return rendered["input_ids"]


def trained_runs(found):
    """The ids before each run of trained ones, and the run."""
    for sequence in found:
        start, ids = 0, sequence.ids.tolist()
        for is_trained, run in itertools.groupby(sequence.trained.tolist()):
            end = start + len(list(run))
            if is_trained:
                yield ids[:start], ids[start:end]
            start = end


def tokenizer_of(name):
    """With the word splitting of today's tokenizers, which keep a run of newlines together."""
    tokenizer = family_tokenizer(name)
    pattern = tokenizers.Regex(
        r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    splitters = tokenizers.pre_tokenizers
    tokenizer.backend_tokenizer.pre_tokenizer = splitters.Sequence(
        [splitters.Split(pattern, "isolated"), splitters.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    return tokenizer


SHAPES = ["uauaua", "suaua", "ururur", "uruaurua", "uiui", "unun", "uctauctctaua", "uktktruktr", "ubta"]


def test_there_are_118_templates_and_at_most_three_are_refused():
    assert len(NAMES) == 118 and len(REFUSED) <= 3


@pytest.mark.parametrize("name", [name for name in NAMES if name not in REFUSED])
def test_each_turn_is_trained_once_after_its_prompt_at_inference(name):
    tokenizer = tokenizer_of(name)
    encoder = ChatMLTaskEncoder(tokenizer, seq_length=8192)
    traits = encoder.template.traits
    can_reason = encoder.template.thought_marks or "reasoning" in traits.renders
    for shape in SHAPES:
        turns, tools = chat(shape), TOOLS if "t" in shape else None
        try:
            found = encoder.encode(stored(turns, tools or ()), Origin())
        except DataError as error:
            assert error.reason == "template_refused" and ("t" in shape or "s" in shape), (shape, error)
            assert "which this template doesn't render" in str(error) or shape == "ubta", (shape, error)
            continue
        is_partial = "partly_rendered" in dict(found[0].notes)
        assert not is_partial or shape == "ubta" or not can_reason, shape
        runs = {tuple(before): run for before, run in trained_runs(found)}
        answers = [n for n, turn in enumerate(turns) if turn.role == "assistant"]
        assert len(runs) == len(list(trained_runs(found))) == len(answers), shape
        for n in answers:
            reasons = shape[n] in ("rk" if name.startswith("gemma") else "rik")  # Gemma has other marks
            switch = {THINK_WHEN_ASKED[name]: True} if reasons and name in THINK_WHEN_ASKED else {}
            prompt = prompt_ids(tokenizer, traits.render, turns[:n], tools, **switch)
            run = runs.get(tuple(prompt))
            assert run, (shape, n, tokenizer.decode(prompt)[-200:])
            text = tokenizer.decode(run)
            words = [f"Answer{n}."] * (shape[n] in "arinb") + [f"Thought{n}."] * (shape[n] in "rik")
            assert is_partial or all(text.count(word) == 1 for word in words), (shape, n, text)
            assert shape[n] not in "ckb" or f"Argument{n}." in text, (shape, n, text)
            assert "Question" not in text and "Result" not in text, (shape, n, text)
            assert run[-1] in tokenizer.added_tokens_decoder, (shape, n, text)
            assert text.count("</think>") <= 1, (shape, n, text)


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("qwen2_5", "suauctaua", 1),
        ("qwen3", "uauaua", 1),
        ("qwen3", "uktktktr", 1),
        ("qwen3", "uauaur", 1),
        ("qwen3", "uruaurua", 3),
        ("qwen3", "uktruktr", 2),
        ("qwen3_5_think", "uauaua", 3),
        ("qwen3_8", "ururur", 1),
        ("glm4moe", "uauctaua", 1),
        ("glm5_3", "ururur", 1),
        ("gptoss", "uauaur", 1),
        ("gptoss", "uktktruktr", 2),
        ("gemma4_v10", "uktktr", 1),
        ("mistral_nemo", "suaua", 2),  # its system prompt moves to the last question
    ],
)
def test_a_chat_is_as_few_sequences_as_it_takes(name, shape, expected):
    encoder = ChatMLTaskEncoder(tokenizer_of(name), seq_length=8192)
    assert len(sequences(encoder, stored(chat(shape), TOOLS if "t" in shape else ()))) == expected
    assert encoder.counts == ({"split": 1} if expected > 1 else {})


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("glm4moe", "uaua", ["\n<think></think>\nAnswer1.<|user|>", "\n<think></think>\nAnswer3.<|user|>"]),
        ("glm5", "ur", ["Thought1.</think>Answer1.<|user|>"]),
        ("deepseek_r1_distill", "ur", ["Thought1.\n</think>\n\nAnswer1.<｜end▁of▁sentence｜>"]),
        ("deepseek_r1_distill", "ui", ["Thought1.\n</think>\n\nAnswer1.<｜end▁of▁sentence｜>"]),
        ("nemotron_3_nano", "ua", ["</think>Answer1.<|im_end|>"]),
        ("gemma4_v6", "ua", ["Answer1.<turn|>"]),
        ("gemma4_v6", "ur", ["<|channel>thought\nThought1.\n<channel|>Answer1.<turn|>"]),
        ("inkling", "ua", ["<|content_text|>Answer1.<|end_message|><|content_model_end_sampling|>"]),
        ("llama3_1_v2", "ua", ["Answer1.<|eot_id|>"]),
        ("qwen2_5", "aua", ["Answer0.<|im_end|>", "Answer2.<|im_end|>"]),
        ("qwen2_5", "uau", ["Answer1.<|im_end|>"]),
        ("qwen2_5", "un", ["\nAnswer1.<|im_end|>"]),
    ],
)
def test_what_the_model_learns_to_write(name, shape, expected):
    tokenizer = tokenizer_of(name)
    [sequence] = sequences(ChatMLTaskEncoder(tokenizer, seq_length=999), stored(chat(shape)))
    assert trained_texts(tokenizer, sequence.ids, sequence.trained) == expected


@pytest.mark.parametrize("shape", ["uc", "ucta"])
def test_glm_learns_to_stop_for_a_tools_result(shape):
    tokenizer = tokenizer_of("glm4moe")
    [sequence] = sequences(ChatMLTaskEncoder(tokenizer, seq_length=999), stored(chat(shape), TOOLS))
    assert trained_texts(tokenizer, sequence.ids, sequence.trained)[0].endswith("</tool_call><|observation|>")


@pytest.mark.parametrize(
    ("name", "shape", "lost"),
    [
        ("gemma4_v10", "uata", "a tool result that follows no call"),
        ("gemma4_v10", "uctuta", "a tool result that follows no call"),
        ("deepseek_r1_distill", "ssua", "several system turns"),
    ],
)
def test_a_chat_is_refused_if_the_template_would_silently_lose_a_turn(name, shape, lost):
    turns = chat(shape)
    with pytest.raises(DataError, match=f"the chat has {lost}, which this template doesn't render"):
        ChatMLTaskEncoder(tokenizer_of(name), seq_length=999).encode(stored(turns), Origin())

    tokenizer = tokenizer_of("qwen2_5")  # which renders them all
    [sequence] = sequences(ChatMLTaskEncoder(tokenizer, seq_length=999), stored(turns))
    text = tokenizer.decode(sequence.ids)
    assert (text.count("Result"), text.count("Be brief.")) == (shape.count("t"), shape.count("s"))


@pytest.mark.parametrize(
    "code",
    [
        "{{ messages.append(1) }}",
        "{{ messages[0].content.__class__.mro() }}",
        "{{ '{0.__class__.__name__}'.format(messages) }}",
        "{% for message in messages %}{{ loop._iterable.copy() }}{% endfor %}",
    ],
)
def test_a_template_is_held_to_the_rules_of_transformers_sandbox(code):
    tokenizer = family_tokenizer("qwen2_5")
    tokenizer.chat_template = code
    with pytest.raises(jinja2.exceptions.SecurityError):
        tokenizer.apply_chat_template(messages("Well?"), tokenize=False)
    for _ in range(2):  # the second time, the sandbox's verdicts are remembered
        with pytest.raises(DataError, match="unsafe"):
            Renderer(tokenizer)(chat("u"))


def test_reasoning_is_left_out_and_counted_where_the_user_turned_it_off():
    tokenizer = qwen_chat_tokenizer("qwen3")
    encoder = ChatMLTaskEncoder(tokenizer, seq_length=99, template_kwargs={"enable_thinking": False})
    [sequence] = sequences(encoder, stored(chat("ur")))
    assert trained_texts(tokenizer, sequence.ids, sequence.trained) == ["Answer1.<|im_end|>"]
    assert encoder.counts == {"partly_rendered": 1}


def test_reasoning_that_is_also_the_answer_is_not_taken_for_rendered():
    tokenizer = qwen_chat_tokenizer("qwen3")
    turns = [
        {**turn, "reasoning_content": "4"} if n % 2 else turn for n, turn in enumerate(messages(*"a4b4"))
    ]
    found = sequences(ChatMLTaskEncoder(tokenizer, seq_length=99), sample(turns))
    texts = [trained_texts(tokenizer, one.ids, one.trained) for one in found]
    assert texts == [["<think>\n4\n</think>\n\n4<|im_end|>"]] * 2


def test_a_turn_whose_own_sequence_is_too_long_is_left_out_and_counted():
    tokenizer, turns = qwen_chat_tokenizer("qwen3"), chat("ururur")
    turns[3].reasoning = "word " * 200
    encoder = ChatMLTaskEncoder(tokenizer, seq_length=99)
    found = sequences(encoder, stored(turns))
    assert ["Thought1" in (text := tokenizer.decode(one.ids)) or "Thought5" in text for one in found] == [
        True
    ] * 2
    assert encoder.counts == {"split": 1, "truncated": 1}


@pytest.mark.parametrize(
    ("name", "shape"),
    [("qwen2_5", "ua" * 2000), ("qwen3", "u" + "kt" * 2000 + "r"), ("qwen3", "ur" * 2000)],
    ids=["plain", "agent", "reasoning"],
)
def test_the_renderings_dont_grow_with_the_turns_of_a_long_chat(name, shape, monkeypatch):
    encoder = ChatMLTaskEncoder(tokenizer_of(name), seq_length=512)
    calls, render = [], Renderer.__call__
    monkeypatch.setattr(
        Renderer, "__call__", lambda *args, **kwargs: calls.append(1) or render(*args, **kwargs)
    )
    assert sequences(encoder, stored(chat(shape)))
    assert len(calls) < 100 and encoder.counts["truncated"] == 1


@pytest.mark.parametrize(
    "name", ["qwen3", "gemma4_v10", "gptoss", "mistral_nemo", "glm4_7", "lfm2_2_5", "smollm3"]
)
def test_one_rendering_gives_what_turn_by_turn_gives_on_random_chats(name):
    """Long chats are judged by an abridged, made-up one. This tries whether that ever misleads."""
    splitter, rng = ChatMLTaskEncoder(tokenizer_of(name), seq_length=99)._chats._splitter, random.Random(0)
    compared = 0
    for _ in range(25):
        calls, answers = rng.choice(["c", "k", "ck", "cb"]), rng.choice(["a", "a", "r", "ar", "an"])
        exchanges = [
            "u" + "".join(rng.choice(calls) + "t" for _ in range(rng.choice([0, 0, 4]))) + rng.choice(answers)
            for _ in range(rng.choice([1, 2, 5]))
        ]
        turns = chat(shape := "s" * rng.randrange(2) + "".join(exchanges))
        for turn in turns[:-1]:
            turn.weight = rng.random() < 0.8
        tools = TOOLS if "t" in shape else []
        with contextlib.suppress(DataError):
            assert splitter(turns, tools) == splitter._turn_by_turn(turns, tools, None), shape
            compared += 1
    assert compared >= 10


@pytest.mark.parametrize("answer", [" \nYes", "\t\nYes", "  \n\nYes", " Yes"])
def test_leading_space_never_merges_with_the_prompt(answer):
    tokenizer = qwen_chat_tokenizer()
    [sequence] = sequences(ChatMLTaskEncoder(tokenizer, seq_length=99), sample(messages("Well?", answer)))
    prompt = tokenizer.apply_chat_template(messages("Well?"), add_generation_prompt=True)["input_ids"]
    [(before, run)] = trained_runs([sequence])
    assert before == prompt and tokenizer.decode(run) == f"{answer}<|im_end|>"
