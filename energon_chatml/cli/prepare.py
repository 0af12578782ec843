from typing import Any

import click

from ..convert import preparation
from ..convert.columns import SAMPLE_TYPES
from ..convert.conversion import DEFAULT_VAL
from . import printable
from .jobs import workers_option

_NAMED_FILES = 20


@click.command(context_settings={"show_default": True})
@click.argument("folder", metavar="DIR")
@click.option("--type", "sample_type", type=click.Choice(SAMPLE_TYPES), help="By default, the parts decide.")
@click.option("--val", default=DEFAULT_VAL, metavar="FRACTION", help="The share of shards for validation.")
@click.option("--overwrite", is_flag=True, help="Replace an existing dataset.yaml and split.yaml.")
@workers_option
def prepare(folder: str, **options: Any) -> None:
    """Index the tar files under DIR, and write the dataset.yaml that reads them."""
    summary = preparation.prepare(folder, **options)
    splits = ", ".join(f"{count:,} {split}" for split, count in summary.samples_by_split.items())
    click.echo(printable(f"Indexed {summary.shards:,} shard{'s' * (summary.shards != 1)}: {splits} samples."))
    for part, count in summary.unread_parts.items():
        click.echo(printable(f"The part {part} isn't read. It occurs {count:,} time{'s' * (count != 1)}."))
    if files := summary.unread_files:
        more = ", and others" * (len(files) > _NAMED_FILES)
        click.echo(printable(f"Files not read: {len(files):,} ({', '.join(files[:_NAMED_FILES])}{more})."))
    if summary.sample_type:
        click.echo(f"Wrote a dataset.yaml for the type {summary.sample_type}.")
    else:
        click.echo("Kept the existing dataset.yaml; --overwrite replaces it.")
