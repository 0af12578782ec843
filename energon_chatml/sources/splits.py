"""Which split the names of a file and its folders put it in."""

import re
from collections.abc import Sequence
from typing import Literal

SplitName = Literal["train", "val", "test"]

_SPLITS: dict[str, SplitName] = {
    **dict.fromkeys(("train", "training", "trainval", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("valset", "validset", "devset", "evalset", "minival"), "val"),
    **dict.fromkeys(("test", "testing", "testset", "testmini", "minitest", "testdev", "devtest"), "test"),
    **dict.fromkeys(("holdout", "heldout"), "test"),
}
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_FILLERS = ("of", "set", "split", "part", "shard")


def split_in_cell(value: object) -> SplitName | None:
    """A row's own "split" column, which may hold something else, such as a topic."""
    return _SPLITS.get(value.strip().lower()) if isinstance(value, str) else None


def split_named(names: Sequence[str]) -> SplitName | None:
    """`names` are the folders from the top down, and then the file.

    A name that is only a split, such as "val2017" or "test-00001-of-00004", outranks one that mentions it,
    such as "test_tube". Of two that are only a split, we hold the file out rather than train on it.
    """
    plain: list[SplitName] = []
    mentioned: list[SplitName] = []
    for name in names:
        words = [word.lower() for word in _WORD.findall(name)]
        if found := [_SPLITS[word] for word in words if word in _SPLITS]:
            stem = [word for word in _WORD.findall(name.partition(".")[0]) if word.lower() not in _FILLERS]
            is_plain = len(stem) == 1 and stem[0].lower() in _SPLITS
            (plain if is_plain else mentioned).append("train" if "train" in found else found[0])
    if plain:
        return next((split for split in plain if split != "train"), "train")
    return mentioned[-1] if mentioned else None
