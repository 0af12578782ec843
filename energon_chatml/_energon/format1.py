"""Going on from a loader checkpoint of format 1, which release 0.1.0 saved.

Its position is the state of Energon 7's workers and buffers, so the run continues on those, in its old order.
"""

import copy
import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from megatron import energon

from .. import storage
from ..encoders.batches import SampleBatch
from ..errors import UserError
from .blends import DataSource
from .names import IS_ENERGON_8

FORMAT = 1


class Format1Run:
    """`settings` are what the new loader was built with, under the names that the checkpoint has."""

    def __init__(
        self,
        state: dict[str, Any],
        path: DataSource,
        split: str,
        encoder: energon.TaskEncoder,
        seed: int,
        settings: dict[str, object],
    ) -> None:
        if IS_ENERGON_8:
            raise UserError(
                "This loader state has format 1, whose position only Energon 7 can read. To finish this run, "
                'run `pip install "megatron-energon<8"`. Or leave the state out and start the data afresh.'
            )
        self._saved = saved = state["settings"]
        for name, value in settings.items():
            if saved.get(name, value) != value:
                raise UserError(
                    f"The loader state was saved by release 0.1.0 with {name}={saved[name]}, but now "
                    f"{name}={value}, which would repeat or skip data. Resume with the same settings."
                )
        logging.getLogger("energon_chatml").warning(
            "The loader state is from release 0.1.0, so this run keeps that release's order, in which short "
            "samples may come more often than long ones. A run that starts afresh is planned."
        )
        self._path, self._split, self._seed = storage.energon_name(path), split, seed
        self._encoder = copy.copy(encoder)
        self._encoder.build_train_datasets = functools.partial(_without_interleaving, encoder)
        self._position = _from_plain(state["position"])
        self._loader: energon.SavableDataLoader | None = None

    def batches(self) -> Iterator[SampleBatch]:
        if self._saved["one_pass"]:
            yield from self._rest_of_pass()
            return
        if self._loader is None:
            self._loader = self._restored_loader()
        yield from self._loader

    def state(self) -> dict[str, Any]:
        position = self._position
        if self._loader is not None:
            position = self._loader.save_state_rank()
            # A worker that is asked while it is still starting answers with no state and a wrong offset.
            for worker, saved in enumerate(position.worker_states if self._saved["num_workers"] else ()):
                if saved.state is None:
                    at_start = self._loader.dataset.get_initial_checkpoint()
                    position.worker_states[worker] = (
                        at_start[worker] if at_start else dataclasses.replace(saved, offset=0)
                    )
        return {"format": FORMAT, "settings": self._saved, "position": _to_plain(position)}

    def close(self) -> None:
        if self._loader is not None:
            self._position = _from_plain(self.state()["position"])
            if self._saved["num_workers"]:
                self._loader._iterator._shutdown_workers()
            self._loader = None

    def _restored_loader(self) -> "energon.SavableDataLoader":
        from megatron.energon.savable_loader import SavableDataLoader

        saved = self._saved
        run = -(-sum(saved["dataset_sizes"]) // (saved["world_size"] * 512))
        dataset = energon.get_train_dataset(
            self._path,
            **self._dataset_settings(saved["rank"], self._encoder),
            shuffle_buffer_size=saved["shuffle_buffer_size"],
            max_samples_per_sequence=min(run, 32),
        )
        # The collector is a layer of the saved state, and release 0.1.0 had one only in workers.
        collecting = {
            "gc_collect_every_n_steps": 1000 if saved["num_workers"] else 0,
            "gc_freeze_at_start": False,
        }
        loader = SavableDataLoader(dataset, checkpoint_every_sec=10, **collecting)
        loader.pin_memory, loader._has_workers = torch.cuda.is_available(), False
        loader.restore_state_rank(self._position)
        if self._position is not None and saved["num_workers"]:
            # Energon forgets the batches that a worker will replay, so an early save would go back in time.
            for worker, state in enumerate(self._position.worker_states):
                loader._worker_sample_counters[worker] += state.offset
        return loader

    def _rest_of_pass(self) -> Iterator[SampleBatch]:
        """A rank that has fewer batches than the others adds fillers, so all ranks' batches are counted."""
        saved, counting = self._saved, copy.copy(self._encoder)
        counting.count, counting.collate = lambda *_: None, lambda *_, **__: None
        counting.decode = lambda item, seed: item
        ranks = range(saved["world_size"]) if saved["world_size"] > 1 else ()
        most = max((sum(1 for _ in self._pass(rank, counting)) for rank in ranks), default=0)
        packed = saved["packing_buffer_size"] is not None
        pairs = itertools.zip_longest(self._pass(saved["rank"], self._encoder), range(most))
        for batch, _ in itertools.islice(pairs, self._position, None):
            self._position += 1
            yield self._encoder.collate([[]] * saved["batch_size"], packed=packed) if batch is None else batch

    def _pass(self, rank: int, encoder: energon.TaskEncoder) -> Iterable[SampleBatch]:
        return energon.get_loader(
            energon.get_val_dataset(self._path, **self._dataset_settings(rank, encoder))
        )

    def _dataset_settings(self, rank: int, encoder: energon.TaskEncoder) -> dict[str, object]:
        saved = self._saved
        config = energon.WorkerConfig(
            rank=rank,
            world_size=saved["world_size"],
            num_workers=saved["num_workers"],
            seed_offset=self._seed,
        )
        shape = {name: saved[name] for name in ("batch_size", "packing_buffer_size")}
        return {"split_part": self._split, "worker_config": config, "task_encoder": encoder, **shape}


def _without_interleaving(encoder: energon.TaskEncoder, **settings: Any) -> energon.SavableDataset:
    """The dataset may have been prepared again since, which must not change what the position means."""
    for entry in settings["datasets"]:
        entry.dataset.is_interleaved = False
    return encoder.build_train_datasets(**settings)


@functools.cache
def _state_types() -> dict[str, type]:
    from megatron.energon import rng, savable_loader, state
    from megatron.energon.flavors.webdataset.sample_loader import SliceState

    saved = ("SavableDataLoaderState", "SavableDatasetCheckpoint", "SavableDatasetState")
    kinds = [
        state.FlexState,
        rng.SystemRngState,
        SliceState,
        *(getattr(savable_loader, name) for name in saved),
    ]
    return {kind.__name__: kind for kind in kinds}


def _to_plain(value: object) -> object:
    if isinstance(value, np.ndarray):
        return {"__array__": value.tolist(), "dtype": value.dtype.name}
    if isinstance(value, list | tuple):
        return type(value)(map(_to_plain, value))
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, dict):
        fields = value
    else:
        return value.item() if isinstance(value, np.generic) else value
    plain = {name: _to_plain(item) for name, item in fields.items()}
    return plain if type(value) is dict else {"__type__": type(value).__name__, **plain}


def _from_plain(value: object) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_from_plain, value))
    if not isinstance(value, dict):
        return value
    if "__array__" in value:
        return np.array(value["__array__"], value["dtype"])
    fields = {name: _from_plain(item) for name, item in value.items() if name != "__type__"}
    return _state_types()[value["__type__"]](**fields) if "__type__" in value else fields
