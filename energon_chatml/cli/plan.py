import json
from typing import Any

import click

from . import printable
from .encoder_options import any_encoder_from, encoder_options
from .jobs import workers_option
from .run_options import RunOptions, run_options


@click.command(context_settings={"show_default": True})
@click.argument("dataset")
@encoder_options
@run_options
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
@workers_option
@click.option("--ray", metavar="ADDRESS", help="Measure on this Ray cluster: HOST:PORT or auto.")
def plan(dataset: str, as_json: bool, workers: int | None, ray: str | None, **options: Any) -> None:
    """Measure a dataset or metadataset, and plan a run over it.

    Training with the same encoder settings and cache then starts at once. If this is interrupted, running it
    again goes on from where it was.
    """
    from ..report.plan_summary import step_lines, summarize, summary_lines

    settings = RunOptions.take_from(options)
    run = settings.plan(dataset, any_encoder_from(options), workers=workers, ray=ray)
    summary = summarize(run)
    figures, lines = dict(summary), list(summary_lines(summary))
    if settings.step is not None:
        rows = run.step(settings.step)
        figures["step"] = [[sample._asdict() for sample in row] for row in rows]
        lines += step_lines(settings.step, rows)
    click.echo(json.dumps(figures, indent=2) if as_json else printable("\n".join(lines)))
