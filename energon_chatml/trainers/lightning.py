"""Our loaders as a Lightning data module. See docs/lightning.md."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from .._energon.datasets import DataSource
from ..encoders.base import BaseEncoder
from ..errors import import_extra
from ..loading import EmptySplitError
from ..loading.loader import build_data_loader
from ..loading.planned import PlannedLoader

if TYPE_CHECKING:
    from lightning import LightningDataModule
else:
    LightningDataModule = import_extra(
        "lightning", package="lightning", extra="lightning"
    ).LightningDataModule

_TRAINING_OPTIONS = ("global_batch_size", "epochs", "first_epoch", "start_row")


class EnergonDataModule(LightningDataModule):
    """Train, validation and test loaders, with the training loader's state in Lightning's checkpoints.

    `settings` are those of `build_data_loader`. uint8 pixels are finished on the device.
    """

    def __init__(self, path: DataSource, encoder: BaseEncoder, *, batch_size: int, **settings: Any) -> None:
        super().__init__()
        self.encoder = encoder
        self._path, self._settings = path, {"batch_size": batch_size, **settings}
        self._training: _Training | None = None
        self._saved: dict[str, Any] = {}

    def train_dataloader(self) -> "_Training | PlannedLoader":
        self._put_training_away()
        saved, options = self._saved, {}
        epoch = self.trainer.current_epoch if self._has_hard_epochs() else None
        if epoch is not None:
            options = {"epochs": 1, "first_epoch": epoch}
            self.trainer.reload_dataloaders_every_n_epochs = 1  # each epoch has its own plan, and length
        loader = self._build("train", **options)
        self._training = training = _Training(loader, epoch)
        if saved and saved.get("epoch") == epoch:
            training.restore(saved["ranks"][loader.rank % len(saved["ranks"])], saved.get("batches", 0))
        if self.trainer is None:
            return loader
        # Lightning knows that a checkpoint ended its epoch only if the next one has no more batches.
        progress = self.trainer.fit_loop.epoch_loop.batch_progress
        if epoch != saved.get("epoch") and progress.is_last_batch:
            progress.current.completed = max(progress.current.completed, len(training))
        return training

    def val_dataloader(self) -> PlannedLoader | list[PlannedLoader]:
        try:
            return self._build("val")
        except EmptySplitError:
            return []  # Lightning then trains without validating

    def test_dataloader(self) -> PlannedLoader:
        return self._build("test")

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        return self.encoder.to_device(batch, device)

    def state_dict(self) -> dict[str, Any]:
        return self._saved if self._training is None else self._training.saved()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._put_training_away()
        self._saved = state_dict if state_dict.get("ranks") else {}

    def teardown(self, stage: str) -> None:
        if stage == "fit":
            self._put_training_away()  # a further `fit` goes on from here

    def _put_training_away(self) -> None:
        if self._training is not None:
            self._saved = self._training.saved()
            self._training.loader.close()
        self._training = None

    def _has_hard_epochs(self) -> bool:
        """A packed run that is counted in epochs has each sample once in each. Others never get a filler."""
        if self.trainer is None or self._settings.keys() & {"epochs", "first_epoch", "start_row"}:
            return False
        if self._saved:
            return self._saved.get("epoch") is not None
        return (self._settings.get("pack") or self.encoder.always_packs) and self.trainer.max_steps == -1

    def _build(self, split: str, **options: Any) -> PlannedLoader:
        found: dict[str, Any] = {}
        # Under tensor parallelism, only the strategy knows which ranks should get different data.
        sampler = getattr(self.trainer, "distributed_sampler_kwargs", None) or {}
        if sampler and dist.is_initialized() and not {"group", "rank"} & self._settings.keys():
            found.update(
                rank=sampler["rank"], world_size=sampler["num_replicas"], measure_with=dist.group.WORLD
            )
        settings = {**found, **self._settings, **options}
        if split != "train":
            settings = {name: value for name, value in settings.items() if name not in _TRAINING_OPTIONS}
        elif self.trainer is not None and "group" not in settings:
            batches = self.trainer.accumulate_grad_batches * settings.get("world_size", 1)
            settings.setdefault("global_batch_size", batches * settings["batch_size"])
        return build_data_loader(self._path, self.encoder, split=split, **settings)


class _Training:
    """The training loader as Lightning sees it. It holds the one `epoch`, or is endless."""

    def __init__(self, loader: PlannedLoader, epoch: int | None) -> None:
        self.loader, self._epoch = loader, epoch
        self._batches, self._length = 0, len(loader)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        for batch in self.loader:
            self._batches += 1
            yield batch

    def saved(self) -> dict[str, Any]:
        states = [state := self.loader.save_state_rank()]
        if state["format"] == 1 and self.loader.world_size > 1:  # only there does each rank have its own
            states = [state] * dist.get_world_size()
            dist.all_gather_object(states, state)
            states = list({state["settings"]["rank"]: state for state in states}.values())
        return {"ranks": states, "epoch": self._epoch, "batches": self._batches}

    def restore(self, state: dict[str, Any], batches: int) -> None:
        self.loader.restore_state_rank(state)
        if self._epoch is not None:
            # Lightning counts on from the batches before the checkpoint, which other ranks may have taken.
            self._batches, self._length = batches, batches + (self.loader.batches_left or 0)

    # Without these two, Lightning warns that the loader can't resume. The data module holds its state.

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
