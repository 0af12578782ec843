"""What a job has done so far, kept in a folder of its own, so that a rerun skips it."""

import contextlib
import fnmatch
import functools
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import BinaryIO, TypeVar

import msgspec

from .. import storage
from ..errors import UserError
from ..sources import Source
from ..storage import AnyPath
from .locks import lock_at

T = TypeVar("T")


class Receipt(msgspec.Struct):
    """Proof that a task is done, for as long as its files are there."""

    number: int
    read: int
    written: int
    rejected_by_reason: dict[str, int]
    #: Each file's path from the journal's folder, and the size that it has at least.
    files: dict[str, int]


class Job(msgspec.Struct):
    settings: dict[str, object]
    #: The name and the stamp of each.
    sources: list[tuple[str, str]]


class _Ending(msgspec.Struct):
    files: list[str]
    summary: dict[str, object]


class Journal:
    """The folder holds job.json, then the tasks' receipts and working files, and at last ending.json.

    It may be on a file system or in a bucket.
    """

    def __init__(self, folder: AnyPath, rejects_path: AnyPath, *, lock_path: AnyPath | None = None) -> None:
        self.folder = folder
        self.rejects_path = rejects_path
        self._lock = lock_at(lock_path or folder / "lock")

    def task_file(self, number: int, suffix: str) -> AnyPath:
        return self.folder / f"{number:06d}.{suffix}"

    @contextlib.contextmanager
    def writing(self, path: AnyPath) -> Iterator[BinaryIO]:
        """Like `whole_file`. What a killed writer leaves behind is in the journal, which is swept."""
        with storage.whole_file(path, scratch=self.folder) as file:
            yield file
            self._lock.confirm()

    def write(self, path: AnyPath, data: bytes) -> None:
        with self.writing(path) as file:
            file.write(data)

    def sizes(self, paths: Iterable[AnyPath]) -> dict[str, int]:
        paths = list(paths)
        found = storage.for_each_file(storage.file_info, paths)
        return {self._name(path): info.size for path, info in zip(paths, found, strict=True)}

    def keep(self, receipt: Receipt) -> None:
        self.write(self.task_file(receipt.number, "receipt"), msgspec.json.encode(receipt))

    def receipt(self, number: int) -> Receipt | None:
        """The receipt of a task that an earlier run finished."""
        return self._earlier_receipts.get(number)

    def job(self) -> Job | None:
        """The job that was begun here."""
        return _read(self.folder / "job.json", Job)

    def has_ended(self) -> bool:
        return _read(self.folder / "ending.json", _Ending) is not None

    def end(self, summary: object, files: Iterable[AnyPath]) -> None:
        """Record the result, with no absolute path, so that the output can be moved or compared."""
        ending = _Ending(list(map(self._name, files)), {**msgspec.to_builtins(summary), "rejects_path": None})
        self.write(self.folder / "ending.json", msgspec.json.encode(ending))
        self._sweep("[0-9]*")

    def summary(self, summary_type: type[T]) -> T | None:
        """What `end` was given, if the job has ended and all its files are still there."""
        ending = _read(self.folder / "ending.json", _Ending)
        if ending is None or not self._file_check()(dict.fromkeys(ending.files, 0)):
            return None
        self._sweep("[0-9]*")
        return msgspec.convert({**ending.summary, "rejects_path": str(self.rejects_path)}, summary_type)

    @contextlib.contextmanager
    def running(
        self,
        sources: Sequence[Source],
        settings: Mapping[str, object],
        *,
        outputs: Callable[[], Sequence[AnyPath]],
        way_out: str,
    ) -> Iterator[None]:
        """Start the job or take it up again. `outputs` lists the existing files that the job could write."""
        job_path = self.folder / "job.json"
        taken = [*outputs(), *(path for path in [self.rejects_path] if path.is_file())]
        if taken and not job_path.is_file():
            raise UserError(f"{taken[0]} exists, and this job didn't write it, so it stays. {way_out}")
        self.folder.mkdir(parents=True, exist_ok=True)
        job = _describe(sources, settings)

        def refusal(earlier: Job) -> UserError:
            return UserError(f"An earlier run wrote here, and {_difference(earlier, job)}. {way_out}")

        if self._lock.may_be_in_use() and (earlier := self.job()) and earlier != job:
            raise refusal(earlier)
        with self._lock.held():
            self._sweep(".*.unfinished")
            if (earlier := self.job()) != job:
                if earlier and (self._matching("*.receipt") or outputs()):
                    raise refusal(earlier)
                self._sweep("[0-9]*", "ending.json")
                self.write(job_path, msgspec.json.encode(job))
            try:
                yield
            finally:
                if not isinstance(self.folder, storage.RemotePath):  # a bucket holds only whole files
                    self._sweep(".*.unfinished")

    def tidy(self) -> None:
        """Delete the working files that a job left because it was killed just after its end."""
        storage.delete_all(self._matching("[0-9]*"))

    def abandon(self) -> None:
        """Forget the tasks done, so that the next run may have other input and settings."""
        self._sweep("[0-9]*")

    @functools.cached_property
    def _earlier_receipts(self) -> dict[int, Receipt]:
        are_there = self._file_check()
        receipts = storage.for_each_file(lambda path: _read(path, Receipt), self._matching("*.receipt"))
        return {receipt.number: receipt for receipt in receipts if receipt and are_there(receipt.files)}

    def _file_check(self) -> Callable[[Mapping[str, int]], bool]:
        """Tells whether files have at least the given sizes. Each folder is listed once for all of them."""
        listing = functools.cache(lambda folder: storage.list_files(self.folder / folder))

        def size_of(name: str) -> int:
            info = listing(posixpath.dirname(name)).get(posixpath.basename(name))
            return info.size if info else -1

        return lambda files: all(size_of(name) >= size for name, size in files.items())

    def _name(self, path: AnyPath) -> str:
        return os.path.relpath(f"/{path}", f"/{self.folder}")

    def _matching(self, *patterns: str) -> list[AnyPath]:
        names = storage.list_files(self.folder)
        return [self.folder / name for pattern in patterns for name in fnmatch.filter(names, pattern)]

    def _sweep(self, *patterns: str) -> None:
        if paths := self._matching(*patterns):
            self._lock.confirm()
            storage.delete_all(paths)


def _read(path: AnyPath, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (FileNotFoundError, msgspec.DecodeError):  # a power cut can leave an empty file
        return None


def _describe(sources: Sequence[Source], settings: Mapping[str, object]) -> Job:
    """The job as it would be read back from job.json."""
    inputs = [(source.name, source.stamp) for source in sources]
    return msgspec.json.decode(msgspec.json.encode(Job(dict(settings), inputs)), type=Job)


def _difference(earlier: Job, job: Job) -> str:
    for name, value in job.settings.items():
        if earlier.settings.get(name) != value:
            return f"its {name} was {earlier.settings.get(name)!r}, not {value!r}"
    before, now = dict(earlier.sources), dict(job.sources)
    for path in now | before:
        if before.get(path) != now.get(path):
            if path in before and path in now:
                return f"{path} has changed since"
            return f"{path} was {'also' if path in before else 'not'} among its sources"
    return "it had the sources in another order"
