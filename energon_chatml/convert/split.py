"""The train, val and test splits.

A task holds a sample back for val if its source is named so or, where none is, if the hash of its first
image, video or clip falls in the val fraction. Once all tasks are done, held samples that share their content
or any file with a train sample, even by way of others, go to train too.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..jobs.journal import Journal, Receipt
from ..sources.splits import SplitName
from .samples import Sample
from .shards import Entry, ShardWriter, read_listing


class Shard(NamedTuple):
    split: str
    path: Path
    listing_path: Path


class Splitter(NamedTuple):
    out: Path
    journal: Journal
    #: The share of the samples that their hash sends to val.
    val: float
    #: The splits that the sources' names are followed for.
    named: frozenset[SplitName]

    @classmethod
    def of(cls, names: Sequence[SplitName | None], out: Path, journal: Journal, val: float) -> "Splitter":
        """Sources that are all named alike, such as a lone test.jsonl, are split as if they had no name."""
        named = frozenset(filter(None, names) if len(set(names)) > 1 else ())
        return cls(out, journal, 0 if "val" in named else val, named)

    def writer(self, split: str, number: int) -> ShardWriter:
        """`split` is train, val, test or, for samples that wait in the journal, held."""
        shard = self._shard(split, number)
        return ShardWriter(self.journal, shard.path, shard.listing_path, indexed=split != "held")

    def writers(self, number: int) -> "TaskWriters":
        return TaskWriters(self, number)

    def settle(self, receipts: Sequence[Receipt]) -> tuple[list[Shard], int]:
        """Write the held samples out. Returns all shards, and how many samples named val went to train."""
        train, held, test = (self._written(split, receipts) for split in ("train", "held", "test"))
        shard_rows = max(receipt.read for receipt in receipts)
        to_train = _linked_to_train(held, train, must_fill_train="val" not in self.named)
        train += self._write("train", len(receipts), _samples(held, to_train), shard_rows)
        val = self._write("val", 0, _samples(held, ~to_train), shard_rows)
        return test + train + val, int(to_train.sum()) if "val" in self.named else 0

    def _shard(self, split: str, number: int) -> Shard:
        waiting = self.journal.task_file(number, split)
        path = waiting if split == "held" else self.out / f"{split}-{number:06d}.tar"
        return Shard(split, path, self.journal.task_file(number, f"{split}-listing"))

    def _written(self, split: str, receipts: Sequence[Receipt]) -> list[Shard]:
        shards = ((self._shard(split, receipt.number), receipt) for receipt in receipts)
        return [shard for shard, receipt in shards if shard.listing_path.name in receipt.files]

    def _write(
        self, split: str, number: int, samples: Iterator[tuple[Entry, bytes]], rows: int
    ) -> list[Shard]:
        shards: list[Shard] = []
        for first in samples:
            with self.writer(split, number + len(shards)) as writer:
                for entry, members in chain([first], islice(samples, rows - 1)):
                    writer.copy(entry, members)
            shards.append(self._shard(split, number + len(shards)))
        return shards


class TaskWriters(contextlib.ExitStack):
    """The shards of one task. Each sample goes to that of its split."""

    def __init__(self, splitter: Splitter, number: int) -> None:
        super().__init__()
        self._named, self._val_hashes = splitter.named, splitter.val * 2**64
        self._writers = [
            self.enter_context(splitter.writer(split, number)) for split in ("train", "held", "test")
        ]

    def add(self, key: str, sample: Sample, split_name: SplitName | None) -> None:
        train, held, test = self._writers
        if split_name == "test" and split_name in self._named:
            test.add(key, sample)
        elif split_name == "val" and split_name in self._named:
            # The user chose this split, so only the whole content, and not a shared file, can undo it.
            held.add(key, Sample(sample.parts, sample.fingerprints[-1:]))
        else:
            (held if sample.fingerprints[0] < self._val_hashes else train).add(key, sample)

    @property
    def files(self) -> list[Path]:
        return [path for writer in self._writers for path in writer.files]


def _entries(shards: Iterable[Shard]) -> Iterator[Entry]:
    return chain.from_iterable(read_listing(shard.listing_path) for shard in shards)


def _fingerprints(shards: Iterable[Shard]) -> np.ndarray:
    return np.fromiter(chain.from_iterable(entry.fingerprints for entry in _entries(shards)), np.uint64)


def _linked_to_train(held: list[Shard], train: list[Shard], *, must_fill_train: bool) -> np.ndarray:
    """For each held sample, whether it must go to train. Memory grows with the held samples alone."""
    counts = np.fromiter((len(entry.fingerprints) for entry in _entries(held)), np.int64)
    linked = np.zeros(len(counts), bool)
    if not held:
        return linked
    files, file_of_use = np.unique(_fingerprints(held), return_inverse=True)
    sample_of_use = np.repeat(np.arange(len(counts)), counts)
    in_train = np.zeros(len(files), bool)
    in_train[file_of_use[0]] = must_fill_train and not train
    for shard in train:
        used = _fingerprints([shard])
        places = np.searchsorted(files, used).clip(max=len(files) - 1)
        in_train[places[files[places] == used]] = True
    while (spreading := in_train[file_of_use] & ~linked[sample_of_use]).any():
        linked[sample_of_use[spreading]] = True
        in_train[file_of_use[linked[sample_of_use]]] = True
    return linked


def _samples(held: list[Shard], chosen: np.ndarray) -> Iterator[tuple[Entry, bytes]]:
    choices = iter(chosen)
    for shard in held if chosen.any() else ():
        with open(shard.path, "rb") as file:
            for entry in read_listing(shard.listing_path):
                members = file.read(entry.size)
                if next(choices):
                    yield entry, members
