"""TextTokenizer against the Hugging Face tokenizer that it stands in for."""

import copy
import pickle

import pytest
from texts import awkward_texts, load
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers
from transformers import ByT5Tokenizer

from energon_chatml import tokenization
from energon_chatml.errors import UserError
from energon_chatml.tokenization import TextTokenizer

# The pieces of the splitting patterns that models use.
ENDINGS, LEAD, SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
DIGITS, OTHERS = r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+"
PATTERNS = {
    "llama 3": [rf"{ENDINGS}|{LEAD}\p{{L}}+|{DIGITS}|{OTHERS}[\r\n]*|{SPACES}"],
    "o200k": [
        rf"{LEAD}{UPPER}*{LOWER}+{ENDINGS}?|{LEAD}{UPPER}+{LOWER}*{ENDINGS}?|{DIGITS}|{OTHERS}[\r\n/]*|{SPACES}"
    ],
    "deepseek": [
        DIGITS,
        "[一-龥\u3040-ゟ゠-ヿ]+",
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+|"
        " ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ],
    "possessive": [
        rf"'(?i:[sdmt]|ll|ve|re)|{LEAD}+\p{{L}}++|{DIGITS}+|{OTHERS}+[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s+"
    ],
}


def assert_same_ids(ours, reference, texts):
    for text, expected in zip(texts, reference(texts, add_special_tokens=False).input_ids, strict=True):
        assert ours.encode(text).tolist() == expected, ascii(text)


@pytest.mark.parametrize("name", ["gpt2", "qwen", "smollm2"])
def test_gigatoken_gives_the_tokenizers_own_ids(name):
    ours = TextTokenizer(load(name))
    assert ours.engine == "gigatoken"
    assert_same_ids(ours, load(name), awkward_texts(6000))


@pytest.mark.parametrize("pattern", [None, "o200k", "deepseek"])
def test_every_character_is_split_and_normalised_alike(pattern):
    reference = load("qwen")
    if pattern:  # these tell capitals and symbols apart too
        splitting(*splits(pattern))((reference := copy.deepcopy(load("gpt2"))).backend_tokenizer)
    # Each class of character parts differently from these neighbours, and the accents show any reordering.
    codes = [*range(0xD800), *range(0xE000, 0x20000), *range(0x20000, 0x110000, 61)]
    texts = [f"a{c}'s 1{c}'t A{c}Ab !{c}.a  {c}\u0323x\u0301{c}" for c in map(chr, codes)]
    settled = [text for text in texts if tokenization._SETTLED_RUN.fullmatch(text)]
    joined = ["".join(settled[start : start + 50]) for start in range(0, len(settled), 50)]
    assert_same_ids(TextTokenizer(reference), reference, joined)


def splits(name):
    return [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PATTERNS[name]]


def splitting(*steps):
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return lambda backend: setattr(backend, "pre_tokenizer", pre_tokenizers.Sequence([*steps, last]))


def adding(*tokens):
    return lambda backend: backend.add_tokens(list(tokens))


CHANGES = {
    **{name: (splitting(*splits(name)), "gigatoken") for name in ("llama 3", "o200k", "deepseek")},
    "possessive": (splitting(*splits("possessive")), "tokenizers"),
    "digits apart": (splitting(pre_tokenizers.Digits(True), *splits("llama 3")), "tokenizers"),
    "unknown pattern": (splitting(pre_tokenizers.Split(Regex(r"\w+"), "isolated")), "tokenizers"),
    "no splitting": (splitting(), "tokenizers"),
    "lower case": (lambda backend: setattr(backend, "normalizer", normalizers.Lowercase()), "tokenizers"),
    "truncation": (lambda backend: backend.enable_truncation(4), "gigatoken"),
    "added tokens": (adding("<extra>", "<extra>s"), "gigatoken"),
    "whole word": (adding(AddedToken("the", single_word=True)), "tokenizers"),
    "stripping": (adding(AddedToken("<extra>", lstrip=True)), "tokenizers"),
    "overlapping passes": (adding("<extra>", AddedToken("a>s", normalized=False)), "tokenizers"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_settings_keep_their_ids(change):
    apply, engine = CHANGES[change]
    reference = copy.deepcopy(load("gpt2"))
    apply(reference.backend_tokenizer)
    ours = TextTokenizer(reference)
    assert ours.engine == engine
    assert_same_ids(ours, reference, awkward_texts(1000, seed=1))


def test_pickling_and_fresh_starts_change_nothing(monkeypatch):
    monkeypatch.setattr(tokenization, "_DENSE_TOKENS_BETWEEN_FRESH_STARTS", 2000)
    ours = pickle.loads(pickle.dumps(TextTokenizer(load("smollm2"))))
    assert ours.engine == "gigatoken"
    assert_same_ids(ours, load("smollm2"), awkward_texts(500, seed=2))


def test_a_tokenizer_written_in_python_is_refused():
    with pytest.raises(UserError, match="ByT5Tokenizer is not backed by"):
        TextTokenizer(ByT5Tokenizer())
