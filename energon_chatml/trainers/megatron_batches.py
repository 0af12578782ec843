"""What Megatron-LM and Megatron-Bridge share: the iterators that both take as an external data loader."""

import functools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypedDict

import torch.distributed as dist
from megatron.core.num_microbatches_calculator import get_current_running_global_batch_size

from .._energon.blends import DataSource
from ..encoders.batches import Batch
from ..encoders.chat.encoder import ChatMLTaskEncoder
from ..encoders.pretrained import pretrained
from ..errors import UserError
from ..loading import EmptySplitError
from ..loading.loader import build_data_loader
from ..loading.planned import PlannedLoader
from .options import Options, with_decided

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin


class DataRecord(TypedDict):
    """What a checkpoint keeps of the data. The position in it is the trainer's own count of samples."""

    identity: dict[str, str]
    #: How many rows the run had consumed, of other data, before this data began.
    first_row: int


@dataclass(frozen=True)
class LoaderBuilder:
    """Builds this rank's loaders. All ranks must build the same ones, because they measure together."""

    encoder: ChatMLTaskEncoder
    pack: bool
    seed: int
    num_workers: int
    #: These two count only the ranks that get different data.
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
        return build_data_loader(path, self.encoder, **with_decided("loader_options", self.options, decided))


class TrainingBatches(Iterator[Batch]):
    """Endless batches, from the row that the trainer has reached, in steps of its current batch size."""

    #: Bridge then saves a single file, and restores it on any number of ranks.
    is_save_state_rank_independent = True

    def __init__(
        self,
        source: LoaderBuilder,
        path: DataSource,
        micro_batch: int,
        *,
        consumed: int,
        new_data: bool,
        flag: str,
    ) -> None:
        """`new_data` lets changed data start from its beginning, and `flag` is how the user asks for that."""
        global_batch = get_current_running_global_batch_size()
        self.loader = source.loader(path, "train", micro_batch, global_batch, one_pass=False)
        self._rows_in_batch = micro_batch * source.world_size
        self._consumed, self._first_row = consumed, consumed if new_data else 0
        self._is_unchecked = consumed > 0
        self._new_data, self._flag = new_data, flag
        self._rows_in_step = self._rows_left_in_step = 0
        self._batches: Iterator[Batch] = iter(())

    def __next__(self) -> Batch:
        if self._is_unchecked:
            self._is_unchecked = False
            notify(
                "The checkpoint doesn't say which data it was trained on. "
                f"Training goes on from row {self._consumed - self._first_row:,} of this data."
            )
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

    def restore_state(self, saved: object) -> None:
        """Check that the checkpoint was trained on this data.

        `saved` may be another loader's state, or None. Bridge doesn't call this at all if it finds no state.
        """
        if not (isinstance(saved, dict) and saved.keys() == DataRecord.__required_keys__):
            return
        self._is_unchecked = False
        try:
            self.loader.check_identity(saved["identity"])
            self._first_row = saved["first_row"]
        except UserError as error:
            if not self._new_data:
                raise UserError(f"{error} To start this data from its beginning, set {self._flag}.") from None


class EvaluationBatches(Iterator[Batch]):
    """The batches of one evaluation after another, each of which takes `steps` global batches.

    A split that fits in one evaluation comes whole each time, and is followed by fillers, so that every
    sample counts once. A larger one is shuffled, and each evaluation continues where the last one ended.
    """

    def __init__(
        self, source: LoaderBuilder, path: DataSource, split: str, micro_batch: int, global_batch: int
    ) -> None:
        self._source, self._micro_batch, self._global_batch = source, micro_batch, global_batch
        self._build = functools.partial(source.loader, path, split, micro_batch, global_batch)
        self._whole = self._build(one_pass=True)
        self._batches = self._passes(len(self))

    @classmethod
    def unless_empty(
        cls, source: LoaderBuilder, path: DataSource, split: str, micro_batch: int, global_batch: int
    ) -> "EvaluationBatches | None":
        try:
            return cls(source, path, split, micro_batch, global_batch)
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
            shuffled = self._build(one_pass=False)
            shuffled.seek(consumed)
            self._batches = iter(shuffled)

    def _passes(self, steps: int) -> Iterator[Batch]:
        source = self._source
        batches = steps * self._global_batch // (self._micro_batch * source.world_size)
        while True:
            yield from self._whole
            for _ in range(batches - len(self._whole)):
                yield source.encoder.collate([[] for _ in range(self._micro_batch)], packed=source.pack)


def pad_multiple(context_parallel: int, tensor_parallel: int, sequence_parallel: bool) -> int:
    """Context parallelism cuts each sample into 2 · cp chunks, which sequence parallelism cuts again."""
    if context_parallel == 1:
        return 1
    return 2 * context_parallel * (tensor_parallel if sequence_parallel else 1)


def megatron_processor(
    name: str, *, chat_template: str | None, special_tokens: Sequence[str] | None
) -> "ProcessorMixin | PreTrainedTokenizerBase":
    """The processor of that name, with what the trainer's settings change in the trainer's own tokenizer."""
    processor = pretrained(name, "AutoProcessor")
    tokenizer = getattr(processor, "tokenizer", processor)
    if missing := [token for token in special_tokens or () if token not in tokenizer.get_vocab()]:
        raise UserError(
            f"The trainer adds the special tokens {missing}, but {name} lacks them, so the batches would "
            "never hold them. Add them to that tokenizer, save it in a folder, and name the folder instead."
        )
    if chat_template:
        processor.chat_template = tokenizer.chat_template = chat_template
    return processor


def notify(message: str) -> None:
    if dist.get_rank() == 0:
        logging.getLogger("energon_chatml").warning(message)
