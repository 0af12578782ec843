from typing import Any

import click

from .. import storage
from . import printable
from .encoder_options import encoder_from, encoder_options
from .run_options import RunOptions, run_options


@click.command(context_settings={"show_default": True})
@click.argument("dataset")
@click.option("-o", "--out", required=True, type=click.Path(dir_okay=False), metavar="PAGE.html")
@encoder_options
@run_options
@click.option("--key", "keys", multiple=True, metavar="KEY", help="Show this sample. May be repeated.")
@click.option("-n", "--count", type=click.IntRange(1, 1000), default=12, help="Samples to draw at random.")
def preview(dataset: str, out: str, keys: tuple[str, ...], count: int, **options: Any) -> None:
    """Write one self-contained web page that shows samples of a dataset or metadataset.

    With --step, it shows what that step of a run holds, given the run's settings.
    """
    page_path = storage.as_path(out)
    if page_path.suffix.lower() not in (".html", ".htm"):
        raise click.BadParameter(
            f"{out} must end in .html, so that no other file is overwritten.", param_hint="-o"
        )
    from ..report import preview as previewing

    settings = RunOptions.take_from(options)
    encoder = encoder_from(options, default_seq_length=4096)
    if settings.step is None:
        page = previewing.preview(
            dataset, encoder=encoder, split=settings.split, keys=keys, count=count, seed=settings.seed
        )
    else:
        page = previewing.preview_step(dataset, settings.plan(dataset, encoder, workers=None), settings.step)
    page_path.parent.mkdir(parents=True, exist_ok=True)
    storage.write_whole(page_path, page.encode(errors="replace"))
    click.echo(printable(f"Wrote {out}."))
