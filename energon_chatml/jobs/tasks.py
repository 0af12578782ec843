"""Cutting the sources into tasks. The cuts depend on the input alone, never on the number of workers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from ..sources import RowBatch, Source


@dataclass
class Task:
    number: int
    #: How many rows come before this task, over all sources.
    first_row: int
    batches: list[RowBatch] = field(default_factory=list)
    rows: int = 0
    size_bytes: int = 0
    #: The share of all the input that is behind us after this task.
    progress: float = 0.0

    @property
    def place(self) -> str:
        return f"{self.batches[0].path}, from line {self.batches[0].lines[0]}"


def plan_tasks(
    sources: Sequence[Source], *, max_bytes: int, max_rows: Callable[[RowBatch], int] | None = None
) -> Iterator[Task]:
    """`max_rows` is shown the first batch of each source. Small sources share a task."""
    total, behind = sum(source.size for source in sources), 0
    task = Task(number=0, first_row=0)
    for source in sources:
        limit, position = None, 0
        for rest in source.batches():
            limit = limit or (max_rows(rest) if max_rows else 1 << 62)
            step, position = (rest.position - position) / len(rest), rest.position
            while len(rest):
                if task.rows >= limit or task.size_bytes >= max_bytes:
                    yield task
                    task = Task(task.number + 1, task.first_row + task.rows)
                batch, rest = rest.split(limit - task.rows)
                task.batches.append(batch)
                task.rows += len(batch)
                task.size_bytes += batch.size_bytes
                task.progress = (behind + position - step * len(rest)) / total
        behind += source.size
    if task.rows:
        yield task
