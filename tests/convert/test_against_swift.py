"""ms-swift's own formats, converted and encoded by us, against the tokens that ms-swift itself trains."""

import copy
import json
from itertools import groupby
from pathlib import Path

import pytest
import transformers
from chat_models import qwen_chat_tokenizer, qwen_processor
from converted import load
from encoded import padded
from source_files import write_jsonl

from energon_chatml import ChatMLTaskEncoder
from energon_chatml.convert import convert

CASES = Path(__file__).parent / "cases"
SYSTEM = {"role": "system", "content": "Be brief."}
ASK = {"role": "user", "content": "Name a metal."}


def case(name, line=0):
    return json.loads((CASES / f"{name}.jsonl").read_text().splitlines()[line])


def answer(text, **fields):
    return {"role": "assistant", "content": text, **fields}


ROWS = {
    "pairs": case("swift_pairs"),
    "problem": case("problem_solution"),
    "history": {"query": "Another?", "response": "Tin.", "history": [["Name a metal.", "Copper."]]},
    "alpaca": {"instruction": "Name it.", "input": "Cu", "output": "Copper."},
    "loss": {"messages": [ASK, answer("Granite.", loss=False), ASK, answer("Copper.", loss=True)]},
    "loss_scale": {"messages": [ASK, answer("Tin.", loss_scale=0.5), ASK, answer("Copper.", loss_scale=2.0)]},
    "split answer": {"messages": [ASK, answer("Granite,", loss=False), answer(" no, copper.")]},
    "parallel calls": case("swift_parallel_calls"),
    "text and call": case("swift_parallel_calls", 1),
    "anthropic tools": case("anthropic_tools"),
    "anthropic image": case("anthropic_image"),
    "image in tags": case("qwen_vl_v1"),
    "grounding": case("grounding_objects"),
}
PAIRS = {
    "response": {"messages": [ASK, answer("Tin."), ASK, answer("Copper.")], "rejected_response": "Slate."},
    "messages": {
        "messages": [SYSTEM, ASK, answer("Tin.")],
        "rejected_messages": [SYSTEM, ASK, answer("Oak.")],
    },
}


@pytest.fixture(scope="module")
def processor():
    return qwen_processor()


@pytest.fixture(scope="module")
def swift_encode(processor, tmp_path_factory):
    from swift.dataset import AutoPreprocessor
    from swift.model import get_processor
    from swift.template import get_template

    folder = tmp_path_factory.mktemp("qwen")
    processor.save_pretrained(folder)
    transformers.Qwen2_5_VLConfig().save_pretrained(folder)
    theirs = get_processor(str(folder), model_type="qwen2_5_vl")

    def encode(row, mode="train", **options):
        template = get_template(theirs, template_type="qwen2_5_vl", is_binary_loss_scale=False, **options)
        template.set_mode(mode)
        preprocessor = AutoPreprocessor()._get_preprocessor(type("Rows", (), {"features": row}))
        renamed = {preprocessor.columns.get(name, name): value for name, value in copy.deepcopy(row).items()}
        if "instruction" in row:  # its Alpaca parser takes the columns by their own names
            renamed = dict(row)
        return template.encode(preprocessor.preprocess(renamed))

    return encode


def spans(tokenizer, ids, weights):
    """The whole text in runs of one weight, with the two known differences taken out.

    ms-swift ends a chat with a newline and trains each newline after an end token, which a model never
    writes. It also gives an end token the weight 1, where we give it that of its turn.
    """
    tokens, weights = tokenizer.convert_ids_to_tokens(list(map(int, ids))), list(map(float, weights))
    for place, token in enumerate(tokens):
        if token == "<|im_end|>":
            weights[place : place + 2] = [float(weights[place] > 0), 0][: len(tokens) - place]
    while not weights[-1]:
        weights.pop()
    runs = groupby(zip(tokens, weights, strict=False), lambda pair: pair[1])
    return [(tokenizer.convert_tokens_to_string([token for token, _ in run]), weight) for weight, run in runs]


def their_spans(tokenizer, encoded, prefix=""):
    scales = zip(encoded[f"{prefix}labels"], encoded[f"{prefix}loss_scale"], strict=True)
    return spans(
        tokenizer, encoded[f"{prefix}input_ids"], [scale * (label != -100) for label, scale in scales]
    )


@pytest.fixture
def ours(processor, media, tmp_path, monkeypatch):
    """The spans of each sequence that we make of a row."""
    monkeypatch.chdir(media)

    def encode(row, **options):
        convert(write_jsonl(tmp_path / "a.jsonl", [row]), tmp_path / "out", media_root=media, workers=1)
        model = qwen_chat_tokenizer() if "tools" in row else processor  # Qwen2.5-VL's template has no tools
        batch = padded(
            ChatMLTaskEncoder(model, seq_length=1024, layout="megatron", **options), *load(tmp_path / "out")
        )
        ids = [[tokens[0], *labels] for tokens, labels in zip(batch["tokens"], batch["labels"], strict=True)]
        weights = [[0, *mask] for mask in batch["loss_mask"]]
        return [spans(processor.tokenizer, *one) for one in zip(ids, weights, strict=True)]

    return encode


@pytest.mark.parametrize("name", ROWS)
def test_the_same_tokens_have_the_same_weights(name, swift_encode, ours, processor):
    row = ROWS[name]
    if "tools" in row and "system" not in row:  # the two templates have different default prompts
        row = {**row, "system": "Be brief."}
    renamed = json.loads(
        json.dumps(row).replace("input_schema", "parameters")
    )  # ms-swift leaves that as it is
    theirs = their_spans(processor.tokenizer, swift_encode(renamed))
    # Qwen's own template puts a newline between an answer's text and its call, and ms-swift's doesn't.
    assert ours(row) == [[(text.replace(".<tool_call>", ".\n<tool_call>"), w) for text, w in theirs]]


@pytest.mark.parametrize("name", PAIRS)
def test_both_answers_of_a_pair(name, swift_encode, ours, processor):
    theirs = swift_encode(PAIRS[name], "rlhf", loss_scale="last_round")
    expected = [their_spans(processor.tokenizer, theirs, side) for side in ("chosen_", "rejected_")]
    assert ours(PAIRS[name], task="preference") == expected


def test_an_answer_labelled_bad(swift_encode, ours, processor, tmp_path):
    row = {"messages": [ASK, answer("Tin."), ASK, answer("Slate.")], "label": False}
    theirs = swift_encode(row, "kto", loss_scale="last_round")
    assert ours(row, task="unpaired") == [their_spans(processor.tokenizer, theirs, "chosen_")]
    assert json.loads(load(tmp_path / "out")[0].conversation)["label"] is bool(theirs["label"]) is False


def test_a_document_with_an_image(swift_encode, ours, processor):
    row = case("swift_pretrain", 1)
    [found] = ours(row)
    theirs = swift_encode(row, use_chat_template=False)
    assert "".join(text for text, _ in found).startswith(processor.tokenizer.decode(theirs["input_ids"][:-1]))
    assert found[-1][0].startswith("is a red wall.")
