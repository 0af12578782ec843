"""Rows that can't be used: each is recorded and counted, and the others go on."""

import json
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeVar

import msgspec

from ..errors import DataError
from ..sources import RowBatch
from ..storage import as_path
from .tasks import Task

T = TypeVar("T")
U = TypeVar("U")

_TOO_DEEP = DataError("malformed_row", "the row is nested too deeply.")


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
        with as_path(self.rejects_path).open("rb") as file:
            return "{file}, line {line}: {message}".format_map(json.loads(file.readline()))


class Place(msgspec.Struct):
    """Where a row stands."""

    #: Counted from 0 over all sources.
    number: int
    batch: RowBatch
    line: int


def reject_record(file: str, line: int, error: DataError) -> bytes:
    """A line of the list of rejected rows."""
    record = {"file": file, "line": line, "reason": error.reason, "message": error.message}
    return f"{json.dumps(record, ensure_ascii=False)}\n".encode(errors="backslashreplace")


class TaskRows:
    """Goes through one task's rows, and keeps the rejected ones."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.accepted = 0
        self.reasons: Counter[str] = Counter()
        self.rejects: list[bytes] = []

    def map(self, function: Callable[[object, RowBatch], T]) -> Iterator[tuple[Place, T]]:
        """The place, and `function(row, batch)`, of each row that raises no DataError."""
        return self.map_in_two_steps(function, lambda result: result, ahead=0)

    def map_in_two_steps(
        self, start: Callable[[object, RowBatch], T], finish: Callable[[T], U], *, ahead: int
    ) -> Iterator[tuple[Place, U]]:
        """Like `map`, but `start` runs `ahead` rows before `finish`, so that it can send off requests."""
        for place, begun in self._started(start, ahead):
            try:
                result = begun if isinstance(begun, DataError) else finish(begun)
            except (DataError, RecursionError) as error:
                result = error if isinstance(error, DataError) else _TOO_DEEP
            if isinstance(result, DataError):
                self._reject(place, result)
            else:
                self.accepted += 1
                yield place, result

    def _started(
        self, start: Callable[[object, RowBatch], T], ahead: int
    ) -> Iterator[tuple[Place, T | DataError]]:
        waiting: deque[tuple[Place, T | DataError]] = deque()
        number = self.task.first_row
        for batch in self.task.batches:
            for line, item in batch.items():
                begun: T | DataError
                try:
                    begun = start(batch.parse(item), batch)
                except (DataError, RecursionError) as error:
                    begun = error if isinstance(error, DataError) else _TOO_DEEP
                waiting.append((Place(number, batch, line), begun))
                number += 1
                if len(waiting) > ahead:
                    yield waiting.popleft()
        while waiting:
            yield waiting.popleft()

    def _reject(self, place: Place, error: DataError) -> None:
        self.reasons[error.reason] += 1
        self.rejects.append(reject_record(str(place.batch.path), place.line, error))
