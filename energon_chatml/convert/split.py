"""The train and val splits.

A task holds a sample back if the hash of its first image, video or clip falls in the val fraction. Once all
tasks are done, held samples that share any file with a train sample, even by way of others, go to train too.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..jobs.journal import Journal, Receipt
from .samples import Sample
from .shards import Entry, ShardWriter, read_listing


class Shard(NamedTuple):
    split: str
    path: Path
    listing_path: Path


class Splitter(NamedTuple):
    out: Path
    journal: Journal
    val: float

    def holds_back(self, sample: Sample) -> bool:
        return sample.fingerprints[0] < self.val * 2**64

    def writer(self, split: str, number: int) -> ShardWriter:
        """`split` is train, val or, for samples that wait in the journal, held."""
        shard = self._shard(split, number)
        return ShardWriter(self.journal, shard.path, shard.listing_path, indexed=split != "held")

    def settle(self, receipts: Sequence[Receipt]) -> list[Shard]:
        """Write the held samples out, and return all the dataset's shards."""
        train, held = (self._written(split, receipts) for split in ("train", "held"))
        shard_rows = max(receipt.read for receipt in receipts)
        to_train = _linked_to_train(held, train)
        train += self._write("train", len(receipts), _samples(held, to_train), shard_rows)
        return train + self._write("val", 0, _samples(held, ~to_train), shard_rows)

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


def _entries(shards: Iterable[Shard]) -> Iterator[Entry]:
    return chain.from_iterable(read_listing(shard.listing_path) for shard in shards)


def _fingerprints(shards: Iterable[Shard]) -> np.ndarray:
    return np.fromiter(chain.from_iterable(entry.fingerprints for entry in _entries(shards)), np.uint64)


def _linked_to_train(held: list[Shard], train: list[Shard]) -> np.ndarray:
    """For each held sample, whether it must go to train. Memory grows with the held samples alone."""
    counts = np.fromiter((len(entry.fingerprints) for entry in _entries(held)), np.int64)
    linked = np.zeros(len(counts), bool)
    if not held:
        return linked
    files, file_of_use = np.unique(_fingerprints(held), return_inverse=True)
    sample_of_use = np.repeat(np.arange(len(counts)), counts)
    in_train = np.zeros(len(files), bool)
    in_train[file_of_use[0]] = not train  # train is never empty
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
