"""Our loaders as a Lightning data module."""

import os
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from ..encoders.base import BaseEncoder
from ..errors import import_extra
from ..loading.loader import TrainingLoader, build_data_loader
from ..loading.plan import EmptySplitError

if TYPE_CHECKING:
    from lightning import LightningDataModule
else:
    LightningDataModule = import_extra(
        "lightning", package="lightning", extra="lightning"
    ).LightningDataModule


class EnergonDataModule(LightningDataModule):
    """Train, validation and test loaders, with the training loader's state in Lightning's checkpoints.

    `settings` are those of `build_data_loader`. uint8 pixels are finished on the device.
    """

    def __init__(
        self, path: str | os.PathLike[str], encoder: BaseEncoder, *, batch_size: int, **settings: Any
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self._path, self._settings = path, {"batch_size": batch_size, **settings}
        self._train_loader: Any = None
        self._saved_states: list[Any] | None = None

    def train_dataloader(self) -> TrainingLoader:
        if self._train_loader is None:
            self._train_loader = loader = self._build("train")
            if (states := self._saved_states) is not None:
                # With another number of ranks any state will do: restoring it raises, and says why.
                loader.restore_state_rank(states[loader.worker_config.rank % len(states)])
        return self._train_loader

    def val_dataloader(self) -> Any:
        try:
            return self._build("val")
        except EmptySplitError:
            return []  # Lightning then trains without validating

    def test_dataloader(self) -> Any:
        return self._build("test")

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        return self.encoder.to_device(batch, device)

    def state_dict(self) -> dict[str, Any]:
        """Lightning calls this on every rank but writes rank 0's, so the ranks' states are gathered."""
        if (loader := self._train_loader) is None:
            return {"ranks": self._saved_states}
        states, config = [loader.save_state_rank()], loader.worker_config
        if config.world_size > 1:
            own, states = states[0], [None] * dist.get_world_size(config.data_parallel_group)
            dist.all_gather_object(states, own, config.data_parallel_group)
        return {"ranks": list({state["settings"]["rank"]: state for state in states}.values())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._close_train_loader()
        self._saved_states = state_dict["ranks"]

    def teardown(self, stage: str) -> None:
        if stage == "fit":
            self.load_state_dict(self.state_dict())  # ends the workers; a further `fit` goes on from here

    def _close_train_loader(self) -> None:
        if self._train_loader is not None:
            self._train_loader.close()
        self._train_loader = None

    def _build(self, split: str) -> Any:
        # Under tensor parallelism, only the strategy knows which ranks should get different data.
        sampler = getattr(self.trainer, "distributed_sampler_kwargs", None) or {}
        settings = dict(self._settings)
        if sampler and dist.is_initialized() and sampler["num_replicas"] != dist.get_world_size():
            settings = {"rank": sampler["rank"], "world_size": sampler["num_replicas"], **settings}
        return build_data_loader(self._path, self.encoder, split=split, **settings)
