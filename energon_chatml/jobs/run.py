"""Running a job's unfinished tasks, and adding up what became of the rows."""

import contextlib
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial

from tqdm import tqdm

from ..errors import UserError
from ..storage import AnyPath, for_each_file
from .cluster import run_on_ray
from .interrupts import remembering_ctrl_c
from .journal import Journal, Receipt
from .local import available_cores, run_locally
from .rejects import RowCounts, TaskRows
from .tasks import Task

#: Does one task, and returns the files that it wrote. It must be picklable.
Work = Callable[[TaskRows], Iterable[AnyPath]]


def run_tasks(
    work: Work, tasks: Iterable[Task], journal: Journal, *, workers: int | None, ray: str | None
) -> Generator[Receipt, None, None]:
    """Yield every task's receipt, in order, whether from this run or from an earlier one."""
    if workers is not None and workers < 1:
        raise UserError(f"workers is {workers}, but it must be at least 1.")
    ready: dict[int, Receipt] = {}
    progress: dict[int, float] = {}

    def unfinished() -> Iterator[Task]:
        for task in tasks:
            progress[task.number] = task.progress
            if receipt := journal.receipt(task.number):
                ready[task.number] = receipt
            else:
                yield task

    number = rows = 0

    def next_in_order() -> Iterator[Receipt]:
        nonlocal number, rows
        while receipt := ready.pop(number, None):
            rows += receipt.read
            bar.set_postfix_str(f"{rows:,} rows", refresh=False)
            bar.update(progress.pop(number) - bar.n)
            number += 1
            yield receipt

    perform = partial(_perform, work, journal)
    if ray is None:
        results = run_locally(perform, unfinished(), workers or available_cores())
    else:
        results = run_on_ray(perform, unfinished(), workers, ray)
    look = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    with (
        remembering_ctrl_c() as stop_if_pressed,
        tqdm(total=1, bar_format=look, disable=None, leave=False) as bar,
        contextlib.closing(results),
    ):
        for receipt in results:
            stop_if_pressed()
            journal.keep(receipt)
            ready[receipt.number] = receipt
            yield from next_in_order()
        yield from next_in_order()


def count_rows(receipts: Sequence[Receipt], journal: Journal) -> RowCounts:
    """Gather the rejects into one file. If no row was written, raise and forget the job."""
    reasons: Counter[str] = Counter()
    for receipt in receipts:
        reasons.update(receipt.rejected_by_reason)
    lists = [journal.task_file(r.number, "rejects") for r in receipts if r.rejected_by_reason]
    with journal.writing(journal.rejects_path) as file:
        file.writelines(for_each_file(lambda path: path.read_bytes(), lists))
    read, written = sum(r.read for r in receipts), sum(r.written for r in receipts)
    counts = RowCounts(read, written, dict(reasons.most_common()), str(journal.rejects_path))
    if not written:
        journal.abandon()
        if not read:
            raise UserError("The sources hold no rows. Check that these are the right files.")
        raise UserError(
            f"None of the {read:,} rows could be used; {journal.rejects_path} lists them. The first:\n"
            f"{counts.first_reject()}"
        )
    return counts


def _perform(work: Work, journal: Journal, task: Task) -> Receipt:
    if not journal.folder.is_dir():
        raise UserError(
            f"A worker can't see {journal.folder.parent}. Write to a file system that all nodes share, or to "
            "a bucket for which they all have the endpoint and credentials."
        )
    rows = TaskRows(task)
    files = list(work(rows))
    if rows.rejects:
        files.append(journal.task_file(task.number, "rejects"))
        journal.write(files[-1], b"".join(rows.rejects))
    assert task.rows == rows.accepted + len(rows.rejects)
    return Receipt(task.number, task.rows, rows.accepted, dict(rows.reasons), journal.sizes(files))
