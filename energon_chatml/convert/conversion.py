"""`convert`: rows in any dialect to a prepared Energon dataset."""

import functools
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from ..conversation import Media, parse_row
from ..errors import DataError, UserError
from ..jobs.journal import Journal
from ..jobs.rejects import RowCounts, Rows
from ..jobs.run import count_rows, run_tasks
from ..jobs.tasks import plan_tasks
from ..media.video import DEFAULT_FPS, DEFAULT_MAX_FRAMES
from ..sources import Batch, Paths, Source, find_sources
from .columns import SAMPLE_TYPES, Columns, SampleType, commonest_type, survey
from .media_files import MediaFiles
from .metadata import FORMAT_VERSION, META, write_metadata
from .samples import Sample, make_sample
from .split import Splitter

DEFAULT_VAL = 0.01
_JOURNAL = ".energon-chatml"
_REJECTS = "rejects.jsonl"
_OUR_NAMES = re.compile(rf"(train|val)-\d+\.tar(\.idx)?|{re.escape(META)}")
_SOURCE_BYTES_IN_SHARD = 32 << 20
_SURVEYED_SOURCES = 8


@dataclass(frozen=True)
class ConvertSummary(RowCounts):
    sample_type: SampleType
    train: int
    val: int
    shards: int


def convert(
    sources: Paths,
    out: str | os.PathLike[str],
    *,
    media_root: str | os.PathLike[str] | None = None,
    sample_type: SampleType | None = None,
    columns: Mapping[str, str] | None = None,
    val: float = DEFAULT_VAL,
    fps: float = DEFAULT_FPS,
    max_frames: int = DEFAULT_MAX_FRAMES,
    shard_rows: int | None = None,
    workers: int | None = None,
    ray: str | None = None,
) -> ConvertSummary:
    """Write the rows of `sources` (files, folders or globs) to `out` as a dataset that Energon loads.

    Bad rows go to `out`/rejects.jsonl and are counted in the summary; only if no row is good does this raise.
    The same input and settings give the same bytes with any `workers`, here or on the Ray cluster at `ray`.
    After an interruption, the same call does what is left. docs/convert.md describes each option.
    """
    out = Path(os.path.abspath(os.path.expanduser(out)))
    root = None if media_root is None else os.path.abspath(os.path.expanduser(media_root))
    check_val(val)
    _check_settings(root, sample_type, fps, max_frames, shard_rows)
    naming = Columns(columns or {})
    found = find_sources(sources, columns=naming.recognised, ignore=[out, out / _REJECTS])
    sample_type = sample_type or _survey_type(found, naming)
    journal = Journal(out / _JOURNAL, out / _REJECTS)
    splitter = Splitter(out, journal, val)
    settings = {
        "format": FORMAT_VERSION,
        "media root": root and ascii(root)[1:-1],
        "column mapping": naming.mapping,
        "type": sample_type,
        "val fraction": val,
        "fps": fps,
        "frame limit": max_frames,
        "shard size": shard_rows,
    }
    way_out = f"Choose another output folder, or delete {out} to start again."
    with journal.running(found, settings, outputs=lambda: _existing_outputs(out), way_out=way_out):
        if summary := journal.summary(ConvertSummary):
            return summary
        tasks = plan_tasks(
            found,
            max_bytes=_SOURCE_BYTES_IN_SHARD,
            max_rows=lambda first: shard_rows or _rows_in_shard(first, naming, sample_type),
        )
        work = _WriteShard(splitter, sample_type, naming, root, fps, max_frames)
        receipts = list(run_tasks(work, tasks, journal, workers=workers, ray=ray))
        counts = count_rows(receipts, journal)
        shards = splitter.settle(receipts)
        sizes, files = write_metadata(out, shards, sample_type, journal)
        in_val = sum(sizes[shard.path.name] for shard in shards if shard.split == "val")
        summary = ConvertSummary(
            **vars(counts),
            sample_type=sample_type,
            train=counts.written - in_val,
            val=in_val,
            shards=len(shards),
        )
        journal.end(summary, [*files, *(out / f"{name}{end}" for name in sizes for end in ("", ".idx"))])
    return summary


@dataclass(frozen=True)
class _WriteShard:
    """One task: a train shard, and the samples held back for val."""

    splitter: Splitter
    sample_type: SampleType
    columns: Columns
    media_root: str | None
    fps: float
    max_frames: int

    def __call__(self, rows: Rows) -> list[Path]:
        @functools.lru_cache(maxsize=1)
        def files_beside(source: Path) -> MediaFiles:
            root = self.media_root or str(source.parent)
            return MediaFiles(root, fps=self.fps, max_frames=self.max_frames)

        def sample_of(row: Any, batch: Batch) -> Sample:
            return make_sample(self.sample_type, self.columns(row), files_beside(batch.path))

        number = rows.task.number
        with self.splitter.writer("train", number) as train, self.splitter.writer("held", number) as held:
            for row_number, sample in rows.map(sample_of):
                (held if self.splitter.holds_back(sample) else train).add(f"{row_number:09d}", sample)
        return train.files + held.files


def check_val(val: float) -> None:
    if not 0 <= val < 1:
        raise UserError(f"The val fraction is {val}, but it must be at least 0 and below 1, as in 0.01.")


def _check_settings(
    root: str | None, sample_type: str | None, fps: float, max_frames: int, shard_rows: int | None
) -> None:
    rules = [
        (root is None or os.path.isdir(root), f"The media root {root} must be a folder"),
        (sample_type in (None, *SAMPLE_TYPES), f"The type {sample_type!r} must be one of {SAMPLE_TYPES}"),
        (0 < fps < math.inf, f"The fps is {fps}, but it must be above 0"),
        (max_frames >= 1, f"The frame limit is {max_frames}, but it must be at least 1"),
        (shard_rows is None or shard_rows >= 1, f"A shard must have at least 1 row, not {shard_rows}"),
    ]
    for holds, rule in rules:
        if not holds:
            raise UserError(f"{rule}.")


def _existing_outputs(out: Path) -> list[Path]:
    return sorted(path for path in out.glob("*") if _OUR_NAMES.fullmatch(path.name))


def _survey_type(sources: Sequence[Source], columns: Columns) -> SampleType:
    spread = sources[:: math.ceil(len(sources) / _SURVEYED_SOURCES)]
    firsts = (batch for source in spread for batch in islice(source.batches(), 1))
    return commonest_type(row for batch in firsts for row in survey(batch, columns))


def _rows_in_shard(first: Batch, columns: Columns, sample_type: SampleType) -> int:
    """Aims at shards of 100 MB or so, without opening a media file: a shard is also the unit of a restart."""
    if sample_type != "chat":
        return 1000
    weights = [_weight(row) for row in survey(first, columns)] or [1]
    return max(1, 10_000 * len(weights) // sum(weights))


def _weight(row: Any) -> int:
    try:
        _, references = parse_row(row)
    except (DataError, RecursionError):
        return 1
    return 500 if references[Media.VIDEO] else 10 if any(references.values()) else 1
