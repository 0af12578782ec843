"""Our loaders as a Lightning data module. See docs/lightning.md."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypedDict

import torch
import torch.distributed as dist

from .._energon.blends import DataSource
from ..encoders.base import BaseEncoder
from ..encoders.batches import Batch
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


class SavedPosition(TypedDict, total=False):
    """What goes into a checkpoint. It is empty before training, and release 0.1.0 stored only `ranks`."""

    #: The loader's state. Only a loader of format 1 has a different one on each rank.
    ranks: list[dict[str, Any]]
    #: The epoch that the loader held, or None if it was endless.
    epoch: int | None
    #: How many batches of that epoch each rank had taken.
    batches: int


class EnergonDataModule(LightningDataModule):
    """Train, validation and test loaders, with the training loader's state in Lightning's checkpoints.

    `settings` are those of `build_data_loader`. uint8 pixels are finished on the device.
    """

    def __init__(self, path: DataSource, encoder: BaseEncoder, *, batch_size: int, **settings: Any) -> None:
        super().__init__()
        self.encoder = encoder
        self._path, self._settings = path, {"batch_size": batch_size, **settings}
        self._training: _Training | None = None
        self._saved: SavedPosition = {}
        self._is_from_checkpoint = False

    @property
    def step_trained_tokens(self) -> int | None:
        """That attribute of the current training batch. Lightning's copies of a batch can lose attributes."""
        return None if self._training is None else self._training.step_trained_tokens

    def train_dataloader(self) -> "_Training | PlannedLoader":
        self._put_training_away()
        epoch, options = self._epoch_to_load(), {}
        if epoch is not None:
            options = {"epochs": 1, "first_epoch": epoch}
            self.trainer.reload_dataloaders_every_n_epochs = 1  # each epoch has its own plan, and length
        self._training = training = _Training(self._build("train", **options), epoch)
        if self._saved and self._saved.get("epoch") == epoch:
            training.restore(self._saved)
        if self.trainer is None:
            training.has_started = True  # the caller takes the batches, so this module won't see it happen
            return training.loader
        # Lightning knows that a checkpoint ended its epoch only if the next one has no more batches.
        progress = self.trainer.fit_loop.epoch_loop.batch_progress
        if epoch != self._saved.get("epoch") and progress.is_last_batch:
            progress.current.completed = max(progress.current.completed, len(training))
        return training

    def val_dataloader(self) -> PlannedLoader | list[PlannedLoader]:
        try:
            return self._build("val")
        except EmptySplitError:
            return []  # Lightning then trains without validating

    def test_dataloader(self) -> PlannedLoader:
        return self._build("test")

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return self.encoder.to_device(batch, device)

    def state_dict(self) -> SavedPosition:
        return self._saved if self._training is None else self._training.saved()

    def load_state_dict(self, state_dict: SavedPosition) -> None:
        self._put_training_away()
        self._saved, self._is_from_checkpoint = state_dict if state_dict.get("ranks") else {}, True

    def teardown(self, stage: str) -> None:
        if stage == "fit":
            self._put_training_away()  # a further `fit` goes on from here

    def _put_training_away(self) -> None:
        if self._training is None:
            return
        # `estimated_stepping_batches` builds a loader before Lightning has restored its epoch. That loader
        # is never used, and mustn't replace the checkpoint's position.
        if self._training.has_started:
            self._saved, self._is_from_checkpoint = self._training.saved(), False
        self._training.loader.close()
        self._training = None

    def _epoch_to_load(self) -> int | None:
        """A packed run that is counted in epochs has a loader for each. For any other run this gives None."""
        if self.trainer is None or self._settings.keys() & {"epochs", "first_epoch", "start_row"}:
            return None
        is_packed = self._settings.get("pack") or self.encoder.always_packs
        counts_epochs = is_packed and self.trainer.max_steps == -1
        is_new_run = self.trainer.global_step == 0 and not self._is_from_checkpoint
        if is_new_run and (counts_epochs or self._saved.get("epoch") is not None):
            self._saved = {}  # another trainer or `lr_find` left it, and a new run's epochs must be whole
        if self._saved:
            counts_epochs = self._saved.get("epoch") is not None
        if not counts_epochs:
            return None
        self._reopen_stopped_epoch()
        return self.trainer.current_epoch

    def _reopen_stopped_epoch(self) -> None:
        """Lightning would skip the rest of an epoch that `max_time` or `should_stop` ended early."""
        loop = self.trainer.fit_loop
        is_counted_as_done = self._saved.get("epoch") == self.trainer.current_epoch - 1
        if (
            self._is_from_checkpoint
            and is_counted_as_done
            and not loop.epoch_loop.batch_progress.is_last_batch
        ):
            for count in (loop.epoch_progress.current, loop.epoch_progress.total):
                count.processed = count.completed = count.processed - 1
            loop.restarting = True

    def _build(self, split: str, **options: int) -> PlannedLoader:
        settings = {**self._ranks(), **self._settings, **options}
        if split != "train":
            settings = {name: value for name, value in settings.items() if name not in _TRAINING_OPTIONS}
        elif self.trainer is not None:
            group = settings.get("group")
            world_size = settings.get("world_size", 1) if group is None else dist.get_world_size(group)
            step_batches = self.trainer.accumulate_grad_batches * world_size
            settings.setdefault("global_batch_size", step_batches * settings["batch_size"])
        return build_data_loader(self._path, self.encoder, split=split, **settings)

    def _ranks(self) -> dict[str, object]:
        """Under tensor parallelism, only the strategy knows which ranks should get different data."""
        sampler = getattr(self.trainer, "distributed_sampler_kwargs", None)
        if not (sampler and dist.is_initialized()) or {"group", "rank"} & self._settings.keys():
            return {}
        return {
            "rank": sampler["rank"],
            "world_size": sampler["num_replicas"],
            "measure_with": dist.group.WORLD,
        }


class _Training:
    """The training loader as Lightning sees it. It holds the one `epoch`, or is endless."""

    def __init__(self, loader: PlannedLoader, epoch: int | None) -> None:
        self.loader, self._epoch = loader, epoch
        self._batches, self._length = 0, len(loader)
        self.has_started = False
        self.step_trained_tokens: int | None = None

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        for batch in self.loader:
            self._batches += 1
            self.has_started, self.step_trained_tokens = True, batch.step_trained_tokens
            yield batch

    def saved(self) -> SavedPosition:
        states = [state := self.loader.save_state_rank()]
        if state["format"] == 1 and self.loader.world_size > 1:
            states = [state] * dist.get_world_size()
            dist.all_gather_object(states, state)
            states = list({state["settings"]["rank"]: state for state in states}.values())
        return {"ranks": states, "epoch": self._epoch, "batches": self._batches}

    def restore(self, saved: SavedPosition) -> None:
        self.loader.restore_state_rank(saved["ranks"][self.loader.rank % len(saved["ranks"])])
        if self._epoch is not None:
            # Lightning counts on from the batches before the checkpoint, which other ranks may have taken.
            self._batches = saved["batches"]
            self._length = self._batches + (self.loader.batches_left or 0)

    # Without these two, Lightning warns that the loader can't resume. The data module holds its state.

    def state_dict(self) -> dict[str, object]:
        return {}

    def load_state_dict(self, state_dict: dict[str, object]) -> None:
        pass
