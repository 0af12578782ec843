"""`convert`: rows in any dialect to a prepared Energon dataset."""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import cast

from ..conversation.stored import NEWEST_FORMAT
from ..errors import UserError
from ..jobs.run import run_tasks
from ..jobs.tasks import plan_tasks
from ..media.video import DEFAULT_FPS, DEFAULT_MAX_FRAMES
from ..sources import Exclusions, Paths, discover
from ..sources.discovery import passed_over
from ..sources.given import path_to_read
from ..sources.overlaps import holders_of_all_splits, is_discarded
from ..storage import AnyPath, PathName, ReadablePath, as_path, list_files, printable_path
from .columns import SAMPLE_TYPES, Columns, SampleType
from .growth import REJECTS, Growth, journal_of
from .meta_files import META
from .split import Splitter
from .summary import UNREAD, ConvertSummary, finish
from .survey import rows_in_shard, survey
from .transforms import RowFunction, Transform
from .writing import WriteShards

DEFAULT_VAL = 0.01
_OUR_NAMES = re.compile(rf"(train|val|test)-\d+\.tar(\.idx)?|{re.escape(UNREAD)}")
_SOURCE_BYTES_IN_SHARD = 32 << 20


def convert(
    sources: Paths,
    out: PathName,
    *,
    append: bool = False,
    media_root: PathName | None = None,
    sample_type: SampleType | None = None,
    columns: Mapping[str, str] | None = None,
    keep: Iterable[str] = (),
    ignore: Iterable[str] = (),
    skip: Iterable[str] = (),
    transform: RowFunction | str | None = None,
    val: float | None = None,
    named_splits: bool = True,
    fps: float = DEFAULT_FPS,
    max_frames: int = DEFAULT_MAX_FRAMES,
    shard_rows: int | None = None,
    workers: int | None = None,
    ray: str | None = None,
) -> ConvertSummary:
    """Write the rows of `sources` to `out` as a dataset that Energon loads, or `append` them to it.

    `sources` are files, folders, globs or URLs, or else a `datasets.Dataset` or any iterable of dicts.
    Every key and file is understood, named in the summary, or stops the job before it writes. Bad rows go to
    `out`/rejects.jsonl and are counted in the summary; only if no row is good does this raise.
    The same input and settings give the same bytes with any `workers`, here or on the Ray cluster at `ray`.
    After an interruption, the same call does what is left. docs/convert.md describes each option.
    """
    out = as_path(out)
    root = None if media_root is None else path_to_read(media_root)
    growth = Growth.of(out) if append else None
    if growth and sample_type not in (None, growth.sample_type):
        raise UserError(
            f"{out} has the type {growth.sample_type}, so no {sample_type} can be appended to it."
        )
    if val is None:
        val = cast(float, growth.first_setting("val fraction", DEFAULT_VAL)) if growth else DEFAULT_VAL
    check_val(val)
    _check_settings(root, sample_type, fps, max_frames, shard_rows)
    naming = Columns(columns or {}, keep, ignore)
    step = None if transform is None else Transform(transform)
    exclusions = Exclusions(
        [out, out / REJECTS, out / UNREAD], sorted([skip] if isinstance(skip, str) else skip)
    )
    settings: dict[str, object] = {
        "format": NEWEST_FORMAT,
        "media root": root and printable_path(root),
        "column mapping": naming.mapping,
        "list of kept columns": naming.keep,
        "list of ignored columns": naming.ignore,
        "list of skipped files": exclusions.skip,
        "transform": step and step.stamp,
        "use of named splits": named_splits,
        "fps": fps,
        "frame limit": max_frames,
        "shard size": shard_rows,
    }
    # A transform may take columns of any name.
    found = discover(sources, None if step else naming.recognised, exclusions, named_splits=named_splits)
    if wholes := holders_of_all_splits({source.path: source.split_name for source in found.sources}):
        discarded = [source.name for source in found.sources if is_discarded(source.path.name)]
        raise passed_over(wholes + discarded, "would bring held-out rows into train, to judge by their names")
    named_count = len(found.sources)
    if growth:
        growth.ended[-1].tidy()
        found.sources, sample_type = growth.new_among(found.sources), growth.sample_type
        if not found.sources:
            return ConvertSummary.of_nothing_new(sample_type, named_count)
    drafter, row_splits = survey(found, naming, step, sample_type)
    journal = growth.journal if growth else journal_of(out)
    splits = [source.split_name for source in found.sources]
    splitter = Splitter.of(splits, out, journal, val, appending=bool(growth))
    if named_splits and not splitter.named:
        splitter = splitter.following_rows(row_splits, is_told=bool(growth) or "split" in naming.mapping)
    elif splitter.follows_rows and "val" in row_splits:
        splitter = splitter._replace(val=0)
    settings |= {"val fraction": splitter.val, "type": drafter.sample_type}
    if growth:
        outputs = growth.own_files
        way_out = (
            f"Finish that append, or delete {journal.folder} and the shards that split.yaml doesn't list."
        )
    else:
        outputs = partial(_existing_outputs, out)
        way_out = f"Choose another output folder, or delete {out} to start again. To add rows, use --append."
    with journal.running(found.sources, settings, outputs=outputs, way_out=way_out):
        if summary := journal.summary(ConvertSummary):
            return summary
        if growth:
            splitter = splitter._replace(earlier=growth.begin())
        elif journal_of(out, 1).job():
            raise UserError(f"{out} lacks some of its files, and has grown since, so a rerun can't mend it.")
        tasks = plan_tasks(
            found.sources,
            max_bytes=_SOURCE_BYTES_IN_SHARD,
            max_rows=lambda first: shard_rows or rows_in_shard(first, drafter),
        )
        work = WriteShards(splitter, drafter, root, fps, max_frames, notes_files=bool(found.media_folders))
        receipts = list(run_tasks(work, tasks, journal, workers=workers, ray=ray))
        summary = finish(receipts, found, drafter, splitter)
    return dataclasses.replace(summary, already_added=named_count - len(found.sources))


def check_val(val: float) -> None:
    if not 0 <= val < 1:
        raise UserError(f"The val fraction is {val}, but it must be at least 0 and below 1, as in 0.01.")


def _check_settings(
    root: ReadablePath | None, sample_type: str | None, fps: float, max_frames: int, shard_rows: int | None
) -> None:
    rules = [
        (root is None or root.is_dir(), f"The media root {root} must be a folder or an archive"),
        (sample_type in (None, *SAMPLE_TYPES), f"The type {sample_type!r} must be one of {SAMPLE_TYPES}"),
        (0 < fps < math.inf, f"The fps is {fps}, but it must be above 0"),
        (max_frames >= 1, f"The frame limit is {max_frames}, but it must be at least 1"),
        (shard_rows is None or shard_rows >= 1, f"A shard must have at least 1 row, not {shard_rows}"),
    ]
    for holds, rule in rules:
        if not holds:
            raise UserError(f"{rule}.")


def _existing_outputs(out: AnyPath) -> list[AnyPath]:
    names = [META] * (out / META).exists() + sorted(filter(_OUR_NAMES.fullmatch, list_files(out)))
    return [out / name for name in names]
