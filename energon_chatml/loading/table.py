"""A blend's table of lengths: from the cache, or else measured by as many processes as there are."""

import contextlib
import copy
import functools
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import torch
import torch.distributed as dist
from tqdm import tqdm

from ..errors import UserError
from ..jobs.cluster import run_on_ray
from ..jobs.local import run_locally
from ..planning.lengths import RECORD, Lengths
from .cache import Cache
from .fingerprints import fingerprint
from .measuring import Chunk, Counts, Measured, cached, chunks_of, measure, store
from .samples import SampleEncoder
from .sharing import require_same, together

_SUMMED = ("width", "tokens", "trained_tokens", "media_tokens")


class Totals(msgspec.Struct):
    """One dataset's part of the table."""

    counts: Counts
    items: int
    #: The sums of some fields of its records.
    sums: dict[str, int]
    kinds: set[int]
    #: These don't depend on where the shards are, so a checkpoint can be compared with them.
    data_digest: str
    token_digest: str

    def add(self, measured: Measured, first: int) -> None:
        """`first` is the index of the first sample in the chunk's shard."""
        records = np.frombuffer(measured.records, RECORD)
        self.counts.add(measured.counts, first)
        self.items += len(records)
        self.kinds |= set(np.unique(records["kind"]).tolist())
        for name in _SUMMED:
            self.sums[name] += int(records[name].sum(dtype=np.int64))
        self.data_digest = fingerprint(self.data_digest, measured.data_digest)
        self.token_digest = fingerprint(self.token_digest, measured.token_digest)


@dataclass(frozen=True)
class Measurers:
    """Who measures what isn't cached."""

    #: Processes on this rank. With 0 it measures by itself, and with None on all of a Ray cluster.
    workers: int | None = 0
    ray: str | None = None
    #: The ranks that all ask for this table now.
    group: dist.ProcessGroup | None = None
    #: Without a group, processes that share a cache start at different places: this rank's, from 0 to 1.
    start: float = 0


def table_of(
    members: Sequence[SampleEncoder], cache: Cache, measurers: Measurers
) -> tuple[Lengths, list[Totals]]:
    layout = fingerprint(str([_layout(member) for member in members]))
    weights = [(member.dataset.weight, member.dataset.repetitions) for member in members]
    key = fingerprint(layout, [(member.stamped_key, member.dataset.selection()) for member in members])
    group = measurers.group
    require_same(group, {"their shards or subsets": layout, "the blend's weights": weights})

    def is_cached(post: object) -> bool:
        totals = cache.read("tables", key, list[Totals])
        return totals is not None and all(
            member.still_lacks_files(total.counts.without_files)
            for member, total in zip(members, totals, strict=True)
        )

    if not all(together(group, is_cached)):
        # A rank takes another's results only if it knows that they were made with the same settings.
        are_alike = (
            len(set(together(group, lambda post: fingerprint([member.key for member in members])))) == 1
        )
        chunks = chunks_of(members)
        results = _measure_all(members, chunks, measurers, is_shared=are_alike)
        together(group, lambda post: _keep_table(members, chunks, results, cache, key))
    if (totals := cache.read("tables", key, list[Totals])) is None:
        path = cache.path("tables", key)
        raise UserError(f"{path} is gone or damaged. Run again, or give another cache_dir.")
    require_same(group, {"their samples or tokens": [total.token_digest for total in totals]})
    return Lengths(cache.path("tables", key), sum(total.items for total in totals)), totals


def _layout(member: SampleEncoder) -> tuple[object, ...]:
    """What must be the same wherever a copy of the dataset lies."""
    dataset = member.dataset
    shards = [
        (len(shard.indexes), size) for shard, size in zip(dataset.shards, member.shard_sizes, strict=True)
    ]
    return shards, dataset.selection()[:2]


def _measure_all(
    members: Sequence[SampleEncoder], chunks: list[Chunk], measurers: Measurers, *, is_shared: bool
) -> dict[int, Measured]:
    results: dict[int, Measured] = {}
    group = measurers.group
    if group and is_shared:
        own = chunks[dist.get_rank(group) :: dist.get_world_size(group)]
    else:
        start = int(measurers.start * len(chunks))
        own = chunks[start:] + chunks[:start]
    is_first = dist.get_rank(group) == 0 if group else measurers.start == 0
    bar = tqdm(
        desc="Measuring lengths",
        total=sum(len(chunk.indexes) for chunk in chunks),
        unit=" samples",
        delay=1,
        disable=not is_first,
        mininterval=1,
    )

    def work(post: Callable[[tuple[int, Measured]], None]) -> None:
        missing = []
        for chunk in own:
            if measured := cached(members, chunk):
                post((chunk.number, measured))
            else:
                missing.append(chunk)
        with contextlib.closing(_measured(members, missing, measurers)) as outcomes:
            for number, measured in outcomes:
                if measurers.ray:
                    store(members, chunks[number], measured)
                post((number, measured))

    def receive(result: tuple[int, Measured]) -> None:
        results[result[0]] = result[1]
        bar.update(len(chunks[result[0]].indexes))

    with bar:
        together(group, lambda post: work(post if is_shared else receive), receive)
    return results


def _measured(
    members: Sequence[SampleEncoder], chunks: list[Chunk], measurers: Measurers
) -> Generator[tuple[int, Measured], None, None]:
    if measurers.ray and chunks:
        without_cache = [copy.copy(member) for member in members]  # the cluster's nodes needn't see ours
        for member in without_cache:
            member.cache = None
        yield from run_on_ray(
            functools.partial(measure, without_cache), chunks, measurers.workers, measurers.ray
        )
    elif measurers.workers and len(chunks) > 1:
        yield from run_locally(functools.partial(_measure_in_worker, members), chunks, measurers.workers)
    else:
        yield from (measure(members, chunk) for chunk in chunks)


def _measure_in_worker(members: Sequence[SampleEncoder], chunk: Chunk) -> tuple[int, Measured]:
    torch.set_num_threads(1)  # the parent's thread pool doesn't survive a fork, and using it would hang
    return measure(members, chunk)


def _keep_table(
    members: Sequence[SampleEncoder],
    chunks: list[Chunk],
    results: dict[int, Measured],
    cache: Cache,
    key: str,
) -> None:
    """Write the table, unless another process has just written the same one."""
    totals = [Totals(Counts(), 0, dict.fromkeys(_SUMMED, 0), set(), "", "") for _ in members]
    firsts = [members[chunk.member].dataset.shards[chunk.shard].indexes.start for chunk in chunks]
    for chunk, first in zip(chunks, firsts, strict=True):
        totals[chunk.member].add(results[chunk.number], first)
    with cache.lock(key):
        if cache.read("tables", key, list[Totals]) == totals:
            return
        with cache.writing("tables", key) as file:
            for chunk, first in zip(chunks, firsts, strict=True):
                records = np.frombuffer(results.pop(chunk.number).records, RECORD).copy()
                records["sample"] += first
                file.write(records.tobytes())
            cache.close_with(file, totals)
