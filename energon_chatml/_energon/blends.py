"""Opening a dataset or a blend through Energon, and explaining why one can't be opened."""

import time
import traceback
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from megatron.energon import BaseWebdatasetFactory, SampleDecoder, WorkerConfig, load_dataset
from megatron.energon.epathlib import EPath
from multistorageclient.types import RetryableError

from .. import storage
from ..errors import EmptyMemberError, EmptySplitError, UserError
from .datasets import Dataset
from .names import EmptyDatasetError
from .urls import accept_s3_urls

_ATTEMPTS_TO_OPEN = 3

DatasetPath: TypeAlias = storage.PathName | EPath
#: A dataset, a metadataset, or pairs of either and its weight. With no weights, each comes once an epoch.
DataSource: TypeAlias = DatasetPath | Sequence[tuple[DatasetPath, float | None]]


class Blend(NamedTuple):
    datasets: list[Dataset]
    #: What the weights count, where a recipe says so.
    weight_unit: str = "samples"


def open_blend(source: DataSource, split: str, decoder: SampleDecoder) -> Blend:
    if isinstance(source, list | tuple):
        blend = Blend(
            [dataset for path, weight in source for dataset in _open_weighted(path, weight, split, decoder)]
        )
        if len({dataset.weight is None for dataset in blend.datasets}) != 1:
            raise UserError(f"The datasets are {source}. Give at least one, and weights for all or for none.")
    else:
        blend = _open(source, split, decoder)
    for dataset in blend.datasets:
        if not (dataset.is_joined or isinstance(dataset.factory, BaseWebdatasetFactory)):
            raise UserError(f"{dataset.path} has no tar shards. Run `energon-chatml convert` on it first.")
    _name_apart(blend.datasets)
    return blend


def _open_weighted(
    path: DatasetPath, weight: float | None, split: str, decoder: SampleDecoder
) -> list[Dataset]:
    """A metadataset's members share its weight, by their own weights if they have any."""
    datasets = _open(path, split, decoder).datasets
    if weight is not None:
        total = sum(dataset.weight or 0 for dataset in datasets)
        for dataset in datasets:
            dataset.shares_with = datasets if dataset.weight is None else []
            dataset.weight = float(weight) * (1 if dataset.weight is None else dataset.weight / (total or 1))
    return datasets


def _open(path: DatasetPath, split: str, decoder: SampleDecoder) -> Blend:
    name = storage.energon_name(path)
    try:
        return _load(name, split, decoder)
    except UserError:
        raise
    except Exception as error:  # Energon asserts, and passes on whatever its YAML parser raises
        raise _explained(error, str(path), split) from error


def _load(name: str, split: str, decoder: SampleDecoder) -> Blend:
    """Energon reads several small files, and doesn't try again if the storage refuses to look one up.

    It may also read the list of shards just before an append ends, and the splits just after.
    """
    accept_s3_urls()
    alone = WorkerConfig(rank=0, world_size=1, num_workers=0)

    def load() -> Blend:
        loaded = load_dataset(name).get_datasets(
            training=False, split_part=split, worker_config=alone, decoder=decoder
        )
        datasets = [
            Dataset(entry.dataset, entry.weight, 1 if entry.repetitions is None else entry.repetitions)
            for entry in loaded.datasets
        ]
        return Blend(datasets, getattr(loaded, "blend_weight_unit", "samples"))

    for attempt in range(1, _ATTEMPTS_TO_OPEN):
        try:
            return load()
        except (RetryableError, KeyError) as error:
            time.sleep(attempt if isinstance(error, RetryableError) else 0)
    return load()


def _explained(error: Exception, path: str, split: str) -> UserError | storage.StorageError:
    if isinstance(error, RetryableError):
        return storage.StorageError(f"{path}: every attempt to open it failed ({error}). Try again later.")
    is_empty = isinstance(error, EmptyDatasetError)
    if is_empty and path.endswith((".yaml", ".yml")):
        # Energon's message doesn't say which dataset it is about, but its last frame knows.
        member = [frame.f_locals.get("path") for frame, _ in traceback.walk_tb(error.__traceback__)][-1]
        return EmptyMemberError(
            f"{path} lists {member} under {split!r}, where it has no samples. Take it out of that split."
        )
    if is_empty or (isinstance(error, AssertionError | KeyError) and repr(split) in str(error)):
        return EmptySplitError(
            f"{path} has no samples in the split {split!r}. Name another, or convert with a larger --val."
        )
    return UserError(
        f"{path} can't be opened as a dataset ({str(error) or type(error).__name__}). Check its YAML, "
        "in which Energon allows no line of `---`. Or make a dataset with `energon-chatml convert`, or "
        "index existing tars with `energon-chatml prepare`."
    )


def _name_apart(datasets: list[Dataset]) -> None:
    folders = {str(dataset.path): str(dataset.path).split("/") for dataset in datasets}
    for depth in range(1, max(map(len, folders.values()))):
        uses = Counter("/".join(names[-depth:]) for names in folders.values())
        for dataset in datasets:
            if uses[dataset.name] > 1:
                dataset.name = "/".join(folders[str(dataset.path)][-depth - 1 :])
