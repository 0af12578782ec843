"""Which split the names of a file and its folders put it in."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

SplitName = Literal["train", "val", "test"]

_SPLITS: dict[str, SplitName] = {
    **dict.fromkeys(("train", "training", "trainval", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("valset", "validset", "devset", "evalset", "minival"), "val"),
    **dict.fromkeys(("test", "testing", "testset", "testmini", "minitest", "testdev", "devtest"), "test"),
    **dict.fromkeys(("holdout", "heldout"), "test"),
}
#: The columns in which a row may name its own split.
SPLIT_COLUMNS = (
    "split",
    "split_name",
    "data_split",
    "dataset_split",
    "set",
    "subset",
    "partition",
    "fold",
    "phase",
)
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_NEGATIONS = frozenset(("no", "non", "not"))
_FILLERS = ("of", "set", "split", "part", "shard")


def split_of_word(value: object) -> SplitName | None:
    """The split that `value` names with nothing else but a number, as "Test" and "val2017" do."""
    return _SPLITS.get(value.strip().lower().rstrip("0123456789")) if isinstance(value, str) else None


def split_in_row(row: Mapping[str, object]) -> SplitName | None:
    """A column named "split" may say more, as in "testA" and "val_unseen". The others must say just that."""
    if (value := row.get("split")) is None:
        return next(filter(None, (split_of_word(row.get(name)) for name in SPLIT_COLUMNS)), None)
    words = words_of(value) if isinstance(value, str) and " " not in value.strip() else []  # not "web dev"
    if not _NEGATIONS.isdisjoint(words):
        return None
    return split_of_word(value) or next(filter(None, map(_SPLITS.get, words[:1] + words[-1:])), None)


def words_of(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def split_named(names: Sequence[str]) -> SplitName | None:
    """`names` are the folders from the top down, and then the file.

    A name that is only a split, such as "val2017" or "test-00001-of-00004", outranks one that mentions it,
    such as "test_tube". Of two that are only a split, we hold the file out rather than train on it.
    """
    plain: list[SplitName] = []
    mentioned: list[SplitName] = []
    for name in names:
        if found := [_SPLITS[word] for word in words_of(name) if word in _SPLITS]:
            stem = [word for word in words_of(name.partition(".")[0]) if word not in _FILLERS]
            is_plain = len(stem) == 1 and stem[0] in _SPLITS
            (plain if is_plain else mentioned).append("train" if "train" in found else found[0])
    if plain:
        return next((split for split in plain if split != "train"), "train")
    return mentioned[-1] if mentioned else None
