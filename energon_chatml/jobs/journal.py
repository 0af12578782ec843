"""What a job has done so far, kept in a folder of its own, so that a rerun skips it."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ..errors import UserError
from ..sources import Source
from .files import whole_file

T = TypeVar("T")


class Receipt(msgspec.Struct):
    """Proof that a task is done, for as long as its files are there."""

    number: int
    read: int
    written: int
    rejected_by_reason: dict[str, int]
    #: Each file's path from the journal's folder, and the size that it has at least.
    files: dict[str, int]


class _Ending(msgspec.Struct):
    files: list[str]
    summary: dict[str, Any]


class Journal:
    """The folder holds job.json, then the tasks' receipts and working files, and at last ending.json."""

    def __init__(self, folder: Path, rejects_path: Path) -> None:
        self.folder = folder
        self.rejects_path = rejects_path

    def task_file(self, number: int, suffix: str) -> Path:
        return self.folder / f"{number:06d}.{suffix}"

    def writing(self, path: Path) -> contextlib.AbstractContextManager[Any]:
        """Like `whole_file`. What a killed writer leaves behind is in the journal, which is swept."""
        return whole_file(path, scratch=self.folder)

    def write(self, path: Path, data: bytes) -> None:
        with self.writing(path) as file:
            file.write(data)

    def sizes(self, paths: Iterable[Path]) -> dict[str, int]:
        return {os.path.relpath(path, self.folder): path.stat().st_size for path in paths}

    def keep(self, receipt: Receipt) -> None:
        self.write(self.task_file(receipt.number, "receipt"), msgspec.json.encode(receipt))

    def receipt(self, number: int) -> Receipt | None:
        receipt = _read(self.task_file(number, "receipt"), Receipt)
        with contextlib.suppress(FileNotFoundError):
            if receipt and all((self.folder / name).stat().st_size >= n for name, n in receipt.files.items()):
                return receipt
        return None

    def end(self, summary: Any, files: Iterable[Path]) -> None:
        """Record the result, with no absolute path, so that the output can be moved or compared."""
        ending = _Ending(list(self.sizes(files)), {**msgspec.to_builtins(summary), "rejects_path": None})
        self.write(self.folder / "ending.json", msgspec.json.encode(ending))
        self._sweep("[0-9]*")

    def summary(self, summary_type: type[T]) -> T | None:
        """What `end` was given, if the job has ended and all its files are still there."""
        ending = _read(self.folder / "ending.json", _Ending)
        if ending is None or not all((self.folder / name).exists() for name in ending.files):
            return None
        self._sweep("[0-9]*")
        return msgspec.convert({**ending.summary, "rejects_path": str(self.rejects_path)}, summary_type)

    @contextlib.contextmanager
    def running(
        self,
        sources: Sequence[Source],
        settings: dict[str, Any],
        *,
        outputs: Callable[[], list[Path]],
        way_out: str,
    ) -> Iterator[None]:
        """Start the job or take it up again. `outputs` lists the existing files that the job could write."""
        job_path = self.folder / "job.json"
        taken = outputs() + [path for path in [self.rejects_path] if path.exists()]
        if taken and not job_path.exists():
            raise UserError(f"{taken[0]} exists, and this job didn't write it, so it stays. {way_out}")
        self.folder.mkdir(parents=True, exist_ok=True)
        inputs = [(os.fsencode(s.path).decode(errors="backslashreplace"), s.stamp) for s in sources]
        job = msgspec.json.decode(msgspec.json.encode({"settings": settings, "sources": inputs}))
        with self._lock():
            earlier = _read(job_path, dict)
            if earlier != job:
                if earlier and (self._holds_work() or outputs()):
                    raise UserError(f"An earlier run wrote here, and {_difference(earlier, job)}. {way_out}")
                self._sweep("[0-9]*", "ending.json")
                self.write(job_path, msgspec.json.encode(job))
            try:
                yield
            finally:
                self._sweep(".*.unfinished")

    def abandon(self) -> None:
        """Forget the tasks done, so that the next run may have other input and settings."""
        self._sweep("[0-9]*")

    def _holds_work(self) -> bool:
        return any(self.folder.glob("*.receipt"))

    def _sweep(self, *patterns: str) -> None:
        for pattern in patterns:
            for path in self.folder.glob(pattern):
                path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        with open(self.folder / "lock", "wb") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:  # some cluster file systems have no locks, and we go on without
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise UserError(f"Another run is writing to {self.folder.parent}. Wait for it.") from None
            self._sweep(".*.unfinished")
            yield


def _read(path: Path, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (FileNotFoundError, msgspec.DecodeError):  # a power cut can leave an empty file
        return None


def _difference(earlier: dict[str, Any], job: dict[str, Any]) -> str:
    for name, value in job["settings"].items():
        if earlier["settings"].get(name) != value:
            return f"its {name} was {earlier['settings'].get(name)!r}, not {value!r}"
    before, now = dict(earlier["sources"]), dict(job["sources"])
    for path in now | before:
        if before.get(path) != now.get(path):
            if path in before and path in now:
                return f"{path} has changed since"
            return f"{path} was {'also' if path in before else 'not'} among its sources"
    return "it had the sources in another order"
