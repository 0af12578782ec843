"""The iterators that Megatron-LM and Megatron-Bridge both take as an external data loader."""

import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypedDict

import torch.distributed as dist
from megatron.core.num_microbatches_calculator import get_current_running_global_batch_size

from .._energon.datasets import DataSource
from ..encoders.batches import Batch
from ..encoders.chat.encoder import ChatMLTaskEncoder
from ..errors import UserError
from ..loading import EmptySplitError
from ..loading.loader import build_data_loader
from ..loading.planned import PlannedLoader
from .encoding import Options, merged


class DataRecord(TypedDict):
    """What a checkpoint keeps of the data. The position in it is the trainer's own count of samples."""

    identity: dict[str, str]
    #: How many rows the run had consumed, of other data, before this data began.
    first_row: int


@dataclass(frozen=True)
class Source:
    """Builds this rank's loaders. All ranks must build the same ones, because they measure together."""

    encoder: ChatMLTaskEncoder
    pack: bool
    seed: int
    num_workers: int
    #: Among the ranks that get different data.
    rank: int
    world_size: int
    options: Options

    def loader(
        self, path: DataSource, split: str, micro_batch: int, global_batch: int, *, one_pass: bool
    ) -> PlannedLoader:
        decided = {
            "split": split,
            "one_pass": one_pass,
            "epochs": None,
            "start_row": 0,
            "batch_size": micro_batch,
            "global_batch_size": global_batch,
            "pack": self.pack,
            "seed": self.seed,
            "num_workers": self.num_workers,
            "rank": self.rank,
            "world_size": self.world_size,
            "measure_with": dist.group.WORLD,
        }
        return build_data_loader(path, self.encoder, **merged("loader_options", self.options, decided))


class TrainingBatches(Iterator[Batch]):
    """Endless batches, from the row that the trainer has reached, in steps of its current batch size."""

    #: Bridge then saves a single file, and restores it on any number of ranks.
    is_save_state_rank_independent = True

    def __init__(
        self, source: Source, path: DataSource, micro_batch: int, *, consumed: int, new_data: bool, flag: str
    ) -> None:
        """`new_data` lets changed data start from its beginning, and `flag` is how the user asks for that."""
        global_batch = get_current_running_global_batch_size()
        self.loader = source.loader(path, "train", micro_batch, global_batch, one_pass=False)
        self._rows_in_batch = micro_batch * source.world_size
        self._consumed, self._first_row = consumed, 0
        self._new_data, self._flag = new_data, flag
        self._rows_in_step = self._rows_left_in_step = 0
        self._batches: Iterator[Batch] = iter(())

    def __next__(self) -> Batch:
        if not self._rows_left_in_step:
            self._rows_left_in_step = rows = get_current_running_global_batch_size()
            if rows != self._rows_in_step:  # at the start, and whenever the batch size ramps up
                self.loader.seek(self._consumed - self._first_row, rows)
                self._rows_in_step, self._batches = rows, iter(self.loader)
        self._rows_left_in_step -= self._rows_in_batch
        self._consumed += self._rows_in_batch
        return next(self._batches)

    def save_state(self) -> DataRecord:
        return {"identity": dict(self.loader.identity), "first_row": self._first_row}

    def restore_state(self, saved: Any) -> None:
        """Check that the checkpoint was trained on this data. `saved` may be another loader's, or None."""
        if not (isinstance(saved, dict) and saved.keys() == DataRecord.__required_keys__):
            self._first_row = self._consumed if self._new_data else 0
            notify(
                "The checkpoint doesn't say which data it was trained on. "
                f"Training goes on from row {self._consumed - self._first_row:,} of this data."
            )
            return
        try:
            self.loader.check_identity(saved["identity"])
            self._first_row = saved["first_row"]
        except UserError as error:
            if not self._new_data:
                raise UserError(f"{error} To start this data from its beginning, set {self._flag}.") from None
            self._first_row = self._consumed


class EvaluationBatches(Iterator[Batch]):
    """The batches of one evaluation after another, each of which takes `steps` global batches.

    A split that fits in one evaluation comes whole each time, and is followed by fillers, so that every
    sample counts once. A larger one is shuffled, and each evaluation continues where the last one ended.
    """

    def __init__(
        self, source: Source, path: DataSource, split: str, micro_batch: int, global_batch: int
    ) -> None:
        self._source, self._where = source, (path, split, micro_batch, global_batch)
        self._whole = source.loader(*self._where, one_pass=True)
        self._batches = self._passes(len(self))

    @classmethod
    def unless_empty(cls, *arguments: Any) -> "EvaluationBatches | None":
        try:
            return cls(*arguments)
        except EmptySplitError:
            return None

    def __len__(self) -> int:
        """The steps of the whole split, which is what Megatron's full validation asks for."""
        return self._whole.steps or 0

    def __next__(self) -> Batch:
        return next(self._batches)

    def limit(self, steps: int, consumed: int) -> None:
        """Make each evaluation `steps` long. Earlier ones have `consumed` rows."""
        if steps >= len(self):
            self._batches = self._passes(steps)
        else:
            shuffled = self._source.loader(*self._where, one_pass=False)
            shuffled.seek(consumed)
            self._batches = itertools.chain.from_iterable([shuffled])

    def _passes(self, steps: int) -> Iterator[Batch]:
        _, _, micro_batch, global_batch = self._where
        fillers = steps * global_batch // (micro_batch * self._source.world_size) - len(self._whole)
        while True:
            yield from self._whole
            for _ in range(fillers):
                yield self._source.encoder.collate([[] for _ in range(micro_batch)], packed=self._source.pack)


def pad_multiple(context_parallel: int, tensor_parallel: int, sequence_parallel: bool) -> int:
    """Context parallelism cuts each sample into 2 · cp chunks, which sequence parallelism cuts again."""
    return (
        1 if context_parallel == 1 else 2 * context_parallel * (tensor_parallel if sequence_parallel else 1)
    )


def refuse(faults: dict[str, bool]) -> None:
    """Raise one error with every message whose fault is present, so that one restart mends them all."""
    if found := [message for message, is_present in faults.items() if is_present]:
        raise UserError("\n- ".join(["These settings would hang or train wrongly on this data:", *found]))


def notify(message: str) -> None:
    if dist.get_rank() == 0:
        logging.getLogger("energon_chatml").warning(message)
