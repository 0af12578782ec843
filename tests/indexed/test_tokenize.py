"""`tokenize` against the stock builder, fed by the Hugging Face tokenizer by Megatron's rules."""

import copy
import gzip
import json
import random
from pathlib import Path

import pytest
from megatron.core.datasets.indexed_dataset import DType, IndexedDataset
from source_files import rejects_in, run_command, write_jsonl
from stock_builder import draw_gpt_samples, stock_builder_class
from texts import HUB_NAMES, awkward_texts, load
from tokenizers import normalizers, processors

from energon_chatml.errors import UserError
from energon_chatml.indexed import tokenize


def pair(prefix, key="text"):
    return [Path(f"{prefix}_{key}_document.{suffix}").read_bytes() for suffix in ("bin", "idx")]


def stock_pair(folder, values, tokenizer, *, append_eod, special_tokens=True):
    prefix = folder / "stock_text_document"
    builder = stock_builder_class()(f"{prefix}.bin", DType.optimal_dtype(len(tokenizer)))
    for value in values:
        texts = value if isinstance(value, list) else [value]
        encoded = [tokenizer(text, add_special_tokens=special_tokens).input_ids for text in texts]
        sentences = [ids for ids in encoded if ids]
        if sentences and append_eod:
            sentences[-1].append(tokenizer.eos_token_id)
        builder.add_document([token for ids in sentences for token in ids], [len(ids) for ids in sentences])
    builder.finalize(f"{prefix}.idx")
    return pair(folder / "stock")


def awkward_values(count):
    rng, texts = random.Random(0), awkward_texts(count)
    return ["", "a", [], ["", "b", ""], *(rng.choice([text, rng.sample(texts, 3)]) for text in texts)]


@pytest.mark.parametrize(
    ("name", "append_eod", "dtype"),
    [("gpt2", False, "uint16"), ("smollm2", True, "uint16"), ("qwen", True, "int32")],
)
def test_the_bytes_are_those_of_the_stock_builder(tmp_path, name, append_eod, dtype):
    values = awkward_values(400)
    # The padding makes several tasks of it.
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": value, "padding": "x" * 10_000} for value in values])
    summary = tokenize(source, tmp_path / "ours", tokenizer=load(name), append_eod=append_eod, workers=3)
    assert (summary.written, summary.engine, summary.dtype) == (len(values), "gigatoken", dtype)
    assert pair(tmp_path / "ours") == stock_pair(tmp_path, values, load(name), append_eod=append_eod)
    dataset = IndexedDataset(f"{tmp_path}/ours_text_document")
    assert dataset.sequence_lengths.sum() == summary.tokens_by_key["text"]


@pytest.mark.parametrize("special_tokens", [True, False])
def test_a_tokenizer_that_adds_tokens_and_needs_the_other_engine(tmp_path, special_tokens):
    tokenizer = copy.deepcopy(load("smollm2"))
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<|im_start|> $A <|endoftext|>", special_tokens=[("<|im_start|>", 1), ("<|endoftext|>", 0)]
    )
    values, options = awkward_values(50), {"append_eod": True, "special_tokens": special_tokens}
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": value} for value in values])
    assert tokenize(source, tmp_path / "ours", tokenizer=tokenizer, **options).engine == "tokenizers"
    assert pair(tmp_path / "ours") == stock_pair(tmp_path, values, tokenizer, **options)


def test_added_tokens_count_towards_the_dtype(tmp_path):
    tokenizer = copy.deepcopy(load("gpt2"))
    tokenizer.add_tokens([f"<added {number}>" for number in range(65_540 - len(tokenizer))])
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": tokenizer.convert_ids_to_tokens(65_539)}])
    assert tokenize(source, tmp_path / "ours", tokenizer=tokenizer).dtype == "int32"
    dataset = IndexedDataset(f"{tmp_path}/ours_text_document")
    assert dataset[0].tolist() == [65_539]


def test_the_command_with_several_keys_files_and_bad_rows(tmp_path):
    good = [{"Title": f"Title {number}", "body": "one two three four " * 9} for number in range(20)]
    write_jsonl(tmp_path / "1.jsonl", [*good[:10], {"Title": "no body"}, {"Title": "x", "body": None}])
    (tmp_path / "2.json.gz").write_bytes(gzip.compress(json.dumps(good[10:]).encode()))
    arguments = ["--tokenizer", HUB_NAMES["gpt2"], "--json-keys", "title", "body", "--append-eod"]
    result = run_command(
        "tokenize", tmp_path, "--output-prefix", tmp_path / "ours", *arguments, "--max-rejects", 0.1
    )
    assert result.returncode == 0, result.stderr
    assert "Read 22 rows: 20 written, 2 rejected." in result.stdout and "by gigatoken" in result.stdout
    rejects = rejects_in(tmp_path / "ours_rejects.jsonl")
    assert [(r["line"], r["reason"]) for r in rejects] == [(11, "missing_key"), (12, "malformed_row")]
    for key, column in {"title": "Title", "body": "body"}.items():
        expected = stock_pair(tmp_path, [row[column] for row in good], load("gpt2"), append_eod=True)
        assert pair(tmp_path / "ours", key) == expected
    for sample in draw_gpt_samples(tmp_path / "ours_body_document", vocab_size=50257, seq_length=16, count=5):
        assert "two three four" in load("gpt2").decode(sample["tokens"])


def test_files_that_it_did_not_write_stay(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}])
    (theirs := tmp_path / "ours_text_document.bin").write_bytes(b"theirs")
    with pytest.raises(UserError, match="this job didn't write it"):
        tokenize(source, tmp_path / "ours", tokenizer=load("gpt2"))
    assert theirs.read_bytes() == b"theirs"


def test_other_settings_are_refused_until_the_files_are_deleted(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}])
    first = tokenize(source, tmp_path / "ours", tokenizer=load("gpt2"))
    assert tokenize(source, tmp_path / "ours", tokenizer=load("gpt2")) == first
    with pytest.raises(UserError, match=r"end-of-document token was \[\], not \[50256\]"):
        tokenize(source, tmp_path / "ours", tokenizer=load("gpt2"), append_eod=True)
    with pytest.raises(UserError, match="tokenizer's hash was"):
        tokenize(source, tmp_path / "ours", tokenizer=load("smollm2"))
    for path in tmp_path.glob("ours_*"):
        path.unlink()
    assert tokenize(source, tmp_path / "ours", tokenizer=load("gpt2"), append_eod=True).tokens_by_key == {
        "text": 2
    }


def test_a_folder_without_a_tokenizer(tmp_path):
    with pytest.raises(UserError, match="AutoTokenizer can't load"):
        tokenize(write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}]), tmp_path / "ours", tokenizer=tmp_path)
