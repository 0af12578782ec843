import json
from typing import Any

import click

from ..errors import UserError
from ..jobs.local import available_cores
from . import printable
from .encoder_options import encoder_from, encoder_options
from .jobs import workers_option


@click.command()
@click.argument("dataset")
@encoder_options
@click.option("--split", "splits", multiple=True, metavar="NAME", help="Only this split. May be repeated.")
@click.option(
    "--limit", type=click.IntRange(min=1), metavar="N", help="Only the first N samples of each split."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
@workers_option
def check(
    dataset: str,
    splits: tuple[str, ...],
    limit: int | None,
    as_json: bool,
    workers: int | None,
    **encoder_settings: Any,
) -> None:
    """Read every sample of a dataset or metadataset, and decode all of its media.

    The exit status is 1 if there is any problem. With --processor and --seq-length, it also counts the
    tokens and packs that training would see.
    """
    encoder = encoder_from(encoder_settings)
    from ..report import check as checking
    from ..report.dry_run import dry_run
    from ..report.findings import Problem
    from ..report.terminal import dry_run_lines, finding_lines

    workers = workers or available_cores()
    findings = checking.check(dataset, splits=splits, limit=limit, workers=workers)
    split = splits[0] if splits else "train"
    run = None
    # A problem with a whole shard or split would stop the loader.
    if encoder and not any(problem.split == split and problem.key is None for problem in findings.problems):
        undecodable: dict[str, dict[int, str]] = {}
        for (in_split, path, index), reason in findings.unusable.items():
            if in_split == split:
                undecodable.setdefault(path, {})[index] = reason
        try:
            run = dry_run(
                dataset, encoder, split=split, workers=workers, limit=limit, undecodable=undecodable
            )
            problems = [("too_many_skips", message) for message in run.problems]
            if not run.tokens:
                message = (
                    f"with this processor and --seq-length, every sample is skipped: {dict(run.skipped)}."
                )
                problems = [("nothing_to_train", message)]
        except UserError as error:  # it would stop training too
            problems = [("unusable_encoder", str(error))]
        findings.problems += [Problem(dataset, split, None, None, *problem) for problem in problems]
    if as_json:
        click.echo(json.dumps({**findings.as_json(), "dry_run": run and run.as_json()}, indent=2))
    else:
        lines = list(finding_lines(findings))
        if encoder:
            lines += (
                dry_run_lines(run.as_json(), split)
                if run
                else [f"No dry run: the split {split} can't be planned."]
            )
        click.echo("\n".join(map(printable, lines if findings.problems else [*lines, "No problems found."])))
    if count := len(findings.problems):
        raise UserError(f"Found {count:,} problem{'s' * (count > 1)}.")
