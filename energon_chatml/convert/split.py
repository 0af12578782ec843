"""The train, val and test splits.

A task holds a sample back if its source or its row names val or test or, where none names val, if the hash
of its first image, video or clip falls in the val fraction. Once all tasks are done, held samples that share
their content or any file with a train sample, even by way of others, go to train too. Where the user named
the split, only the whole content counts, and not a shared file.

When rows are appended, the samples that are there stay where they are. So a new sample that shares anything
with the old val split is tied to val. If it also shares something with train, it fits neither and is
rejected. A new train sample with the content of an old test sample goes to test.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from ..errors import DataError
from ..jobs.journal import Journal, Receipt
from ..jobs.rejects import Place
from ..sources.splits import SplitName
from ..storage import AnyPath, for_each_file, printable_path
from .drafts import Draft
from .growth import Earlier
from .samples import Sample
from .shards import Entry, ShardWriter, read_listing


class WrittenShard(NamedTuple):
    split: str
    path: AnyPath
    listing_path: AnyPath


class Settled(NamedTuple):
    shards: list[WrittenShard]
    #: The number of samples named val or test that went to train.
    moved_to_train: int
    #: The file and line of each appended row that fits neither split.
    on_both_sides: list[tuple[str, int]]


class Splitter(NamedTuple):
    out: AnyPath
    journal: Journal
    #: The share of the samples that their hash sends to val.
    val: float
    #: The splits that the sources' names are followed for.
    named: frozenset[SplitName]
    #: The dataset that is appended to.
    earlier: Earlier | None = None
    #: Whether a row's own "split" column is followed, where its source's name gives no split.
    follows_rows: bool = False
    #: The split that all the first rows name. It is ignored, as the name of a lone test.jsonl is.
    common_split: SplitName | None = None

    @classmethod
    def of(
        cls, names: Sequence[SplitName | None], out: AnyPath, journal: Journal, val: float, *, appending: bool
    ) -> "Splitter":
        """A new dataset whose sources are all named alike, as from a lone test.jsonl, ignores the names."""
        named = frozenset(filter(None, names) if appending or len(set(names)) > 1 else ())
        return cls(out, journal, 0 if "val" in named else val, named, follows_rows=bool(named))

    def following_rows(self, surveyed: set[SplitName | None], *, is_told: bool) -> "Splitter":
        """For sources whose names give no split. `surveyed` is what the first rows say."""
        if surveyed in ({"val"}, {"test"}) and not is_told:
            return self._replace(common_split=next(iter(surveyed)))
        if "val" in surveyed:
            return self._replace(follows_rows=True, val=0)
        return self._replace(follows_rows=True)

    def split_of_row(self, stated: SplitName | None) -> SplitName | None:
        if self.common_split and stated not in (None, self.common_split):
            raise DataError(
                "unknown_content",
                f"the row belongs to {stated}, but all the first rows belonged to {self.common_split}, so "
                "they went to train. Follow the rows (--column split=split), or don't (--no-named-splits).",
            )
        return stated if self.follows_rows else None

    def writer(self, split: str, number: int) -> ShardWriter:
        """`split` is train, val, test or, for samples that wait in the journal, held."""
        shard = self._shard(split, number)
        return ShardWriter(self.journal, shard.path, shard.listing_path, indexed=split != "held")

    def writers(self, number: int) -> "TaskWriters":
        return TaskWriters(self, number)

    def settle(self, receipts: Sequence[Receipt]) -> Settled:
        """Write the held samples out."""
        train, held = self._written("train", receipts), self._written("held", receipts)
        shard_rows = max(receipt.read for receipt in receipts)
        in_train = chain(self.earlier.in_split("train") if self.earlier else (), fingerprints_by_shard(train))
        must_fill_train = not (train or self.earlier or "val" in self.named)
        linked, tied, is_test = _linked_to_train(held, in_train, must_fill_train=must_fill_train)
        to_train = linked & ~tied
        train += self._write("train", len(receipts), _samples(held, to_train), shard_rows)
        val = self._write("val", 0, _samples(held, ~linked & ~is_test), shard_rows)
        test = self._write("test", 0, _samples(held, ~linked & is_test), shard_rows)
        torn = (entry.tied_to_val for entry, _ in _samples(held, linked & tied))
        is_by_name = "val" in self.named or not (self.val or self.earlier)
        moved = int((to_train if is_by_name else to_train & is_test).sum())
        return Settled(test + train + val, moved, list(filter(None, torn)))

    def _shard(self, split: str, number: int) -> WrittenShard:
        waiting = self.journal.task_file(number, split)
        first = self.earlier.base.first_shard if self.earlier else 0
        path = waiting if split == "held" else self.out / f"{split}-{first + number:06d}.tar"
        return WrittenShard(split, path, self.journal.task_file(number, f"{split}-listing"))

    def _written(self, split: str, receipts: Sequence[Receipt]) -> list[WrittenShard]:
        shards = ((self._shard(split, receipt.number), receipt) for receipt in receipts)
        return [shard for shard, receipt in shards if shard.listing_path.name in receipt.files]

    def _write(
        self, split: str, number: int, samples: Iterator[tuple[Entry, bytes]], rows: int
    ) -> list[WrittenShard]:
        shards: list[WrittenShard] = []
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
        self._named, self._val_hashes, earlier = splitter.named, splitter.val * 2**64, splitter.earlier
        self._first_key = earlier.base.first_key if earlier else 0
        self._old_val = earlier.val if earlier and len(earlier.val) else None
        self._old_test = earlier.test if earlier and len(earlier.test) else None
        self._train = self.enter_context(splitter.writer("train", number))
        self._held = self.enter_context(splitter.writer("held", number))

    def add_row(self, made: Sequence[tuple[Draft, Sample]], place: Place) -> None:
        named = place.batch.split_name if place.batch.split_name in self._named else None
        row_key = f"{self._first_key + place.number:09d}"
        for number, (draft, sample) in enumerate(made):
            split = named or draft.split
            key = f"{row_key}_{number}" if number else row_key
            if (
                self._old_test is not None
                and split != "val"
                and _any_among(sample.fingerprints[-1:], self._old_test)
            ):
                split = "test"
            if split in ("val", "test"):
                sample = Sample(sample.parts, sample.fingerprints[-1:])  # that of the whole content
            if split == "test":
                self._held.add(key, sample, is_test=True)
            elif self._old_val is not None and _any_among(sample.fingerprints, self._old_val):
                self._held.add(key, sample, tied_to_val=(printable_path(place.batch.path), place.line))
            elif split == "val" or sample.fingerprints[0] < self._val_hashes:
                self._held.add(key, sample)
            else:
                self._train.add(key, sample)

    @property
    def files(self) -> list[AnyPath]:
        return self._train.files + self._held.files


def listings_of(shards: Iterable[WrittenShard]) -> Iterator[list[Entry]]:
    return for_each_file(read_listing, [shard.listing_path for shard in shards])


def fingerprints_in(listing: Iterable[Entry]) -> np.ndarray:
    return np.fromiter(chain.from_iterable(entry.fingerprints for entry in listing), np.uint64)


def fingerprints_by_shard(shards: Iterable[WrittenShard]) -> Iterator[np.ndarray]:
    return map(fingerprints_in, listings_of(shards))


def _among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    return ordered.take(ordered.searchsorted(values), mode="clip") == values


def _any_among(fingerprints: list[int], ordered: np.ndarray) -> bool:
    return bool(_among(np.array(fingerprints, np.uint64), ordered).any())


def _linked_to_train(
    held: list[WrittenShard], train: Iterable[np.ndarray], *, must_fill_train: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each held sample, whether it shares anything with train, is tied to val, and is held for test.

    `train` gives each train shard's fingerprints. Memory grows with the held samples alone.
    """
    entries = chain.from_iterable(listings_of(held))
    facts = ((len(entry.fingerprints), bool(entry.tied_to_val), entry.is_test) for entry in entries)
    counts, ties, tests = np.fromiter(facts, np.dtype((np.int64, 3))).T
    linked, tied, is_test = np.zeros(len(counts), bool), ties.astype(bool), tests.astype(bool)
    if not held:
        return linked, tied, is_test
    files, file_of_use = np.unique(np.concatenate(list(fingerprints_by_shard(held))), return_inverse=True)
    sample_of_use = np.repeat(np.arange(len(counts)), counts)
    in_train = np.zeros(len(files), bool)
    in_train[file_of_use[~is_test[sample_of_use]][:1]] = must_fill_train
    for used in train:
        in_train[files.searchsorted(used[_among(used, files)])] = True
    while (spreading := in_train[file_of_use] & ~linked[sample_of_use]).any():
        linked[sample_of_use[spreading]] = True
        in_train[file_of_use[(linked & ~tied)[sample_of_use]]] = True
    return linked, tied, is_test


def _samples(held: list[WrittenShard], chosen: np.ndarray) -> Iterator[tuple[Entry, bytes]]:
    choices = iter(chosen)
    for shard in held if chosen.any() else ():
        with shard.path.open("rb") as file:
            for entry in read_listing(shard.listing_path):
                members = file.read(entry.size)
                if next(choices):
                    yield entry, members
