"""`prepare`: an index, a split and the right dataset.yaml for tar files that exist already."""

import contextlib
import importlib
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import xxhash
from tqdm import tqdm

from ..errors import UserError
from ..jobs.local import available_cores, run_locally
from ..media.file_names import natural_order
from ..sources.walking import Tree, is_hidden
from ..storage import AnyPath, PathName, as_path, for_each_file, write_whole
from .columns import SampleType
from .conversion import DEFAULT_VAL, check_val
from .foreign_shards import Scan, ScanTask, require_ending, scan, type_of_shard
from .indexes import ShardIndex, write_sample_index
from .meta_files import INDEX, META, NOTES, SPLIT
from .metadata import dataset_yaml, index_files, to_yaml, type_in_yaml
from .shard_splits import SplitFile, extend_split, new_split, read_split, shards_in

_PACKED_SHARD = re.compile(r".*\.(tar\.(gz|zst|bz2|xz)|tgz)", re.IGNORECASE)


@dataclass(frozen=True)
class PrepareSummary:
    #: None where an existing dataset.yaml was kept.
    sample_type: SampleType | None
    shards: int
    samples_by_split: dict[str, int]
    #: For each part that our factory doesn't read, the number of samples that have it.
    unread_parts: dict[str, int]
    #: The folder's files that are neither shards nor their indexes.
    unread_files: list[str]


def prepare(
    folder: PathName,
    *,
    sample_type: SampleType | None = None,
    val: float = DEFAULT_VAL,
    overwrite: bool = False,
    workers: int | None = None,
) -> PrepareSummary:
    """Index every tar file under `folder`, split them by whole shard, and write a dataset.yaml.

    An existing dataset.yaml and split.yaml are kept unless `overwrite` is set; new shards are added to it.
    """
    check_val(val)
    folder = as_path(folder)
    meta = folder / META
    names, unread_files = _shard_names(folder)
    writes_yaml = overwrite or not (meta / "dataset.yaml").exists()
    if sample_type and not writes_yaml:
        raise UserError(f"{meta / 'dataset.yaml'} exists. Add --overwrite to give it the type {sample_type}.")
    if writes_yaml:
        sample_type = sample_type or type_of_shard(folder / names[0])
    read_as = sample_type or type_in_yaml((meta / "dataset.yaml").read_bytes())
    earlier = None if overwrite else read_split(meta / SPLIT)
    split: SplitFile = extend_split(earlier, names) if earlier else {"split_parts": new_split(names, val)}
    counts, unread_parts = _index(folder, names, read_as, workers or available_cores())
    if split != earlier:
        write_whole(meta / SPLIT, to_yaml(split))
    if sample_type:
        notes = json.loads((meta / NOTES).read_bytes()) if (meta / NOTES).exists() else {}
        write_whole(meta / NOTES, json.dumps({**notes, "type": sample_type, "interleaved": True}).encode())
        write_whole(meta / "dataset.yaml", dataset_yaml(sample_type))
    samples = {part: sum(counts[name] for name in shards_in(split, part)) for part in split["split_parts"]}
    return PrepareSummary(sample_type, len(names), samples, dict(unread_parts), unread_files)


def _shard_names(folder: AnyPath) -> tuple[list[str], list[str]]:
    """The shards' paths from `folder`, and those of its other files."""
    paths = (
        parent / name for parent, _, names in Tree(folder).walk() for name in names if not is_hidden(name)
    )
    files = sorted((str(path)[len(str(folder)) :].lstrip("/") for path in paths), key=natural_order)
    names = [name for name in files if name.endswith(".tar")]
    if not names:
        raise UserError(f"{folder} holds no .tar file. Unzip any .tar.gz; for rows, use `convert`.")
    plain = {name.removesuffix(".tar") for name in names}
    for name in files:
        if _PACKED_SHARD.fullmatch(name) and name.rpartition(".")[0].removesuffix(".tar") not in plain:
            raise UserError(
                f"{folder / name} is compressed, so Energon can't read it. Unzip it, or move it away."
            )
    if odd := next((name for name in names if re.search(r"[{}\\]", name)), None):
        raise UserError(
            f"{folder / odd}: Energon reads braces and backslashes as a pattern. Rename the file."
        )
    list(for_each_file(require_ending, [folder / name for name in names]))
    return names, [name for name in files if not name.endswith((".tar", ".tar.idx"))]


def _index(
    folder: AnyPath, names: list[str], sample_type: SampleType | None, workers: int
) -> tuple[dict[str, int], Counter[str]]:
    """Returns the number of samples in each shard, and of those that have each unread part."""
    importlib.import_module(".._energon.names", __package__)  # once here, and not in every worker
    tasks = [ScanTask(number, folder / name, sample_type) for number, name in enumerate(names)]
    content, unread = xxhash.xxh3_128(json.dumps(names).encode()), Counter[str]()

    def in_order(scans: Iterator[Scan]) -> Iterator[ShardIndex]:
        waiting: dict[int, Scan] = {}
        for number in tqdm(range(len(names)), disable=None, leave=False):
            while number not in waiting:
                done = next(scans)
                waiting[done.number] = done
            _, index, unread_parts = waiting.pop(number)
            unread.update(unread_parts)
            content.update(msgspec.msgpack.encode(index))
            yield index

    meta = folder / META
    meta.mkdir(exist_ok=True)
    with contextlib.closing(run_locally(scan, tasks, workers)) as scans:
        sizes = write_sample_index(meta / INDEX, in_order(scans), scratch=meta)
    counts = dict(zip(names, sizes, strict=True))
    for name, data in index_files(counts, content).items():
        write_whole(meta / name, data)
    return counts, unread
