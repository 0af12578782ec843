from typing import Any

import click

from ..convert import conversion
from ..convert.columns import SAMPLE_TYPES
from ..convert.conversion import DEFAULT_VAL
from ..media.video import DEFAULT_FPS, DEFAULT_MAX_FRAMES
from .jobs import job_options, report


def _mapping(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    if odd := next((pair for pair in pairs if "=" not in pair), None):
        raise click.BadParameter(f"{odd!r} must be OURS=YOURS, as in caption=description.")
    return dict(pair.split("=", 1) for pair in pairs)


@click.command(context_settings={"show_default": True})
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@click.option("-o", "--out", required=True, metavar="OUT", help="The dataset's folder.")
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
@click.option("--val", default=DEFAULT_VAL, metavar="FRACTION", help="The share of samples for validation.")
@click.option("--fps", default=DEFAULT_FPS, help="Frames to take from each second of video.")
@click.option(
    "--max-frames", default=DEFAULT_MAX_FRAMES, help="A longer video gets this many, spread over it."
)
@click.option("--shard-rows", type=int, metavar="N", help="Rows in a shard.  [default: by their media]")
@job_options
def convert(sources: tuple[str, ...], out: str, max_rejects: float, **options: Any) -> None:
    """Turn rows into a dataset that Energon loads.

    A SOURCE is a JSON, JSONL, CSV, TSV or Parquet file, a folder of them, a folder of images, or a glob.
    If the command is stopped, run it again: it does only what is left.
    """
    summary = conversion.convert(sources, out, **options)
    outcome = (
        f"{out}: {summary.train:,} train and {summary.val:,} val samples of the type {summary.sample_type}, "
        f"in {summary.shards:,} shard{'s' * (summary.shards != 1)}."
    )
    report(summary, outcome, max_rejects=max_rejects)
