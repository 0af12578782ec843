"""Keeping two runs from writing to one place at the same time."""

import contextlib
import errno
import fcntl
import uuid
from collections.abc import Iterator
from pathlib import Path

from ..errors import UserError
from ..storage import AnyPath, RemotePath, write_whole


class FileLock:
    """On a file system, a second run is turned away for as long as the first one lives."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def may_be_in_use(self) -> bool:
        """Whether `held` could succeed although another run is alive."""
        return False

    def confirm(self) -> None:
        """Nobody can take this lock from us."""

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with open(self.path, "wb") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:  # some cluster file systems have no locks, and we go on without
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    place = self.path.parent.parent
                    raise UserError(f"Another run is writing to {place}. Wait for it.") from None
            yield


class BucketLock:
    """A bucket can't tell a live run from a killed one, so the newer run takes over and the older one stops.

    The lock is an object that holds the newest run's token. Every write first confirms that it is still ours.
    """

    def __init__(self, path: RemotePath) -> None:
        self.path = path
        self._token = uuid.uuid4().hex.encode()

    def may_be_in_use(self) -> bool:
        return bool(self._holder())

    def confirm(self) -> None:
        if self._holder() != self._token:
            raise UserError(f"Another run has taken over writing to {self.path.parent.parent}. Wait for it.")

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        write_whole(self.path, self._token)
        try:
            yield
        finally:
            with contextlib.suppress(OSError, UserError):  # a token that stays does no harm to a rerun
                self.confirm()
                write_whole(self.path, b"")

    def _holder(self) -> bytes:
        try:
            return self.path.read_bytes()
        except FileNotFoundError:
            return b""


def lock_at(path: AnyPath) -> FileLock | BucketLock:
    return FileLock(path) if isinstance(path, Path) else BucketLock(path)
