"""`prepare`: Energon's own indexer over tar files that exist already, and then the right dataset.yaml."""

import contextlib
import io
import logging
import os
import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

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
from .shard_splits import extend_split, new_split, read_split, shards_in

_SURVEYED_MEMBERS = 200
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
    earlier = None if overwrite else read_split(meta / "split.yaml")
    split = extend_split(earlier, names) if earlier else {"split_parts": new_split(names, val)}
    counts = _index(folder, names, min(workers or available_cores(), len(names)))
    if split != earlier:
        with whole_file(meta / "split.yaml") as file:
            file.write(to_yaml(split))
    if sample_type:
        with whole_file(meta / "dataset.yaml") as file:
            file.write(dataset_yaml(sample_type))
    samples = {part: sum(counts[name] for name in shards_in(split, part)) for part in split["split_parts"]}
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
    for name in names:
        _require_ending(folder / name)
    return names


def _require_ending(path: Path) -> None:
    """A tar file that was cut between two members would pass for a shorter one."""
    with open(path, "rb") as file:
        file.seek(max(path.stat().st_size - tarfile.BLOCKSIZE, 0))
        if file.read() != bytes(tarfile.BLOCKSIZE):
            raise _damaged(path, "it doesn't end as one does")


def _damaged(path: Path, cause: object) -> UserError:
    return UserError(f"{path} is cut short, or not a plain tar file ({cause}). Replace or remove it.")


@contextlib.contextmanager
def _open_shard(path: Path) -> Iterator[tarfile.TarFile]:
    try:
        with tarfile.open(path, "r:") as tar:
            yield tar
    except tarfile.TarError as error:
        raise _damaged(path, error) from None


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
    logger = logging.getLogger(BaseWebdatasetFactory.prepare_dataset.__module__)
    was_disabled, logger.disabled = logger.disabled, True  # it logs a traceback for a damaged shard
    try:
        with contextlib.redirect_stdout(said):
            BaseWebdatasetFactory.prepare_dataset(
                folder,
                names,
                split_parts_ratio=[("train", 1)],
                split_config=_ENERGONS_SPLIT,
                workers=workers,
                progress_fn=lambda items, total: iter(tqdm(items, total=total, disable=None, leave=False)),
            )
    except SystemExit:  # how Energon reports a repeated key, after printing it
        example = "".join(re.findall('key: (".*")', said.getvalue()))
        raise UserError(
            f"{folder}: two samples have the key {example}, and Energon needs each to be unique. "
            "`energon prepare --fix-duplicates` renames them."
        ) from None
    except AssertionError as error:
        if not (failed := re.fullmatch(r"Shard (.*) has no samples\.", str(error))):
            raise
        with _open_shard(folder / failed[1]) as tar:
            tar.getmembers()
        raise UserError(
            f"{folder / failed[1]} holds no sample, or its index can't be written beside it. "
            "Remove it, or check the folder's permissions and free space."
        ) from None
    finally:
        logger.disabled = was_disabled
        (folder / META / _ENERGONS_SPLIT).unlink(missing_ok=True)
    return parse_json((folder / META / ".info.json").read_bytes())["shard_counts"]
