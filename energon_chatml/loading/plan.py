"""A loader's settings, and the Energon datasets that follow from them."""

import math
import os
import traceback
from dataclasses import dataclass
from typing import Any

from megatron.energon import WorkerConfig, get_train_dataset, get_val_dataset, load_dataset
from megatron.energon.flavors.webdataset.empty_dataset_error import EmptyDatasetError

from ..errors import UserError
from .ranks import Ranks

# A worker reads runs of samples, from 16 places at once, into its shuffle buffer. Shorter runs shuffle
# better, but each opens files, and a checkpoint lists every run that is left.
_RUNS_FOR_EACH_RANK, _LONGEST_RUN = 512, 32


@dataclass(frozen=True)
class Plan:
    path: str
    split: str
    encoder: Any
    ranks: Ranks
    batch_size: int
    num_workers: int
    seed: int
    one_pass: bool
    packing_buffer_size: int | None
    shuffle_buffer_size: int
    #: The number of samples in each dataset of the blend.
    sizes: tuple[int, ...]

    def training_dataset(self) -> Any:
        run = math.ceil(sum(self.sizes) / (self.ranks.world_size * _RUNS_FOR_EACH_RANK))
        return get_train_dataset(
            self.path,
            **self._shared_settings(),
            shuffle_buffer_size=self.shuffle_buffer_size,
            max_samples_per_sequence=min(run, _LONGEST_RUN),
        )

    def one_pass_dataset(self) -> Any:
        return get_val_dataset(self.path, **self._shared_settings())

    def order_settings(self) -> dict[str, Any]:
        """What a checkpoint is only valid for."""
        return {
            "world_size": self.ranks.world_size,
            "rank": self.ranks.rank,
            "num_workers": self.num_workers,
            "batch_size": self.batch_size,
            "packing_buffer_size": self.packing_buffer_size,
            "dataset_sizes": list(self.sizes),
            "shuffle_buffer_size": self.shuffle_buffer_size,
            "one_pass": self.one_pass,
        }

    def _shared_settings(self) -> dict[str, Any]:
        worker_config = WorkerConfig(
            rank=self.ranks.rank,
            world_size=self.ranks.world_size,
            num_workers=self.num_workers,
            data_parallel_group=self.ranks.group,
            seed_offset=self.seed,
        )
        return {
            "split_part": self.split,
            "worker_config": worker_config,
            "task_encoder": self.encoder,
            "batch_size": self.batch_size,
            "packing_buffer_size": self.packing_buffer_size,
        }


class AllSkippedError(UserError):
    """The split has samples, but none that the encoder can use."""


class EmptySplitError(UserError):
    """The dataset has no samples in the split, or no such split."""


class EmptyMemberError(UserError):
    """A metadataset's split names a dataset that has no samples in it."""


def open_factories(path: str | os.PathLike[str], split: str, **settings: Any) -> list[Any]:
    """The factory of a dataset, or of each dataset of a metadataset."""
    path, alone = os.fspath(path), WorkerConfig(rank=0, world_size=1, num_workers=0)
    try:
        loaded = load_dataset(path).get_datasets(
            training=False, split_part=split, worker_config=alone, **settings
        )
    except UserError:
        raise
    except Exception as error:  # Energon asserts, and passes on whatever its YAML parser raises
        is_empty = isinstance(error, EmptyDatasetError)
        if is_empty and path.endswith(".yaml"):
            # Energon's message doesn't say which dataset it is about, but its last frame knows.
            member = [frame.f_locals.get("path") for frame, _ in traceback.walk_tb(error.__traceback__)][-1]
            raise EmptyMemberError(
                f"{path} lists {member} under {split!r}, where it has no samples. Take it out of that split."
            ) from error
        if is_empty or (isinstance(error, AssertionError | KeyError) and repr(split) in str(error)):
            raise EmptySplitError(
                f"{path} has no samples in the split {split!r}. Name another, or convert with a larger --val."
            ) from error
        raise UserError(
            f"{path} can't be opened as a dataset ({str(error) or type(error).__name__}). Check its YAML, "
            "make one with `energon-chatml convert`, or index existing tars with `energon-chatml prepare`."
        ) from error
    return [entry.dataset for entry in loaded.datasets]


def used_indexes(factory: Any) -> range:
    """The samples of a factory that its metadataset's `subset` leaves."""
    subset = getattr(factory, "subset", None)
    return range(len(factory)) if subset is None else range(*subset.compute_subset(len(factory)))
