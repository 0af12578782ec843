"""`convert`: rows in any dialect to a prepared Energon dataset."""

import functools
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..conversation.stored import NEWEST_FORMAT
from ..errors import UserError
from ..jobs.journal import Journal
from ..jobs.rejects import Rows
from ..jobs.run import run_tasks
from ..jobs.tasks import plan_tasks
from ..media.video import DEFAULT_FPS, DEFAULT_MAX_FRAMES
from ..sources import Batch, Exclusions, Paths, discover
from ..sources.splits import SplitName
from .columns import SAMPLE_TYPES, Columns, SampleType
from .drafts import Draft, Drafter
from .media_files import MediaFiles
from .metadata import META
from .samples import Sample, make_sample
from .split import Splitter
from .summary import UNREAD, ConvertSummary, finish
from .survey import rows_in_shard, survey
from .tallies import Tally, hash_of_path
from .transforms import RowFunction, Transform

DEFAULT_VAL = 0.01
_JOURNAL = ".energon-chatml"
_REJECTS = "rejects.jsonl"
_OUR_NAMES = re.compile(rf"(train|val|test)-\d+\.tar(\.idx)?|{re.escape(META)}|{re.escape(UNREAD)}")
_SOURCE_BYTES_IN_SHARD = 32 << 20


def convert(
    sources: Paths,
    out: str | os.PathLike[str],
    *,
    media_root: str | os.PathLike[str] | None = None,
    sample_type: SampleType | None = None,
    columns: Mapping[str, str] | None = None,
    keep: Iterable[str] = (),
    ignore: Iterable[str] = (),
    skip: Iterable[str] = (),
    transform: RowFunction | str | None = None,
    val: float = DEFAULT_VAL,
    named_splits: bool = True,
    fps: float = DEFAULT_FPS,
    max_frames: int = DEFAULT_MAX_FRAMES,
    shard_rows: int | None = None,
    workers: int | None = None,
    ray: str | None = None,
) -> ConvertSummary:
    """Write the rows of `sources` (files, folders or globs) to `out` as a dataset that Energon loads.

    Every key and file is understood, named in the summary, or stops the job before it writes. Bad rows go to
    `out`/rejects.jsonl and are counted in the summary; only if no row is good does this raise.
    The same input and settings give the same bytes with any `workers`, here or on the Ray cluster at `ray`.
    After an interruption, the same call does what is left. docs/convert.md describes each option.
    """
    out = Path(os.path.abspath(os.path.expanduser(out)))
    root = None if media_root is None else os.path.abspath(os.path.expanduser(media_root))
    check_val(val)
    _check_settings(root, sample_type, fps, max_frames, shard_rows)
    naming = Columns(columns or {}, keep, ignore)
    step = None if transform is None else Transform(transform)
    exclusions = Exclusions(
        [out, out / _REJECTS, out / UNREAD], sorted([skip] if isinstance(skip, str) else skip)
    )
    settings: dict[str, Any] = {
        "format": NEWEST_FORMAT,
        "media root": root and ascii(root)[1:-1],
        "column mapping": naming.mapping,
        "list of kept columns": naming.keep,
        "list of ignored columns": naming.ignore,
        "list of skipped files": exclusions.skip,
        "transform": step and step.stamp,
        "val fraction": val,
        "use of named splits": named_splits,
        "fps": fps,
        "frame limit": max_frames,
        "shard size": shard_rows,
    }
    # A transform may take columns of any name.
    found = discover(sources, None if step else naming.recognised, exclusions, named_splits=named_splits)
    drafter = survey(found, naming, step, sample_type)
    settings["type"] = drafter.sample_type
    journal = Journal(out / _JOURNAL, out / _REJECTS)
    splitter = Splitter.of([source.split_name for source in found.sources], out, journal, val)
    way_out = f"Choose another output folder, or delete {out} to start again."
    with journal.running(found.sources, settings, outputs=lambda: _existing_outputs(out), way_out=way_out):
        if summary := journal.summary(ConvertSummary):
            return summary
        tasks = plan_tasks(
            found.sources,
            max_bytes=_SOURCE_BYTES_IN_SHARD,
            max_rows=lambda first: shard_rows or rows_in_shard(first, drafter),
        )
        work = _WriteShard(splitter, drafter, root, fps, max_frames, notes_files=bool(found.media_folders))
        receipts = list(run_tasks(work, tasks, journal, workers=workers, ray=ray))
        return finish(receipts, found, drafter, splitter)


@dataclass(frozen=True)
class _WriteShard:
    """One task: a train shard, a test shard, and the samples held back for val."""

    splitter: Splitter
    drafter: Drafter
    media_root: str | None
    fps: float
    max_frames: int
    #: Whether the summary needs to know which media files the rows named.
    notes_files: bool

    def __call__(self, rows: Rows) -> list[Path]:
        named: set[str] | None = set() if self.notes_files else None

        @functools.lru_cache(maxsize=1)
        def files_beside(source: Path) -> MediaFiles:
            root = self.media_root or str(source.parent)
            return MediaFiles(root, fps=self.fps, max_frames=self.max_frames, found=named)

        def samples_of(row: object, batch: Batch) -> tuple[list[tuple[Draft, Sample]], SplitName | None]:
            files, sample_type = files_beside(batch.path), self.drafter.sample_type
            return [
                (draft, make_sample(sample_type, draft, files)) for draft in self.drafter(row)
            ], batch.split_name

        tally, number = Tally(), rows.task.number
        with self.splitter.writers(number) as writers:
            for row_number, (made, split_name) in rows.map(samples_of):
                tally.add_row(made)
                for place, (_, sample) in enumerate(made):
                    key = f"{row_number:09d}_{place}" if place else f"{row_number:09d}"
                    writers.add(key, sample, split_name)
        tally.files_named = sorted(map(hash_of_path, named or ()))
        return [*writers.files, tally.save(self.splitter.journal, number)]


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
