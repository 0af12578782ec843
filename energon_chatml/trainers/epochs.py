"""Epochs for a trainer that counts in them. Each has its own plan, and holds every sample once."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..encoders.batches import Batch
from ..loading.planned import PlannedLoader


@dataclass
class Position:
    """Where a run is in its data. It means the same on any number of ranks."""

    epoch: int = 0
    #: The rows of that epoch that have been trained on.
    row: int = 0
    #: Names the data and the settings, so that a change is noticed on resuming.
    identity: dict[str, str] | None = None


class Epochs:
    """Iterating gives this rank's batches up to the end of an epoch.

    The trainer calls `advance` after each step, since it may have fetched more than it has trained on.
    """

    def __init__(self, build: Callable[..., PlannedLoader], global_batch_size: int, start: Position) -> None:
        """`build` is `build_data_loader` with the trainer's settings. Every rank must use this alike."""
        self._build, self._step_rows = build, global_batch_size
        self.epoch, self.row = start.epoch, start.row
        self._loader = self._loader_of(start.epoch)
        if start.identity is not None:
            self._loader.check_identity(start.identity)

    def __iter__(self) -> Iterator[Batch]:
        self._loader.seek(self.row)
        return iter(self._loader)

    @property
    def position(self) -> Position:
        return Position(self.epoch, self.row, dict(self._loader.identity))

    @property
    def steps_left(self) -> int:
        """The steps that this epoch still has."""
        return self._steps(_rows_of(self._loader) - self.row)

    @property
    def epochs_done(self) -> float:
        return self.epoch + self.row / _rows_of(self._loader)

    def steps_until(self, epochs: float) -> int:
        """The steps from here until `epochs` are done. Packed epochs differ a little, so each is planned."""
        steps, epoch = 0, self.epoch
        while epoch < epochs:
            loader, row = (self._loader, self.row) if epoch == self.epoch else (self._loader_of(epoch), 0)
            steps += self._steps(min(epochs - epoch, 1) * _rows_of(loader) - row)
            epoch += 1
        return steps

    def advance(self) -> None:
        self.row = min(self.row + self._step_rows, _rows_of(self._loader))

    def begin(self, epoch: int) -> None:
        self.close()
        self.epoch, self.row, self._loader = epoch, 0, self._loader_of(epoch)

    def close(self) -> None:
        self._loader.close()

    def _loader_of(self, epoch: int) -> PlannedLoader:
        return self._build(epochs=1, first_epoch=epoch, global_batch_size=self._step_rows)

    def _steps(self, rows: float) -> int:
        return max(math.ceil(rows / self._step_rows), 0)


def _rows_of(loader: PlannedLoader) -> int:
    return loader.plan.rows or 0
