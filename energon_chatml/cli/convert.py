from collections.abc import Iterator
from typing import Any

import click

from ..convert import conversion
from ..convert.columns import SAMPLE_TYPES
from ..convert.conversion import DEFAULT_VAL
from ..convert.summary import UNREAD, ConvertSummary
from ..media.video import DEFAULT_FPS, DEFAULT_MAX_FRAMES
from .jobs import job_options, report


def _mapping(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    if odd := next((pair for pair in pairs if "=" not in pair), None):
        raise click.BadParameter(f"{odd!r} must be OURS=YOURS, as in caption=description.")
    return dict(pair.split("=", 1) for pair in pairs)


@click.command(context_settings={"show_default": True})
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@click.option(
    "-o", "--out", required=True, metavar="OUT", help="The dataset's folder: local, s3:// or msc://."
)
@click.option("--append", is_flag=True, help="Add the rows to the dataset that is at OUT.")
@click.option("--media-root", metavar="DIR", help="Where media paths start.  [default: each source's folder]")
@click.option("--type", "sample_type", type=click.Choice(SAMPLE_TYPES), help="By default, the rows decide.")
@click.option(
    "--column",
    "columns",
    multiple=True,
    callback=_mapping,
    metavar="OURS=YOURS",
    help="Name an unusual column, as in caption=description. May be repeated.",
)
@click.option("--keep", multiple=True, metavar="KEY", help="Store this column with each sample, as its meta.")
@click.option("--ignore", multiple=True, metavar="KEY", help="Leave this key out, whatever it holds.")
@click.option("--skip", multiple=True, metavar="GLOB", help="Leave these files out.")
@click.option(
    "--transform", metavar="MODULE:FUNCTION", help="Rewrite each row: it returns a row, rows or None."
)
@click.option(
    "--named-splits/--no-named-splits",
    default=True,
    help="Whether files and folders named train, validation or test go to those splits.",
)
@click.option(
    "--val",
    type=float,
    metavar="FRACTION",
    help=f"The share of samples for validation.  [default: {DEFAULT_VAL}; with --append, the dataset's]",
)
@click.option("--fps", default=DEFAULT_FPS, help="Frames to take from each second of video.")
@click.option(
    "--max-frames", default=DEFAULT_MAX_FRAMES, help="A longer video gets this many, spread over it."
)
@click.option("--shard-rows", type=int, metavar="N", help="Rows in a shard.  [default: by their media]")
@job_options
def convert(sources: tuple[str, ...], out: str, max_rejects: float, **options: Any) -> None:
    """Turn rows into a dataset that Energon loads.

    A SOURCE is a JSON, JSONL, CSV, TSV, Parquet, Arrow, .xlsx or .txt file, a folder or archive of them or of
    media files, or a glob. It may be local, or an s3://, msc:// or hf://datasets/ URL.
    If the command is stopped, run it again: it does only what is left.
    """
    summary = conversion.convert(sources, out, **options)
    splits = f"{summary.train:,} train and {summary.val:,} val"
    if summary.test:
        splits = f"{summary.train:,} train, {summary.val:,} val and {summary.test:,} test"
    shards = f"{summary.shards:,} shard{'s' * (summary.shards != 1)}"
    added = "added " * options["append"]
    outcome = f"{out}: {added}{splits} samples of the type {summary.sample_type}, in {shards}."
    report(summary, "\n".join([*_remarks(summary, out), outcome]), max_rejects=max_rejects)


def _remarks(summary: ConvertSummary, out: str) -> Iterator[str]:
    if summary.already_added:
        yield f"Sources left out because the dataset has their rows already: {summary.already_added:,}."
    if summary.left_out:
        yield "Keys left out, with the number of rows that had them (--keep KEY stores one):"
        yield from (f"  {rows:>9,}  {name}" for name, rows in summary.left_out.items())
    if summary.never_kept:
        yield f"No row had these keys to keep: {', '.join(summary.never_kept)}."
    if summary.unread_file_count:
        yield f"Files not read: {summary.unread_file_count:,}."
        yield from (f"  {path}" for path in summary.unread_files)
        if summary.unread_file_count > len(summary.unread_files):
            yield f"  and others, which {out}/{UNREAD} lists."
    if summary.pairs:
        yield f"Samples with a rejected answer: {summary.pairs:,}. Plain fine-tuning trains the chosen one."
    if summary.labelled_bad:
        yield f"Samples labelled bad: {summary.labelled_bad:,}. Plain fine-tuning leaves them out."
    if summary.moved_to_train:
        yield f"Val and test samples that train has too, and that went to train: {summary.moved_to_train:,}."
