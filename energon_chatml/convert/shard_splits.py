"""split.yaml for tar files that exist already, which can be split only by whole shard."""

import random
from typing import TypedDict

import yaml
from braceexpand import braceexpand

from ..errors import UserError
from ..sources.splits import split_named
from ..storage import AnyPath


class SplitFile(TypedDict):
    """What we read of split.yaml. Its other keys, such as "exclude", are passed on."""

    #: For each split, its shards' names or brace patterns.
    split_parts: dict[str, list[str]]


def new_split(names: list[str], val: float) -> dict[str, list[str]]:
    """By name where the shards' names say so. Otherwise val gets at least one, if train keeps one."""
    parts: dict[str, list[str]] = {"train": [], "val": [], "test": []}
    for name in names:
        parts[split_named(name.split("/")) or "train"].append(name)
    if not parts["train"]:
        parts = {"train": names, "val": [], "test": []}
    if val and not parts["val"]:
        shards = parts["train"]
        chosen = set(random.Random(0).sample(shards, min(max(1, round(val * len(shards))), len(shards) - 1)))
        parts["train"] = [name for name in shards if name not in chosen]
        parts["val"] = [name for name in shards if name in chosen]
    return parts


def read_split(path: AnyPath) -> SplitFile | None:
    if not path.is_file():
        return None
    try:
        split = yaml.safe_load(path.read_bytes())
        if all(isinstance(name, str) for part in split["split_parts"] for name in shards_in(split, part)):
            return split
    except (yaml.YAMLError, TypeError, KeyError, ValueError):
        pass
    raise UserError(f"{path} doesn't list shards under split_parts. Mend it, or add --overwrite.")


def shards_in(split: SplitFile, part: str) -> list[str]:
    return [name for pattern in split["split_parts"][part] for name in braceexpand(pattern)]


def extend_split(earlier: SplitFile, names: list[str]) -> SplitFile:
    parts = {part: shards_in(earlier, part) for part in earlier["split_parts"]}
    listed, present = {name for shards in parts.values() for name in shards}, set(names)
    if listed == present:
        return earlier
    parts = {part: [name for name in shards if name in present] for part, shards in parts.items()}
    named = {name: split_named(name.split("/")) or "train" for name in names}
    for name in names:
        if name not in listed:
            # As in a new split, the names say nothing if none of them is for train.
            is_followed = named[name] in parts and "train" in named.values()
            parts.setdefault(named[name] if is_followed else "train", []).append(name)
    return {**earlier, "split_parts": parts}
