import json

import click

from ..errors import UserError
from ..jobs.local import available_cores
from . import printable
from .jobs import workers_option


@click.command()
@click.argument("dataset")
@click.option("--processor", metavar="NAME", help="A Hugging Face name or folder, for a dry run of training.")
@click.option("--seq-length", type=click.IntRange(min=2), metavar="N", help="The dry run's sequence length.")
@click.option("--pad-multiple", type=click.IntRange(min=1), default=1, metavar="N", help="As in the encoder.")
@click.option("--split", "splits", multiple=True, metavar="NAME", help="Only this split. May be repeated.")
@click.option(
    "--limit", type=click.IntRange(min=1), metavar="N", help="Only the first N samples of each split."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
@workers_option
def check(
    dataset: str,
    processor: str | None,
    seq_length: int | None,
    pad_multiple: int,
    splits: tuple[str, ...],
    limit: int | None,
    as_json: bool,
    workers: int | None,
) -> None:
    """Read every sample of a dataset or metadataset, and decode all of its media.

    The exit status is 1 if there is any problem. With --processor and --seq-length, it also counts the
    tokens and packs that training would see.
    """
    if (processor is None) != (seq_length is None):
        raise click.UsageError("A dry run needs both --processor and --seq-length.")
    from ..report import check as checking
    from ..report.dry_run import CountingEncoder, dry_run
    from ..report.findings import Problem
    from ..report.terminal import dry_run_lines, finding_lines

    encoder = (
        CountingEncoder(processor, seq_length=seq_length, pad_multiple=pad_multiple) if processor else None
    )
    workers = workers or available_cores()
    findings = checking.check(dataset, splits=splits, limit=limit, workers=workers)
    split = splits[0] if splits else "train"
    run = None
    # A problem with a whole shard or split would stop the loader.
    if encoder and not any(problem.split == split and problem.key is None for problem in findings.problems):
        encoder.limit = limit
        encoder.undecodable = {(problem.dataset, problem.shard, problem.key) for problem in findings.problems}
        run = dry_run(dataset, encoder, split=split, workers=0 if limit else workers)
        if not run.packs:
            message = f"with this processor and --seq-length, every sample is skipped: {run.skipped}."
            findings.problems.append(Problem(dataset, split, None, None, "nothing_to_train", message))
    if as_json:
        click.echo(json.dumps({**findings.as_json(), "dry_run": run and run.as_json()}, indent=2))
    else:
        lines = list(finding_lines(findings))
        if encoder:
            lines += (
                dry_run_lines(run.as_json(), split)
                if run
                else [f"No dry run: the split {split} can't be read."]
            )
        click.echo("\n".join(map(printable, lines if findings.problems else [*lines, "No problems found."])))
    if count := len(findings.problems):
        raise UserError(f"Found {count:,} problem{'s' * (count > 1)}.")
