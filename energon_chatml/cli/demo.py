import tempfile
from pathlib import Path

import click

from .. import storage


@click.command()
@click.option(
    "-o",
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Keep the files in this new folder.",
)
def demo(out: Path | None) -> None:
    """Draw a small dataset, convert it, and train a tiny model on it. It needs no network."""
    if out is not None and storage.is_remote(out):
        raise click.BadParameter("The demo writes to a local folder only.", param_hint="-o")
    if out is not None and out.exists() and any(out.iterdir()):
        raise click.BadParameter(f"{out} already holds files. Name a new folder.", param_hint="-o")
    from ..demo.tour import tour

    with tempfile.TemporaryDirectory() as scratch:
        tour(out or Path(scratch), click.echo)
    if out is None:
        click.echo("\nTo keep these files and look at them, run `energon-chatml demo -o DIR`.")
    else:
        click.echo(
            f"\nNext: energon-chatml preview {out}/shapes --processor {out}/processor -o {out}/preview.html"
        )
