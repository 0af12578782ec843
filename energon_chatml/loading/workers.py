"""Starting and ending a loader's worker processes cheaply."""

import gc
import weakref
from typing import Any

import torch

from ..encoders.transport import forget_ended_workers


def collector_settings(num_workers: int) -> dict[str, Any]:
    """Energon collects garbage every 10 batches, but our samples make no cycles.

    Workers still do now and then, as they inherit a trainer's `gc.disable()`. They are frozen already.
    """
    return {"gc_collect_every_n_steps": 1000 if num_workers else 0, "gc_freeze_at_start": False}


class TidyWorkers:
    """A mixin for Energon's loaders."""

    num_workers: int
    _iterator: Any

    def close(self) -> None:
        """End the workers now, and not when the loader is garbage-collected."""
        _end_workers(self._iterator)

    def _get_iterator(self) -> Any:
        self.pin_memory = torch.cuda.is_available()  # Energon always asks for it, and torch then warns
        loader: Any = super()
        if not self.num_workers:
            return loader._get_iterator()
        # A worker that walked the trainer's objects would copy every page that they are on, 150 MB or more,
        # and one that collected them could free CUDA memory. Frozen before the fork, they are out of reach.
        gc.freeze()
        try:
            iterator = loader._get_iterator()
        finally:
            gc.unfreeze()
        # Collected in one cycle with the loader, the iterator would find its queues closed, and wait 5 s
        # for each worker.
        weakref.finalize(self, _end_workers, iterator)
        return iterator


def _end_workers(iterator: Any) -> None:
    if iterator is not None:
        iterator._shutdown_workers()
        forget_ended_workers()
