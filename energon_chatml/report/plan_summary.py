"""What `energon-chatml plan` says about a run."""

from collections.abc import Iterator
from typing import TypedDict

import numpy as np

from ..encoders.batches import PlannedSample
from ..encoders.chat.encoder import ChatMLTaskEncoder
from ..loading.run import RunPlan

_MAX_DEALT_STEPS = 200


class DatasetSummary(TypedDict):
    dataset: str
    samples: int
    tokens: int
    trained_tokens: int
    sample_share: float
    token_share: float
    trained_token_share: float
    usable_samples: int
    changed: dict[str, int]
    skipped: dict[str, int]


class Summary(TypedDict):
    epochs: int | None
    steps: int
    rows: int
    global_batch_size: int
    ranks: int
    #: None for captioned images and audio, whose rows are no token sequences and all cost the same.
    fill: float | None
    busy_share: float | None
    datasets: list[DatasetSummary]


def summarize(run: RunPlan) -> Summary:
    """The figures of the whole run, or of the first epoch of an endless one."""
    steps, encoder = run.schedule, run.blend.encoder
    row_count = steps.plan.rows_in(steps.plan.epochs or 1)
    step_count = -(-row_count // steps.shape.global_batch_size)
    datasets = list(_datasets(run, row_count))
    fill = busy_share = None
    if isinstance(encoder, ChatMLTaskEncoder):
        fill = sum(dataset["tokens"] for dataset in datasets) / (row_count * encoder.geometry.seq_length)
        busy_share = steps.busy_share(range(0, step_count, -(-step_count // _MAX_DEALT_STEPS)))
    return Summary(
        epochs=steps.plan.epochs,
        steps=step_count,
        rows=row_count,
        global_batch_size=steps.shape.global_batch_size,
        ranks=steps.shape.world_size,
        fill=fill,
        busy_share=busy_share,
        datasets=datasets,
    )


def _datasets(run: RunPlan, row_count: int) -> Iterator[DatasetSummary]:
    blend = run.blend
    # For each member, the samples, the tokens and the trained tokens that the run draws from it.
    drawn = np.zeros((len(blend.members), 3), np.int64)
    with blend.lengths.mapped():
        for rows in run.schedule.plan.stretches(0, row_count):
            amounts = (rows.sizes["piece"] == 0, rows.sizes["tokens"], rows.sizes["trained_tokens"])
            for column, amount in enumerate(amounts):
                drawn[:, column] += np.bincount(rows.members, amount, len(drawn)).astype(np.int64)
    shares = drawn / drawn.sum(axis=0).clip(1)
    for number, (member, totals) in enumerate(zip(blend.members, blend.totals, strict=True)):
        samples, tokens, trained_tokens = drawn[number].tolist()
        sample_share, token_share, trained_token_share = shares[number].tolist()
        yield DatasetSummary(
            dataset=member.dataset.name,
            samples=samples,
            tokens=tokens,
            trained_tokens=trained_tokens,
            sample_share=sample_share,
            token_share=token_share,
            trained_token_share=trained_token_share,
            usable_samples=totals.counts.used,
            changed=totals.counts.changed,
            skipped=totals.counts.skipped,
        )


def summary_lines(summary: Summary) -> Iterator[str]:
    epochs = summary["epochs"]
    span = "each epoch of an endless run" if epochs is None else f"{epochs} epoch{'s' * (epochs > 1)}"
    yield f"Steps    {summary['steps']:,} of {summary['global_batch_size']:,} rows, for {span}"
    fill, busy_share = summary["fill"], summary["busy_share"]
    yield f"Rows     {summary['rows']:,}" + ("" if fill is None else f", {fill:.1%} full")
    if busy_share is not None:
        ranks = f"{summary['ranks']:,} rank{'s' * (summary['ranks'] > 1)}"
        yield f"Busy     {busy_share:.1%} on {ranks}, by the cost model"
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


def step_lines(number: int, rows: list[list[PlannedSample]]) -> Iterator[str]:
    yield f"\nStep {number:,}"
    for index, row in enumerate(rows):
        yield f"Row {index}: {sum(sample.tokens for sample in row):,} tokens"
        for sample in row:
            counts = f"{sample.tokens:,} tokens, {sample.trained_tokens:,} trained"
            yield f"  {sample.dataset}, key {sample.key}: {counts}"
