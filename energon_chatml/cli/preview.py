from pathlib import Path

import click

from . import printable


@click.command(context_settings={"show_default": True})
@click.argument("dataset")
@click.option(
    "-o", "--out", required=True, type=click.Path(dir_okay=False, path_type=Path), metavar="PAGE.html"
)
@click.option("--processor", metavar="NAME", help="A Hugging Face name or folder, to show tokens and packs.")
@click.option("--seq-length", type=click.IntRange(min=2), default=4096, metavar="N", help="With --processor.")
@click.option("--split", default="train", metavar="NAME")
@click.option("--key", "keys", multiple=True, metavar="KEY", help="Show this sample. May be repeated.")
@click.option("-n", "--count", type=click.IntRange(1, 1000), default=12, help="Samples to draw at random.")
@click.option("--seed", default=0, help="For that draw.")
def preview(
    dataset: str,
    out: Path,
    processor: str | None,
    seq_length: int,
    split: str,
    keys: tuple[str, ...],
    count: int,
    seed: int,
) -> None:
    """Write one self-contained web page that shows samples of a dataset or metadataset."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise click.BadParameter(
            f"{out} must end in .html, so that no other file is overwritten.", param_hint="-o"
        )
    from ..report import preview as previewing
    from ..report.dry_run import CountingEncoder

    encoder = CountingEncoder(processor, seq_length=seq_length) if processor else None
    page = previewing.preview(dataset, encoder=encoder, split=split, keys=keys, count=count, seed=seed)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(page, encoding="utf-8", errors="replace")
    click.echo(printable(f"Wrote {out}."))
