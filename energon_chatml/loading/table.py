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
from .sharing import together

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
    def read() -> list[Totals] | None:
        return cache.read("tables", key, list[Totals])

    def summary(post: object) -> tuple[bool, str]:
        return read() is not None, layout

    def write(post: object) -> list[str]:
        with cache.lock(key):
            if read() is None:
                _write_table(members, chunks, results, cache, key)
        return [totals.token_digest for totals in read() or ()]

    group = measurers.group
    layout = fingerprint(str([[len(shard.indexes) for shard in member.dataset.shards] for member in members]))
    key = fingerprint(layout, [(member.stamped_key, member.dataset.selection()) for member in members])
    have_it, layouts = zip(*together(group, summary), strict=True)
    _require_agreement(layouts)
    chunks = [] if all(have_it) else chunks_of(members)
    results = _measure_all(members, chunks, measurers) if chunks else {}
    if group or not all(have_it):
        _require_agreement(together(group, write))
    if (totals := read()) is None:
        raise UserError(
            f"{cache.path('tables', key)} is gone or damaged. Run again, or give another cache_dir."
        )
    return Lengths(cache.path("tables", key), sum(one.items for one in totals)), totals


def _require_agreement(values: Sequence[object]) -> None:
    if others := [rank for rank, value in enumerate(values) if value != values[0]]:
        raise UserError(
            f"Rank {others[0]} has other data or encoder settings than rank 0, so they would plan different "
            "runs. Give every rank the same dataset and encoder."
        )


def _measure_all(
    members: Sequence[SampleEncoder], chunks: list[Chunk], measurers: Measurers
) -> dict[int, Measured]:
    results: dict[int, Measured] = {}
    if group := measurers.group:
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
        together(group, work, receive)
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


def _write_table(
    members: Sequence[SampleEncoder],
    chunks: list[Chunk],
    results: dict[int, Measured],
    cache: Cache,
    key: str,
) -> None:
    totals = [Totals(Counts(), 0, dict.fromkeys(_SUMMED, 0), set(), "", "") for _ in members]
    with cache.writing("tables", key) as file:
        for chunk in chunks:
            measured, total = results.pop(chunk.number), totals[chunk.member]
            records = np.frombuffer(measured.records, RECORD).copy()
            records["sample"] += members[chunk.member].dataset.shards[chunk.shard].indexes.start
            file.write(records.tobytes())
            total.counts.add(measured.counts)
            total.items += len(records)
            total.kinds |= set(np.unique(records["kind"]).tolist())
            for name in _SUMMED:
                total.sums[name] += int(records[name].sum(dtype=np.int64))
            total.data_digest = fingerprint(total.data_digest, measured.data_digest)
            total.token_digest = fingerprint(total.token_digest, measured.token_digest)
        cache.close_with(file, totals)
