"""The .nv-meta folder. It holds what `energon prepare` would write, made from the shards' listings."""

import importlib.metadata
import json
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xxhash
import yaml

from ..conversation.stored import ABSENT
from ..jobs.journal import Journal
from .columns import SAMPLE_TYPES, SampleType
from .indexes import ShardIndex, write_index
from .shards import BLOCK, member_size, read_listing
from .split import Shard

META = ".nv-meta"
#: Our own notes on a dataset, in that folder.
NOTES = "energon_chatml.json"

_CLASS_PREFIXES = {"chat": "ChatML", "captioned-image": "CaptionedImage", "audio-text": "AudioText"}
_BRIDGE_MODULE = "megatron.bridge.data.energon.task_encoder_utils"


def dataset_yaml(sample_type: SampleType) -> bytes:
    prefix = _CLASS_PREFIXES[sample_type]
    sample_class = _class("energon_chatml", f"{prefix}Sample")
    return to_yaml({**_class("energon_chatml", f"{prefix}Webdataset"), "sample_type": sample_class})


def type_in_yaml(text: bytes) -> SampleType | None:
    """The type of a dataset.yaml that names one of our factories, and lets it find the parts by itself."""
    try:
        settings = yaml.safe_load(text)
    except yaml.YAMLError:
        return None
    if not isinstance(settings, dict) or not settings.keys().isdisjoint(("field_map", "sample_loader")):
        return None
    if not str(settings.get("__module__")).startswith("energon_chatml"):
        return None
    return next(
        (t for t in SAMPLE_TYPES if settings.get("__class__") == f"{_CLASS_PREFIXES[t]}Webdataset"), None
    )


def to_yaml(value: Any) -> bytes:
    return yaml.safe_dump(value, sort_keys=False).encode()


def index_files(counts: dict[str, int], content: xxhash.xxh3_128) -> dict[str, bytes]:
    """The small files that go with index.sqlite. `content` is a hash of the shards."""
    info = {"energon_version": importlib.metadata.version("megatron-energon"), "shard_counts": counts}
    return {
        # Energon keeps a join for as long as this stays the same, so it follows from the content.
        "index.uuid": str(uuid.UUID(bytes=content.digest(), version=4)).encode(),
        ".info.json": json.dumps(info, indent=2).encode(),
    }


def write_metadata(
    out: Path, shards: Sequence[Shard], sample_type: SampleType, version: int, journal: Journal
) -> tuple[dict[str, int], list[Path]]:
    """Returns the number of samples in each shard, by name, and the files that make the dataset load."""
    meta = out / META
    meta.mkdir(exist_ok=True)
    indexes = (_index_of(number, shard) for number, shard in enumerate(shards))
    sizes = write_index(meta / "index.sqlite", indexes, scratch=journal.folder)
    counts = {shard.path.name: size for shard, size in zip(shards, sizes, strict=True)}
    content = xxhash.xxh3_128(json.dumps(counts).encode())
    for shard in shards:
        content.update(shard.listing_path.read_bytes())
    files = index_files(counts, content)
    files[NOTES] = json.dumps({"format": version, "type": sample_type, "interleaved": True}).encode()
    splits = {name: [s.path.name for s in shards if s.split == name] for name in ("train", "val", "test")}
    files["split.yaml"] = to_yaml({"split_parts": splits, "exclude": []})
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


def _index_of(number: int, shard: Shard) -> ShardIndex:
    samples, parts, offset = [], [], 0
    for index, entry in enumerate(read_listing(shard.listing_path)):
        start = offset
        for name, size in entry.part_sizes.items():
            parts.append((number, index, name, offset + BLOCK, size))
            offset += member_size(size)
        samples.append((number, entry.key, index, start, offset - start))
    return ShardIndex(samples, parts)
