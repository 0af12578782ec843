"""What our task encoders share: the order of work, and the counting of dropped samples."""

import copy
from collections.abc import Iterator
from typing import Any, Generic, NoReturn, TypeVar

import numpy as np
import torch
import xxhash
from megatron.energon import Sample, SavableDataset, TaskEncoder, WorkerConfig, stateless

from .._energon.names import FatalSampleError, SkipSample, Tags, size_metric
from ..errors import DataError, UserError
from ..flavors.parts import HeaderDecoder
from .batches import SampleBatch, map_tensors
from .counts import SharedCounts
from .items import Item, Origin, Size

MAX_DROPS_IN_A_ROW = 10_000

#: An encoder's items, before and after their media are decoded.
Encoded = TypeVar("Encoded", bound=Item)
Decoded = TypeVar("Decoded", bound=Item)


class BaseEncoder(TaskEncoder, Generic[Encoded, Decoded]):
    """Subclasses `encode` a sample from its headers, `decode` an item once it has a place, and `collate`.

    A `DataError` in the first two drops that sample, which is counted and logged. Any other `UserError`
    ends the run. `build_data_loader` calls the three itself, and stock Energon through the hooks below.
    """

    #: Whether `build_data_loader` packs even when it isn't asked to.
    always_packs = False
    #: Whether an unpacked batch is as wide as its longest row, so that rows of like length should share one.
    pads_to_longest = False
    #: The reasons for drops that the user asked for. They never stop a run.
    wanted_drops: frozenset[str] = frozenset()

    def __init__(self) -> None:
        super().__init__()
        self._counts = SharedCounts()
        self._drops_in_a_row = {"encode": 0, "decode": 0}
        self.decoder = HeaderDecoder(on_error=self._drop)
        # Known once a loader is built, and then set on a copy: one encoder serves many loaders.
        self._training = False
        self._batch_size: int | None = None
        self._packing = False

    def encode(self, sample: Sample, origin: Origin) -> list[Encoded]:
        """The sample's items, with media still encoded. The same sample must always give the same items."""
        raise NotImplementedError

    def size_of(self, item: Encoded) -> Size:
        return Size()

    def tokens_of(self, item: Encoded) -> list[np.ndarray]:
        """The item's ids and mask, as contiguous arrays. A checkpoint is refused if they have changed."""
        return []

    def decode(self, item: Encoded, seed: int | None) -> Decoded:
        """The item with its media decoded. `seed` differs each time the item comes; None in evaluation."""
        raise NotImplementedError

    def collate(self, rows: list[list[Decoded]], *, packed: bool) -> SampleBatch:
        """The batch of `rows`, each a list of decoded items. An empty row carries no loss."""
        raise NotImplementedError

    def length_settings(self, tags: Tags) -> dict[str, object]:
        """All that decides what `encode` and `size_of` give for a dataset with these tags, by users' names.

        Cached lengths are keyed by it, and a checkpoint is refused if it differs. A value may be any data,
        function or object; `fingerprint` digests it. Raises if a tag can't be honoured.
        """
        return {}

    def model_config(self) -> dict[str, Any] | None:
        """The model's config.json, if there is one, from which the planner estimates a row's cost."""
        return None

    def freeze(self, item: Encoded) -> bytes | None:
        """The item as bytes for the cache, where its sample is too long to encode again for each item."""
        return None

    def thaw(self, data: bytes) -> Encoded:
        raise NotImplementedError

    @property
    def counts(self) -> dict[str, int]:
        """How many samples were dropped or truncated, by reason, in all of this rank's workers so far."""
        return self._counts.snapshot()

    def count(self, reason: str, example: str, number: int = 1) -> None:
        self._counts.add(reason, example, number)

    def to_device(self, batch: Any, device: torch.device | str) -> Any:
        """Move a batch, and turn uint8 pixels into what the model takes, on that device."""
        return map_tensors(batch, lambda tensor: tensor.to(device, non_blocking=tensor.is_pinned()))

    def for_rows(self, *, packed: bool) -> "BaseEncoder":
        """A copy that knows whether its items will be packed, and that counts with this encoder."""
        if packed:
            self.check_can_pack()
        encoder = copy.copy(self)
        encoder._packing = packed
        return encoder

    def items_of(self, sample: Sample, label: str = "") -> list[Encoded]:
        """`encode`, with the sample's origin on each item and in each error."""
        origin = Origin.of(sample, label)
        try:
            items = self.encode(sample, origin)
        except DataError as error:
            raise error.at(origin.place) from None
        except UserError as error:
            raise UserError(f"{origin.place}: {error}") from error
        for item in items:
            item.__key__, item.__restore_key__, item.origin = origin.key, sample.__restore_key__, origin
        return items

    def decoded(self, item: Encoded, seed: int | None) -> Decoded | None:
        """`decode`, with the item's notes counted. An item that fails is counted too, and gives None."""
        try:
            decoded = self.decode(item, seed)
        except DataError as error:
            self._count_drop(error.at(item.origin.place), stage="decode")
            return None
        except UserError as error:
            raise UserError(f"{item.origin.place}: {error}") from error
        self._drops_in_a_row["decode"] = 0
        decoded.__key__, decoded.__restore_key__ = item.__key__, item.__restore_key__
        decoded.origin = item.origin
        for reason, message in item.notes:
            self.count(reason, f"{item.origin.place}: {message}")
        return decoded

    # Stock Energon's hooks. It logs and skips every error but a FatalSampleError.

    @stateless
    def preencode_sample(self, sample: Sample) -> Iterator[Encoded]:
        try:
            items = self.items_of(sample)
        except DataError as error:
            self._count_drop(error, stage="encode")
            return
        except UserError as error:
            raise FatalSampleError(str(error)) from None
        self._drops_in_a_row["encode"] = 0
        yield from items

    @stateless
    def postencode_sample(self, item: Encoded) -> Decoded:
        seed = None
        if self._training:  # both numbers are restored from a checkpoint
            worker_seed = WorkerConfig.active_worker_config.worker_seed()
            seed = xxhash.xxh3_64_intdigest(f"{worker_seed},{self.current_sample_index}".encode())
        try:
            decoded = self.decoded(item, seed)
        except UserError as error:
            raise FatalSampleError(str(error)) from None
        if decoded is None:
            raise SkipSample
        return decoded

    @stateless
    def batch(self, items: list[Decoded]) -> SampleBatch:
        return self._stock_batch([[item] for item in items], packed=False)

    @size_metric("tokens")
    def sample_tokens(self, sample: Sample) -> int:
        return sum(size.tokens for size in self._sizes_of(sample))

    @size_metric("trained_tokens")
    def sample_trained_tokens(self, sample: Sample) -> int:
        return sum(size.trained_tokens for size in self._sizes_of(sample))

    def build_train_datasets(self, **settings: Any) -> SavableDataset:
        return TaskEncoder.build_train_datasets(self._bound(settings, training=True), **settings)

    def build_val_datasets(self, **settings: Any) -> SavableDataset:
        return TaskEncoder.build_val_datasets(self._bound(settings, training=False), **settings)

    def check_can_pack(self) -> None:
        raise UserError(f"{type(self).__name__} has no sequences to pack. Leave packing off.")

    def _bound(self, settings: dict[str, Any], *, training: bool) -> "BaseEncoder":
        encoder = self.for_rows(packed=settings.get("packing_buffer_size") is not None)
        encoder._training, encoder._batch_size = training, settings["batch_size"]
        return encoder

    def _stock_batch(self, rows: list[list[Decoded]], *, packed: bool) -> SampleBatch:
        try:
            return self.collate(rows + [[] for _ in range(len(rows), self._batch_size or 0)], packed=packed)
        except UserError as error:
            raise FatalSampleError(str(error)) from None

    def _sizes_of(self, sample: Sample) -> list[Size]:
        try:
            return [self.size_of(item) for item in self.items_of(sample)]
        except UserError:  # `preencode_sample` meets the same error next, and deals with it
            return []

    def _drop(self, error: DataError) -> NoReturn:
        self._count_drop(error, stage="encode")
        raise SkipSample

    def _count_drop(self, error: DataError, stage: str) -> None:
        self.count(error.reason, f"skipped {error}")
        self._drops_in_a_row[stage] += error.reason not in self.wanted_drops
        if self._drops_in_a_row[stage] >= MAX_DROPS_IN_A_ROW:
            raise FatalSampleError(
                f"{MAX_DROPS_IN_A_ROW:,} samples in a row of one worker's share were skipped: {self.counts}. "
                f"The last was {error}"
            )


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UserError(f"{name} is {value!r}, but it must be one of {', '.join(map(repr, choices))}.")


def require_positive(**settings: float) -> None:
    for name, value in settings.items():
        if not value > 0:
            raise UserError(f"{name} is {value!r}, but it must be above 0.")
