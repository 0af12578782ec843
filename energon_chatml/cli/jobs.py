"""The options and the report that `convert` and `tokenize` share."""

import contextlib
from collections.abc import Callable

import click

from ..errors import UserError
from ..jobs.rejects import RowCounts
from . import printable

workers_option = click.option(
    "--workers", type=click.IntRange(min=1), metavar="N", help="Processes to use.  [default: every core]"
)


def job_options(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option(
        "--max-rejects",
        type=click.FloatRange(0, 1),
        default=0.05,
        show_default=True,
        metavar="FRACTION",
        help="Exit with an error if a larger share of the rows is rejected.",
    )(command)
    command = click.option("--ray", metavar="ADDRESS", help="Run on this Ray cluster: HOST:PORT or auto.")(
        command
    )
    return workers_option(command)


def report(counts: RowCounts, outcome: str, *, max_rejects: float) -> None:
    dropped = f", {counts.dropped:,} dropped by the transform" if counts.dropped else ""
    lines = [f"Read {counts.read:,} rows: {counts.written:,} written, {counts.rejected:,} rejected{dropped}."]
    lines += [f"  {count:>9,}  {reason}" for reason, count in counts.rejected_by_reason.items()]
    if counts.rejected:
        with contextlib.suppress(FileNotFoundError):  # the user may have deleted the list since
            lines.append(f"They are listed in {counts.rejects_path}. The first:\n  {counts.first_reject()}")
    click.echo(printable("\n".join([*lines, outcome])))
    if counts.rejected > max_rejects * counts.read:
        raise UserError(
            f"{counts.rejected / counts.read:.1%} of the rows were rejected, which is more than "
            f"{max_rejects:.1%}. The good rows were written. Mend the others, or raise --max-rejects."
        )
