"""A loader's settings, and the Energon datasets that follow from them."""

import math
import os
from dataclasses import dataclass
from typing import Any

from megatron.energon import WorkerConfig, get_train_dataset, get_val_dataset, load_dataset
from megatron.energon.errors import reraise_exception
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
            "seq_length": getattr(self.encoder, "capacity", None),
        }

    def _shared_settings(self) -> dict[str, Any]:
        worker_config = WorkerConfig(
            rank=self.ranks.rank,
            world_size=self.ranks.world_size,
            num_workers=self.num_workers,
            data_parallel_group=self.ranks.group,
            seed_offset=self.seed,
            # Our encoders count and skip bad samples. Any other error is a fault that must be seen.
            global_error_handler=reraise_exception,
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
    """The split has no samples, or isn't there."""


def open_factories(path: str | os.PathLike[str], split: str, **settings: Any) -> list[Any]:
    """The factory of a dataset, or of each dataset of a metadataset."""
    alone = WorkerConfig(rank=0, world_size=1, num_workers=0)
    try:
        loaded = load_dataset(os.fspath(path)).get_datasets(
            training=False, split_part=split, worker_config=alone, **settings
        )
    except (EmptyDatasetError, AssertionError, KeyError) as error:
        if not isinstance(error, EmptyDatasetError) and repr(split) not in str(error):
            raise UserError(f"{path} can't be opened: {error}") from error
        raise EmptySplitError(
            f"{path} has no samples in the split {split!r}. Name another, or convert with a larger --val."
        ) from error
    except UserError:
        raise
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise UserError(
            f"{path} can't be opened as a dataset ({error}). "
            "Make one with `energon-chatml convert`, or index existing tars with `energon-chatml prepare`."
        ) from error
    return [entry.dataset for entry in loaded.datasets]
