"""TextTokenizer against the Hugging Face tokenizer that it stands in for."""

import copy
import json
import pickle
import random
from pydoc_data.topics import topics

import pytest
from texts import PIECES, awkward_texts, load
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import ByT5Tokenizer, GemmaTokenizer, LlamaTokenizer

from energon_chatml import tokenization
from energon_chatml.errors import UserError
from energon_chatml.tokenization import TextTokenizer
from energon_chatml.tokenization.rare_characters import rare_spans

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
    settled = [text for text in texts if not any(rare_spans(text))]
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
    "added phrases": (adding("the The", "the \U00010940"), "gigatoken"),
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


@pytest.mark.parametrize("name", ["gpt2", "qwen", "o200k", "deepseek"])
def test_only_the_rare_words_of_a_long_text_reach_the_slow_engine(name, monkeypatch):
    reference = load(name if name in ("gpt2", "qwen") else "gpt2")
    if name in PATTERNS:
        splitting(*splits(name))((reference := copy.deepcopy(reference)).backend_tokenizer)
    ours, rng = TextTokenizer(reference), random.Random(name)
    assert_same_ids(ours, reference, ["".join(rng.choices([*PIECES, "，", "、"], k=300)) for _ in range(150)])

    seen, slowly = [], ours._encode_slowly
    monkeypatch.setattr(ours, "_encode_slowly", lambda text: seen.append(text) or slowly(text))
    english, chinese = topics["assignment"].rstrip(), "你好世界。" * 500
    texts = [f"{english} (\U00010900), then {english} \U00013000", f"{chinese}你\U000323b0好，{chinese}"]
    assert_same_ids(ours, reference, texts)
    assert seen == [" (\U00010900),", " \U00013000", "。你\U000323b0好"]


@pytest.fixture(scope="module")
def sentencepiece_tables():
    """Learnt from Python's manual. Gemma has a piece that reaches over a space, and so has this."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    specials = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    learner.train_from_iterator(
        [*topics.values(), "你好 é ▁▁"], trainers.BpeTrainer(vocab_size=2000, special_tokens=specials)
    )
    model = json.loads(learner.to_str())["model"]
    merges = [*map(tuple, model["merges"]), ("▁", "▁"), ("▁▁", "▁▁"), (".", "▁the")]
    vocab = model["vocab"]
    for pair in merges:
        vocab.setdefault("".join(pair), len(vocab))
    return {"vocab": vocab, "merges": merges}


def as_llama_2_was_published(backend):
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.pre_tokenizer = None


@pytest.mark.parametrize(
    ("kind", "options", "change", "engine"),
    [
        (LlamaTokenizer, {}, adding(), "gigatoken"),
        (LlamaTokenizer, {"legacy": True}, adding("<extra>", "<extra>s", "\n\n"), "gigatoken"),
        (LlamaTokenizer, {"add_prefix_space": False}, adding(), "gigatoken"),
        (LlamaTokenizer, {}, as_llama_2_was_published, "gigatoken"),
        (GemmaTokenizer, {}, adding("<extra>", AddedToken("▁▁", normalized=False)), "gigatoken"),
        (LlamaTokenizer, {}, adding(AddedToken("<extra>", rstrip=True)), "tokenizers"),
        (GemmaTokenizer, {}, CHANGES["lower case"][0], "tokenizers"),
    ],
)
def test_sentencepiece_style_tokenizers_keep_their_ids(sentencepiece_tables, kind, options, change, engine):
    reference = kind(**copy.deepcopy(sentencepiece_tables), **options)
    change(reference.backend_tokenizer)
    ours, rng = TextTokenizer(reference), random.Random(0)
    pieces = [*PIECES, *["<s>", "</s>", "<unk>", "<0x41>", "▁", "▁▁", " ", ". the"] * 3]
    texts = ["".join(rng.choices(pieces, k=rng.choice([0, 1, 2, 3, 5, 40]))) for _ in range(1500)]
    assert ours.engine == engine
    assert_same_ids(ours, reference, [*texts, topics["assignment"]])


def test_pickling_and_fresh_starts_change_nothing(monkeypatch):
    monkeypatch.setattr(tokenization, "_DENSE_TOKENS_BETWEEN_FRESH_STARTS", 2000)
    ours = pickle.loads(pickle.dumps(TextTokenizer(load("smollm2"))))
    assert ours.engine == "gigatoken"
    assert_same_ids(ours, load("smollm2"), awkward_texts(500, seed=2))


def test_a_tokenizer_written_in_python_is_refused():
    with pytest.raises(UserError, match="ByT5Tokenizer is not backed by"):
        TextTokenizer(ByT5Tokenizer())
