"""`convert --append`: what a dataset holds already, and which job adds to it next.

Each append is a job with a journal of its own, inside that of the first conversion. It writes only new
shards, and at its very end lists them in the dataset's metadata.
"""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import numpy as np

from .. import storage
from ..errors import UserError
from ..jobs.journal import Journal
from ..sources import Source
from ..sources.discovery import IN_MEMORY
from ..storage import AnyPath
from .columns import SampleType
from .fingerprints import KEPT, kept_fingerprints, read_fingerprints, write_fingerprints
from .indexes import largest_key
from .meta_files import INDEX, INFO, META, NOTES, SPLIT, UUID
from .shard_splits import read_split, shards_in

JOURNAL = ".energon-chatml"
REJECTS = "rejects.jsonl"
SHARD_NAME = re.compile(r"(?:train|val|test)-(\d+)\.tar")


def journal_of(out: AnyPath, append_number: int = 0) -> Journal:
    """That of the first conversion, or of the nth append. They share one lock."""
    if not append_number:
        return Journal(out / JOURNAL, out / REJECTS)
    folder, rejects_path = out / JOURNAL / f"append-{append_number}", out / f"rejects-{append_number}.jsonl"
    return Journal(folder, rejects_path, lock_path=out / JOURNAL / "lock")


def has_unfinished_append(out: AnyPath) -> bool:
    """If so, the folder may hold shards that are no part of the dataset yet."""
    return _journals(out)[-1].job() is not None


def _journals(out: AnyPath) -> list[Journal]:
    """Those of the jobs that have ended, and last that of the append which is under way or comes next."""
    journals = [journal_of(out)]
    while True:
        journals.append(journal := journal_of(out, len(journals)))
        was_deleted = journal.rejects_path.is_file() and not journal.job()
        if not (was_deleted or journal.has_ended()):
            return journals


class Base(msgspec.Struct):
    """The dataset as an append found it. It is kept in the journal, since the append's end changes it."""

    shard_counts: dict[str, int]
    shards_by_split: dict[str, list[str]]
    split_yaml: bytes
    uuid: str
    first_key: int
    first_shard: int


@dataclass(frozen=True)
class Growth:
    """The next append to the dataset at `out`."""

    out: AnyPath
    sample_type: SampleType
    #: The journals of the jobs that have ended, and that of the one to come.
    ended: list[Journal]
    journal: Journal

    @classmethod
    def of(cls, out: AnyPath) -> "Growth | None":
        """None if there is nothing to append to yet, so that the first conversion is still to be done."""
        first = journal_of(out)
        if not (out / META / "dataset.yaml").is_file() or (first.job() and not first.has_ended()):
            return None
        notes = json.loads((out / META / NOTES).read_bytes()) if (out / META / NOTES).is_file() else {}
        if "format" not in notes:
            raise UserError(
                f"{out} wasn't made by `convert`, so rows can't be appended to it. Convert them to another "
                "folder, and blend the two."
            )
        *ended, journal = _journals(out)
        return cls(out, notes["type"], ended, journal)

    def first_setting(self, name: str, default: object) -> object:
        """That of the first conversion, if its journal is still there."""
        job = self.ended[0].job()
        return job.settings.get(name, default) if job else default

    def new_among(self, sources: list[Source]) -> list[Source]:
        """Adding a source again would repeat its rows, so those that are in the dataset are left out."""
        jobs = filter(None, (journal.job() for journal in self.ended))
        added = {source for job in jobs for source in job.sources}
        names = {name for name, _ in added}
        new = [source for source in sources if (source.name, source.stamp) not in added]
        for source in new:
            if source.name in names and not source.path.name.startswith(IN_MEMORY):
                raise UserError(
                    f"{source.path} has changed since its rows were added to {self.out}, and adding it again "
                    "would repeat those that stayed. Give the new rows a file or folder of another name."
                )
        return new

    def own_files(self) -> list[AnyPath]:
        """The existing files that this append could have written."""
        listed = json.loads((self.out / META / INFO).read_bytes())["shard_counts"]
        shards = [name for name in storage.list_files(self.out) if SHARD_NAME.fullmatch(name)]
        ending = [self.journal.folder / "ending.json"] * self.journal.has_ended()
        return [self.out / name for name in sorted(shards) if name not in listed] + ending

    def begin(self) -> "Earlier":
        """Call this while the journal is running."""
        kept = self.journal.task_file(0, "base")
        try:
            base = msgspec.json.decode(kept.read_bytes(), type=Base)
        except (FileNotFoundError, msgspec.DecodeError):
            self.journal.write(kept, msgspec.json.encode(base := _read_base(self.out)))
        files = storage.list_files(self.out, recursive=any("/" in name for name in base.shard_counts))
        in_use = [name for split in ("train", "val", "test") for name in base.shards_by_split.get(split, ())]
        if missing := [name for name in in_use if name not in files]:
            raise UserError(f"{self.out / missing[0]} is missing, so nothing was appended. Copy it again.")
        sizes = {name: files[name].size for name in in_use}
        recovered = self.journal.folder / f"{KEPT}-of-older-shards"
        paths = [journal.folder / name for journal in self.ended for name in (KEPT, recovered.name)]
        if unknown := sizes.keys() - {name for name, _ in kept_fingerprints([*paths, recovered], sizes)}:
            with self.journal.writing(recovered) as file:
                for name, fingerprints in kept_fingerprints([recovered], sizes):
                    write_fingerprints(file, name, sizes[name], fingerprints)
                for name in sorted(unknown):
                    write_fingerprints(file, name, sizes[name], read_fingerprints(self.out / name))
        none = np.empty(0, np.uint64)
        earlier = Earlier(base, sizes, [*paths, recovered], val=none, test=none)
        val, test = (np.unique(np.concatenate([none, *earlier.in_split(name)])) for name in ("val", "test"))
        return dataclasses.replace(earlier, val=val, test=test)


@dataclass(frozen=True)
class Earlier:
    """What the split of new rows must respect."""

    base: Base
    shard_bytes: dict[str, int]
    fingerprint_files: list[AnyPath]
    #: The sorted fingerprints of val and test. Those of train are many more, and are never all in memory.
    val: np.ndarray
    test: np.ndarray

    def in_split(self, split: str) -> Iterator[np.ndarray]:
        sizes = {name: self.shard_bytes[name] for name in self.base.shards_by_split.get(split, ())}
        return (fingerprints for _, fingerprints in kept_fingerprints(self.fingerprint_files, sizes))


def _read_base(out: AnyPath) -> Base:
    meta = out / META
    counts = json.loads((meta / INFO).read_bytes())["shard_counts"]
    if (split := read_split(meta / SPLIT)) is None or not (meta / INDEX).is_file():
        raise UserError(f"{meta} lacks {SPLIT} or {INDEX}. Run `energon-chatml prepare` on {out} first.")
    uuid = ""
    with contextlib.suppress(FileNotFoundError):
        uuid = (meta / UUID).read_bytes().decode()
    numbers = [int(found[1]) for found in map(SHARD_NAME.fullmatch, counts) if found]
    by_split = {part: shards_in(split, part) for part in split["split_parts"]}
    return Base(
        counts,
        by_split,
        (meta / SPLIT).read_bytes(),
        uuid,
        largest_key(meta / INDEX) + 1,
        max(numbers, default=-1) + 1,
    )
