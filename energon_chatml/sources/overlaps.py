"""Files that shouldn't be read beside their neighbours, as far as their names tell."""

import re
from collections.abc import Iterator, Mapping, Sequence

from ..storage import ReadablePath
from .opening import is_compressed
from .splits import SplitName, split_of_word, words_of

_DISCARDED = frozenset(("invalidated", "unvalidated", "rejected", "discarded", "quarantined"))
# These count only as a whole name, since "duplicates_removed" is what was kept.
_REMOVED = re.compile(r"(^|/)(removed|excluded)[./]", re.IGNORECASE)
_WHOLES = frozenset(("all", "full", "whole", "complete", "combined", "merged", "total", "validated"))
_FILLERS = frozenset(("data", "dataset", "set", "of"))


def is_discarded(path: str) -> bool:
    """Whether a path's words say that a review threw its rows out. Preference pairs are no such rows."""
    words = words_of(path)
    return bool(_REMOVED.search(path)) or (not _DISCARDED.isdisjoint(words) and "chosen" not in words)


def copies_among(files: Sequence[ReadablePath]) -> Iterator[ReadablePath]:
    """a.jsonl.gz beside a.jsonl, and train.parquet beside train.csv."""
    seen = set()
    for file in files:
        name = file.stem if is_compressed(file) else file.name
        stem = name.rpartition(".")[0]
        if (rows := (file.parent, stem if split_of_word(stem) else name)) in seen:
            yield file
        seen.add(rows)


def holders_of_all_splits(splits: Mapping[ReadablePath, SplitName | None]) -> list[str]:
    """all.jsonl beside test.jsonl, and trainval.jsonl beside val.jsonl."""
    held_out = {"val", "test"}.intersection(splits.values())
    holders = []
    for path, split in splits.items() if held_out else ():
        name = "".join(word for word in words_of(path.name.partition(".")[0]) if word not in _FILLERS)
        if (name in _WHOLES and split is None) or (name == "trainval" and "val" in held_out):
            holders.append(str(path))
    return holders
