"""What `energon-chatml plan` says about a run."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..loading.run import RunPlan

_MAX_DEALT_STEPS = 200


def summarize(run: RunPlan, seq_length: int) -> dict[str, Any]:
    """The figures of the whole run, or of the first epoch of an endless one."""
    steps, blend = run.schedule, run.blend
    row_count = steps.plan.rows_in(steps.plan.epochs or 1)
    step_count = -(-row_count // steps.shape.global_batch_size)
    drawn = np.zeros((3, len(blend.members)), np.int64)
    with blend.lengths.mapped():
        for rows in steps.plan.stretches(0, row_count):
            amounts = (rows.sizes["piece"] == 0, rows.sizes["tokens"], rows.sizes["trained_tokens"])
            drawn += np.array(
                [np.bincount(rows.members, one, len(blend.members)) for one in amounts], np.int64
            )
    shares = drawn / drawn.sum(axis=1, keepdims=True).clip(1)
    datasets = [
        {
            "dataset": member.dataset.name,
            **dict(zip(("samples", "tokens", "trained_tokens"), drawn[:, number].tolist(), strict=True)),
            **dict(
                zip(
                    ("sample_share", "token_share", "trained_token_share"),
                    shares[:, number].tolist(),
                    strict=True,
                )
            ),
            "usable_samples": totals.counts.used,
            "changed": totals.counts.changed,
            "skipped": totals.counts.skipped,
        }
        for number, (member, totals) in enumerate(zip(blend.members, blend.totals, strict=True))
    ]
    return {
        "epochs": steps.plan.epochs,
        "steps": step_count,
        "rows": row_count,
        "global_batch_size": steps.shape.global_batch_size,
        "ranks": steps.shape.world_size,
        "fill": int(drawn[1].sum()) / (row_count * seq_length),
        "busy_share": steps.busy_share(range(0, step_count, -(-step_count // _MAX_DEALT_STEPS))),
        "datasets": datasets,
    }


def summary_lines(summary: dict[str, Any]) -> Iterator[str]:
    epochs = summary["epochs"]
    span = "each epoch of an endless run" if epochs is None else f"{epochs} epoch{'s' * (epochs > 1)}"
    yield f"Steps    {summary['steps']:,} of {summary['global_batch_size']:,} rows, for {span}"
    yield f"Rows     {summary['rows']:,}, {summary['fill']:.1%} full"
    ranks = f"{summary['ranks']:,} rank{'s' * (summary['ranks'] > 1)}"
    yield f"Busy     {summary['busy_share']:.1%} on {ranks}, by the cost model"
    width = max(len("Dataset"), *(len(dataset["dataset"]) for dataset in summary["datasets"]))
    headings = f"{'Samples':>20}  {'Tokens':>24}  {'Trained':>7}  {'Seen':>7}  Skipped or changed"
    yield f"\n{'Dataset':<{width}}  {headings}"
    for one in summary["datasets"]:
        counts = ", ".join(
            f"{count:,} {reason}" for reason, count in (one["skipped"] | one["changed"]).items()
        )
        yield (
            f"{one['dataset']:<{width}}  {one['samples']:>13,} {one['sample_share']:>6.1%}  "
            f"{one['tokens']:>17,} {one['token_share']:>6.1%}  {one['trained_token_share']:>7.1%}  "
            f"{one['samples'] / max(one['usable_samples'], 1):>6.2f}x  {counts or 'none'}"
        )


def step_lines(number: int, rows: list[list[dict[str, Any]]]) -> Iterator[str]:
    yield f"\nStep {number:,}"
    for index, row in enumerate(rows):
        yield f"Row {index}: {sum(sample['tokens'] for sample in row):,} tokens"
        for sample in row:
            yield "  {dataset}, key {key}: {tokens:,} tokens, {trained_tokens:,} trained".format_map(sample)
