"""The .nv-meta folder. It holds what `energon prepare` would write, made from the shards' listings."""

import contextlib
import errno
import importlib.metadata
import json
import os
import sqlite3
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xxhash
import yaml

from ..conversation.stored import ABSENT
from ..jobs.files import unfinished_name
from ..jobs.journal import Journal
from .columns import SampleType
from .shards import BLOCK, member_size, read_listing
from .split import Shard

FORMAT_VERSION = 1
META = ".nv-meta"

_CLASS_PREFIXES = {"chat": "ChatML", "captioned-image": "CaptionedImage", "audio-text": "AudioText"}
_BRIDGE_MODULE = "megatron.bridge.data.energon.task_encoder_utils"
# Energon's tables. The rows arrive in the indexes' order, so making those first spares a sort.
_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE samples (tar_file_id INTEGER NOT NULL, sample_key TEXT NOT NULL UNIQUE,
    sample_index INTEGER NOT NULL, byte_offset INTEGER, byte_size INTEGER);
CREATE TABLE sample_parts (tar_file_id INTEGER, sample_index INTEGER, part_name TEXT,
    content_byte_offset INTEGER, content_byte_size INTEGER);
CREATE INDEX idx_samples_by_tar_and_idx ON samples(tar_file_id, sample_index);
CREATE INDEX idx_sample_parts_seq ON sample_parts(tar_file_id, sample_index, content_byte_offset);
CREATE INDEX idx_sample_parts_full
    ON sample_parts(tar_file_id, sample_index, part_name, content_byte_offset, content_byte_size);
"""


def dataset_yaml(sample_type: SampleType) -> bytes:
    prefix = _CLASS_PREFIXES[sample_type]
    sample_class = _class("energon_chatml", f"{prefix}Sample")
    return to_yaml({**_class("energon_chatml", f"{prefix}Webdataset"), "sample_type": sample_class})


def to_yaml(value: Any) -> bytes:
    return yaml.safe_dump(value, sort_keys=False).encode()


def write_metadata(
    out: Path, shards: Sequence[Shard], sample_type: SampleType, journal: Journal
) -> tuple[dict[str, int], list[Path]]:
    """Returns the number of samples in each shard, by name, and the files that make the dataset load."""
    meta = out / META
    meta.mkdir(exist_ok=True)
    counts = _write_index(meta / "index.sqlite", shards, journal)
    # Energon keeps a join for as long as this stays the same, so it follows from the content.
    content = xxhash.xxh3_128(json.dumps(counts).encode())
    for shard in shards:
        content.update(shard.listing_path.read_bytes())
    info = {"energon_version": importlib.metadata.version("megatron-energon"), "shard_counts": counts}
    files = {
        "index.uuid": str(uuid.UUID(bytes=content.digest(), version=4)).encode(),
        ".info.json": json.dumps(info, indent=2).encode(),
        "energon_chatml.json": json.dumps({"format": FORMAT_VERSION, "type": sample_type}).encode(),
    }
    splits = {name: [shard.path.name for shard in shards if shard.split == name] for name in ("train", "val")}
    files["split.yaml"] = to_yaml({"split_parts": {**splits, "test": []}, "exclude": []})
    if sample_type == "chat":
        files["bridge.yaml"] = _bridge_yaml()
    files["dataset.yaml"] = dataset_yaml(sample_type)  # last: nothing loads without it
    for name, data in files.items():
        if not (name.endswith(".yaml") and (meta / name).exists()):  # users edit these
            journal.write(meta / name, data)
    return counts, [meta / name for name in ("index.sqlite", *files)]


def _class(module: str, name: str) -> dict[str, str]:
    return {"__module__": module, "__class__": name}


def _bridge_yaml() -> bytes:
    fields = {"conversation": "json", "imgs": f"jpgs,json[{ABSENT}]", "videos": f"videos,json[{ABSENT}]"}
    return to_yaml({**_class(_BRIDGE_MODULE, "ChatMLWebdataset"), "field_map": fields})


def _write_index(path: Path, shards: Sequence[Shard], journal: Journal) -> dict[str, int]:
    unfinished = unfinished_name(journal.folder)
    try:
        # No one else knows this file, and cluster file systems often have no locks.
        with contextlib.closing(sqlite3.connect(f"{unfinished.as_uri()}?nolock=1", uri=True)) as database:
            database.executescript(_SCHEMA)
            counts = {shard.path.name: _index_shard(database, n, shard) for n, shard in enumerate(shards)}
            database.commit()
    except sqlite3.OperationalError as error:
        raise OSError(errno.ENOSPC if "full" in str(error) else errno.EIO, str(error), str(path)) from None
    os.replace(unfinished, path)
    return counts


def _index_shard(database: sqlite3.Connection, number: int, shard: Shard) -> int:
    samples, parts, offset = [], [], 0
    for index, entry in enumerate(read_listing(shard.listing_path)):
        start = offset
        for name, size in entry.part_sizes.items():
            parts.append((number, index, name, offset + BLOCK, size))
            offset += member_size(size)
        samples.append((number, entry.key, index, start, offset - start))
    database.executemany("INSERT INTO samples VALUES (?, ?, ?, ?, ?)", samples)
    database.executemany("INSERT INTO sample_parts VALUES (?, ?, ?, ?, ?)", parts)
    return len(samples)
