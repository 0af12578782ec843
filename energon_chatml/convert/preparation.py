"""`prepare`: Energon's own indexer over tar files that exist already, and then the right dataset.yaml."""

import contextlib
import io
import os
import random
import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from braceexpand import braceexpand
from tqdm import tqdm

from ..conversation import has_dialect
from ..errors import DataError, UserError
from ..jobs.files import whole_file
from ..jobs.local import available_cores
from ..media.nested import AUDIO_LISTS, IMAGE_LISTS, VIDEO_LISTS, extension_of
from ..sources.folders import AUDIO_SUFFIXES, IMAGE_SUFFIXES, natural_order, walk
from ..sources.json_lines import parse_json
from .columns import SampleType
from .conversion import DEFAULT_VAL, check_val
from .metadata import META, dataset_yaml, to_yaml

_SURVEYED_MEMBERS = 200
_SPLIT_IN_NAME = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")
_ENERGONS_SPLIT = "split.unused.yaml"


@dataclass(frozen=True)
class PrepareSummary:
    #: None where an existing dataset.yaml was kept.
    sample_type: SampleType | None
    shards: int
    samples_by_split: dict[str, int]


def prepare(
    folder: str | os.PathLike[str],
    *,
    sample_type: SampleType | None = None,
    val: float = DEFAULT_VAL,
    overwrite: bool = False,
    workers: int | None = None,
) -> PrepareSummary:
    """Index every tar file under `folder`, split them by whole shard, and write a dataset.yaml.

    An existing dataset.yaml and split.yaml are kept unless `overwrite` is set; new shards then join train.
    """
    check_val(val)
    folder = Path(os.path.abspath(os.path.expanduser(folder)))
    meta = folder / META
    names = _shard_names(folder)
    writes_yaml = overwrite or not (meta / "dataset.yaml").exists()
    if sample_type and not writes_yaml:
        raise UserError(f"{meta / 'dataset.yaml'} exists. Add --overwrite to give it the type {sample_type}.")
    if writes_yaml:
        sample_type = sample_type or _type_of_shard(folder / names[0])
    earlier = None if overwrite else _read_split(meta / "split.yaml")
    split = _extend_split(earlier, names) if earlier else {"split_parts": _new_split(names, val)}
    counts = _index(folder, names, min(workers or available_cores(), len(names)))
    if split != earlier:
        with whole_file(meta / "split.yaml") as file:
            file.write(to_yaml(split))
    if sample_type:
        with whole_file(meta / "dataset.yaml") as file:
            file.write(dataset_yaml(sample_type))
    samples = {part: sum(counts[name] for name in _expand(split, part)) for part in split["split_parts"]}
    return PrepareSummary(sample_type, len(names), samples)


def _shard_names(folder: Path) -> list[str]:
    paths = (Path(parent, name) for parent, names in walk(folder, ()) for name in names)
    names = sorted(
        (str(path.relative_to(folder)) for path in paths if path.suffix == ".tar"), key=natural_order
    )
    if not names:
        raise UserError(f"{folder} holds no .tar file. Unzip any .tar.gz; for rows, use `convert`.")
    if odd := next((name for name in names if re.search(r"[{}\\]", name)), None):
        raise UserError(
            f"{folder / odd}: Energon reads braces and backslashes as a pattern. Rename the file."
        )
    return names


@contextlib.contextmanager
def _open_shard(path: Path) -> Iterator[tarfile.TarFile]:
    try:
        with tarfile.open(path, "r:") as tar:
            yield tar
    except tarfile.TarError as error:
        raise UserError(
            f"{path} is cut short, or not a plain tar file ({error}). Replace or remove it."
        ) from None


def _type_of_shard(path: Path) -> SampleType:
    parts, is_chat = set(), False
    with _open_shard(path) as tar:
        for member in filter(tarfile.TarInfo.isreg, islice(tar, _SURVEYED_MEMBERS)):
            parts.add(extension_of(member.name))
            if member.name.lower().endswith(".json") and (content := tar.extractfile(member)):
                with contextlib.suppress(DataError):
                    row = parse_json(content.read())
                    is_chat |= isinstance(row, list) or (isinstance(row, dict) and has_dialect(row))
    if is_chat or not parts.isdisjoint(IMAGE_LISTS + VIDEO_LISTS + AUDIO_LISTS):
        return "chat"
    suffixes = {f".{part}" for part in parts}
    if not suffixes.isdisjoint(AUDIO_SUFFIXES):
        return "audio-text"
    if not suffixes.isdisjoint(IMAGE_SUFFIXES):
        return "captioned-image"
    if parts == {"json"}:
        return "chat"
    raise UserError(
        f"{path} has the parts {sorted(parts)}, which match no sample type. Name one with --type."
    )


def _index(folder: Path, names: list[str], workers: int) -> dict[str, int]:
    from megatron.energon import BaseWebdatasetFactory

    said = io.StringIO()
    try:
        with contextlib.redirect_stdout(said):
            BaseWebdatasetFactory.prepare_dataset(
                folder,
                names,
                split_parts_ratio=[("train", 1)],
                split_config=_ENERGONS_SPLIT,
                workers=workers,
                progress_fn=lambda items, total: tqdm(items, total=total, disable=None, leave=False),
            )
    except SystemExit:  # how Energon reports a repeated key, after printing it
        example = "".join(re.findall('key: (".*")', said.getvalue()))
        raise UserError(
            f"{folder}: two samples have the key {example}, and Energon needs each to be unique. "
            "`energon prepare --fix-duplicates` renames them."
        ) from None
    finally:
        (folder / META / _ENERGONS_SPLIT).unlink(missing_ok=True)
    return parse_json((folder / META / ".info.json").read_bytes())["shard_counts"]


def _new_split(names: list[str], val: float) -> dict[str, list[str]]:
    """By name where the shards' names say so. Otherwise val gets at least one, if train keeps one."""
    parts: dict[str, list[str]] = {"train": [], "val": [], "test": []}
    for name in names:
        parts[(_SPLIT_IN_NAME.findall(name.lower()) or ["train"])[0]].append(name)
    if not parts["train"]:
        parts = {"train": names, "val": [], "test": []}
    if val and not parts["val"]:
        shards = parts["train"]
        chosen = set(random.Random(0).sample(shards, min(max(1, round(val * len(shards))), len(shards) - 1)))
        parts["train"] = [name for name in shards if name not in chosen]
        parts["val"] = [name for name in shards if name in chosen]
    return parts


def _read_split(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        split = yaml.safe_load(path.read_bytes())
        if all(isinstance(name, str) for part in split["split_parts"] for name in _expand(split, part)):
            return split
    except (yaml.YAMLError, TypeError, KeyError, ValueError):
        pass
    raise UserError(f"{path} doesn't list shards under split_parts. Mend it, or add --overwrite.")


def _expand(split: dict[str, Any], part: str) -> list[str]:
    return [name for pattern in split["split_parts"][part] for name in braceexpand(pattern)]


def _extend_split(earlier: dict[str, Any], names: list[str]) -> dict[str, Any]:
    parts = {part: _expand(earlier, part) for part in earlier["split_parts"]}
    listed, present = {name for shards in parts.values() for name in shards}, set(names)
    if listed == present:
        return earlier
    parts = {part: [name for name in shards if name in present] for part, shards in parts.items()}
    parts.setdefault("train", []).extend(name for name in names if name not in listed)
    return {**earlier, "split_parts": parts}
