"""Rows that can't be used: each is recorded and counted, and the others go on."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from ..errors import DataError
from ..sources import Batch
from .tasks import Task

T = TypeVar("T")


@dataclass(frozen=True)
class RowCounts:
    """`read` is counted as the input is cut up, and always equals `written + rejected + dropped`."""

    read: int
    written: int
    rejected_by_reason: dict[str, int]
    #: Lists each rejected row's file, line, reason and message.
    rejects_path: str
    #: The rows for which the user's transform returned nothing.
    dropped: int = field(default=0, kw_only=True)

    def without_dropped(self, dropped: int) -> "RowCounts":
        """A task counts each row that raised no error as written."""
        return replace(self, written=self.written - dropped, dropped=dropped)

    @property
    def rejected(self) -> int:
        return sum(self.rejected_by_reason.values())

    def first_reject(self) -> str:
        with open(self.rejects_path, encoding="utf-8") as file:
            return "{file}, line {line}: {message}".format_map(json.loads(file.readline()))


class Rows:
    """Goes through one task's rows, and keeps the rejected ones."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.accepted = 0
        self.reasons: Counter[str] = Counter()
        self.rejects: list[bytes] = []

    def map(self, function: Callable[[Any, Batch], T]) -> Iterator[tuple[int, T]]:
        """The number over all sources, and `function(row, batch)`, of each row that raises no DataError."""
        number = self.task.first_row
        for batch in self.task.batches:
            for line, item in batch.items():
                try:
                    result = function(batch.parse(item), batch)
                except DataError as error:
                    self._reject(batch.path, line, error)
                except RecursionError:
                    self._reject(
                        batch.path, line, DataError("malformed_row", "the row is nested too deeply.")
                    )
                else:
                    self.accepted += 1
                    yield number, result
                number += 1

    def _reject(self, path: Path, line: int, error: DataError) -> None:
        self.reasons[error.reason] += 1
        record = {"file": str(path), "line": line, "reason": error.reason, "message": error.message}
        self.rejects.append(f"{json.dumps(record, ensure_ascii=False)}\n".encode(errors="backslashreplace"))
