"""Making batches in forked processes, none of which outlives the trainer."""

import gc
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ..encoders.batches import SampleBatch
from ..encoders.transport import forget_ended_workers
from ..errors import UserError

#: Gives the batch with the first number, and then those that are the second number apart.
Batches = Callable[[int, int], Iterator[SampleBatch]]


class Workers:
    """An iterator of the batches from number `first` on. The workers make them in turn, and ahead."""

    def __init__(self, batches: Batches, first: int, count: int) -> None:
        if not count:
            self._batches = batches(first, 1)
            self.close: Callable[[], object] = lambda: None
            return
        loader = DataLoader(
            _Share(batches, first),
            batch_size=None,
            collate_fn=lambda batch: batch,
            num_workers=count,
            multiprocessing_context="fork",
            pin_memory=torch.cuda.is_available(),
            generator=torch.Generator(),  # or starting the workers would draw from the trainer's
        )
        was_collecting = gc.isenabled()
        gc.disable()  # until each worker has frozen what it inherits
        try:
            self._batches = iter(loader)
        finally:
            if was_collecting:
                gc.enable()
        # Collected in one cycle with its queues, torch's iterator would wait 5 s for each worker.
        self.close = weakref.finalize(self, _end_workers, self._batches, os.getpid())

    def __iter__(self) -> "Workers":
        return self

    def __next__(self) -> SampleBatch:
        if isinstance(batch := next(self._batches), UserError):
            raise batch
        return batch


class _Share(IterableDataset[SampleBatch | UserError]):
    def __init__(self, batches: Batches, first: int) -> None:
        self._batches, self._first, self._trainer = batches, first, os.getpid()

    def __iter__(self) -> Iterator[SampleBatch | UserError]:
        # A worker that walked the trainer's objects would copy every page that they are on, 150 MB or more,
        # and one that collected them could free CUDA memory.
        gc.freeze()
        gc.enable()
        threading.Thread(target=self._exit_with_trainer, daemon=True).start()
        worker = get_worker_info()
        assert worker is not None
        return self._reporting(self._batches(self._first + worker.id, worker.num_workers))

    def _reporting(self, batches: Iterator[SampleBatch]) -> Iterator[SampleBatch | UserError]:
        """torch would bury the message of an error that the user can mend under a second traceback."""
        try:
            yield from batches
        except UserError as error:
            yield error

    def _exit_with_trainer(self) -> None:
        """torch notices a killed trainer too, but then waits for ever to send it the last batches."""
        while os.getppid() == self._trainer:
            time.sleep(0.5)
        os._exit(1)


def _end_workers(iterator: Iterator[object], owner: int) -> None:
    if os.getpid() == owner:
        iterator._shutdown_workers()  # type: ignore[attr-defined]
        forget_ended_workers()
