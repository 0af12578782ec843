"""The .nv-meta folder. It holds what `energon prepare` would write, made from the shards' listings."""

import importlib.metadata
import json
import uuid
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import msgspec
import xxhash
import yaml

from ..conversation.stored import ABSENT, MASKED_TURNS
from ..storage import AnyPath
from .columns import SAMPLE_TYPES, SampleType
from .fingerprints import KEPT, write_fingerprints
from .indexes import ShardIndex, write_sample_index
from .meta_files import INDEX, INFO, META, NOTES, SPLIT, UUID
from .shard_splits import SplitFile, read_split, shards_in
from .shards import BLOCK, Entry, member_size
from .split import Splitter, WrittenShard, fingerprints_in, listings_of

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


def to_yaml(value: object) -> bytes:
    return yaml.safe_dump(value, sort_keys=False).encode()


def index_files(counts: dict[str, int], content: xxhash.xxh3_128) -> dict[str, bytes]:
    """The small files that go with index.sqlite. `content` is a hash of the shards."""
    info = {"energon_version": importlib.metadata.version("megatron-energon"), "shard_counts": counts}
    return {
        # Energon keeps a join for as long as this stays the same, so it follows from the content.
        UUID: str(uuid.UUID(bytes=content.digest(), version=4)).encode(),
        INFO: json.dumps(info, indent=2).encode(),
    }


def write_metadata(
    splitter: Splitter, shards: Sequence[WrittenShard], sample_type: SampleType, version: int
) -> tuple[dict[str, int], list[AnyPath]]:
    """Returns the number of samples in each of `shards`, by name, and the files that make the dataset load.

    The files are written in an order in which, after each, there is no dataset yet or a whole one.
    """
    meta, journal = splitter.out / META, splitter.journal
    base = splitter.earlier and splitter.earlier.base
    old_counts = base.shard_counts if base else {}
    content = xxhash.xxh3_128(base.uuid.encode() if base else b"")

    def indexes(fingerprints_file: BinaryIO) -> Iterator[ShardIndex]:
        for number, (shard, listing) in enumerate(zip(shards, listings_of(shards), strict=True)):
            index = _index_of(len(old_counts) + number, listing)
            content.update(shard.path.name.encode() + msgspec.msgpack.encode(listing))
            size = sum(index.samples[-1][-2:]) + 2 * BLOCK
            write_fingerprints(fingerprints_file, shard.path.name, size, fingerprints_in(listing))
            yield index

    meta.mkdir(exist_ok=True)
    with journal.writing(journal.folder / KEPT) as file:
        sizes = write_sample_index(
            meta / INDEX, indexes(file), scratch=journal.folder, kept_shards=len(old_counts)
        )
    counts = {shard.path.name: size for shard, size in zip(shards, sizes, strict=True)}
    splits = {name: [s.path.name for s in shards if s.split == name] for name in ("train", "val", "test")}
    files = index_files(old_counts | counts, content)
    if base:
        # With this, a run that was planned on the smaller dataset can be resumed.
        files[f"split-before-{journal.folder.name}.yaml"] = base.split_yaml
        files |= _grown_files(meta, splits, version)
    else:
        files |= _first_files(splits, sample_type, version)
    for name, data in files.items():
        if base or not (name.endswith(".yaml") and (meta / name).is_file()):  # users edit these
            journal.write(meta / name, data)
    return counts, [meta / name for name in (INDEX, *files)]


def _first_files(splits: dict[str, list[str]], sample_type: SampleType, version: int) -> dict[str, bytes]:
    files = {
        NOTES: json.dumps({"format": version, "type": sample_type, "interleaved": True}).encode(),
        SPLIT: to_yaml({"split_parts": splits, "exclude": []}),
    }
    if sample_type == "chat":
        files["bridge.yaml"] = _bridge_yaml()
    return files | {"dataset.yaml": dataset_yaml(sample_type)}  # last: nothing loads without it


def _grown_files(meta: AnyPath, splits: dict[str, list[str]], version: int) -> dict[str, bytes]:
    """The new shards go at the end of each split. No reader sees them until split.yaml lists them."""
    notes = json.loads((meta / NOTES).read_bytes())
    notes["format"] = max(notes["format"], version)
    split: SplitFile = read_split(meta / SPLIT) or {"split_parts": {}}
    listed = {name for part in split["split_parts"] for name in shards_in(split, part)}
    for part, names in splits.items():
        if new := [name for name in names if name not in listed]:
            split["split_parts"][part] = [*split["split_parts"].get(part, ()), *new]
    return {NOTES: json.dumps(notes).encode(), SPLIT: to_yaml(split)}


def _class(module: str, name: str) -> dict[str, str]:
    return {"__module__": module, "__class__": name}


def _bridge_yaml() -> bytes:
    fields = {
        "conversation": f"json[{MASKED_TURNS}],json",
        "imgs": f"jpgs,json[{ABSENT}]",
        "videos": f"videos,json[{ABSENT}]",
    }
    return to_yaml({**_class(_BRIDGE_MODULE, "ChatMLWebdataset"), "field_map": fields})


def _index_of(number: int, listing: list[Entry]) -> ShardIndex:
    samples, parts, offset = [], [], 0
    for index, entry in enumerate(listing):
        start = offset
        for name, size in entry.part_sizes.items():
            parts.append((number, index, name, offset + BLOCK, size))
            offset += member_size(size)
        samples.append((number, entry.key, index, start, offset - start))
    return ShardIndex(samples, parts)
