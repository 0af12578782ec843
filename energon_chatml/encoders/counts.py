"""Counts by reason that a loader's workers add to, and that the trainer reads."""

import logging
import mmap
import multiprocessing

import msgspec

logger = logging.getLogger("energon_chatml")


class SharedCounts:
    """Lives in shared memory, which the workers inherit because they are forked."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, 8192)
        self._lock = multiprocessing.get_context("fork").Lock()
        self._memory.write(b"{}\n")

    def add(self, reason: str, example: str, number: int = 1) -> None:
        """Count events. The 1st, 10th, 100th and so on of each reason are logged, with `example`."""
        with self._lock:
            counts = self._read()
            counts[reason] = count = counts.get(reason, 0) + number
            self._memory.seek(0)
            self._memory.write(msgspec.json.encode(counts) + b"\n")
        if count == number or len(str(count)) > len(str(count - number)):
            logger.warning("%s (%s so far): %s", reason, f"{count:,}", example)

    def snapshot(self) -> dict[str, int]:
        with self._lock:
            return self._read()

    def _read(self) -> dict[str, int]:
        self._memory.seek(0)
        return msgspec.json.decode(self._memory.readline())

    def __reduce__(self) -> tuple[type["SharedCounts"], tuple[()]]:
        return SharedCounts, ()  # a spawned rank counts for itself
