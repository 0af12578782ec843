"""What our task encoders share: the order of work, and the counting of dropped samples."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from megatron.energon import Sample, TaskEncoder, stateless
from megatron.energon.errors import FatalSampleError, SkipSample  # 7.3 exports one that it doesn't catch
from megatron.energon.flavors.webdataset.field_access import FieldAccessError

from ..errors import DataError, UserError
from ..flavors.parts import HeaderDecoder, place_of
from .batches import map_tensors
from .counts import SharedCounts

MAX_DROPS_IN_A_ROW = 10_000


@dataclass(kw_only=True, slots=True)
class Item:
    """A sample on its way through an encoder. Energon saves it in a checkpoint by its restore key."""

    __key__: str = ""
    __restore_key__: tuple[Any, ...] = ()
    place: str = ""


class BaseEncoder(TaskEncoder):
    """Subclasses `measure` a sample from its headers, `decode` it once it has a place, and `collate`.

    A `DataError` in the first two drops that sample, which is counted and logged. Any other `UserError`
    ends the run, as a `FatalSampleError`: the one kind that Energon doesn't log and skip.
    """

    #: Whether `build_data_loader` packs even when it isn't asked to.
    always_packs = False

    def __init__(self) -> None:
        super().__init__()
        self._start_counting(quiet=False)
        self._measures_only = False
        # Known once Energon builds a dataset, and then set on a copy: one encoder serves many loaders.
        self._training = False
        self._batch_size: int | None = None
        self._packing = False

    def measure(self, sample: Sample) -> list[Any]:
        raise NotImplementedError

    def decode(self, item: Any) -> Any:
        raise NotImplementedError

    def collate(self, items: list[Any]) -> Any:
        """The batch of `items`. With none, a batch that carries no loss."""
        raise NotImplementedError

    @property
    def counts(self) -> dict[str, int]:
        """How many samples were dropped or truncated, by reason, in all of this rank's workers so far."""
        return self._counts.snapshot()

    def to_device(self, batch: Any, device: torch.device | str) -> Any:
        """Move a batch, and turn uint8 pixels into what the model takes, on that device."""
        return map_tensors(batch, lambda tensor: tensor.to(device, non_blocking=tensor.is_pinned()))

    def order_settings(self) -> dict[str, Any]:
        """The settings that decide which samples share a batch, and so must outlast a checkpoint."""
        return {}

    def handle_error(self, error: Exception, sample: Any, sources: Any) -> None:
        """For Energon's `global_error_handler`. A part that its factory misses is a skip; all else stops."""
        if not isinstance(error, FieldAccessError):
            raise error
        place = place_of(sample.data[0]["__shard__"], sample.data[0]["__key__"])
        self._count_drop(DataError("missing_part", f"{place}: {error!s:.100}"), stage="measure")

    def filler(self, *, batch_size: int, packing: bool) -> Any:
        return self._bound(training=False, batch_size=batch_size, packing=packing).collate([])

    def measuring_only(self) -> "BaseEncoder":
        """A copy that decodes nothing, counts apart, and whose batches are None: for counting batches."""
        encoder = copy.copy(self)
        encoder._start_counting(quiet=True)
        encoder._measures_only = True
        return encoder

    @stateless
    def preencode_sample(self, sample: Sample) -> Iterator[Any]:
        source = sample.__sources__[0] if sample.__sources__ else None
        place = place_of(source.shard_name if source else "sample", sample.__key__)
        try:
            items = self.measure(sample)
        except DataError as error:
            self._count_drop(error.at(place), stage="measure")
            return
        except UserError as error:
            raise FatalSampleError(f"{place}: {error}") from None
        self._drops_in_a_row["measure"] = 0
        for item in items:
            item.__key__, item.__restore_key__, item.place = sample.__key__, sample.__restore_key__, place
            yield item

    @stateless
    def postencode_sample(self, item: Any) -> Any:
        if self._measures_only:
            return item
        try:
            decoded = self.decode(item)
        except DataError as error:
            self._drop(error.at(item.place), stage="decode")
        except UserError as error:
            raise FatalSampleError(f"{item.place}: {error}") from None
        self._drops_in_a_row["decode"] = 0
        return decoded

    @stateless
    def batch(self, items: list[Any]) -> Any:
        try:
            return None if self._measures_only else self.collate(items)
        except UserError as error:
            raise FatalSampleError(str(error)) from None

    def build_train_datasets(self, **settings: Any) -> Any:
        return TaskEncoder.build_train_datasets(self._bound_for(settings, training=True), **settings)

    def build_val_datasets(self, **settings: Any) -> Any:
        return TaskEncoder.build_val_datasets(self._bound_for(settings, training=False), **settings)

    def _bound_for(self, settings: dict[str, Any], *, training: bool) -> "BaseEncoder":
        packing = settings.get("packing_buffer_size") is not None
        if packing and not self._is_overridden(self.select_samples_to_pack):
            raise UserError(f"{type(self).__name__} has no sequences to pack. Leave packing off.")
        return self._bound(training=training, batch_size=settings["batch_size"], packing=packing)

    def _bound(self, *, training: bool, batch_size: int | None, packing: bool) -> "BaseEncoder":
        encoder = copy.copy(self)
        encoder._training, encoder._batch_size, encoder._packing = training, batch_size, packing
        return encoder

    def _start_counting(self, *, quiet: bool) -> None:
        self._counts = SharedCounts(quiet=quiet)
        self._drops_in_a_row = {"measure": 0, "decode": 0}
        self.decoder = HeaderDecoder(on_error=self._drop)

    def _drop(self, error: DataError, stage: str = "measure") -> NoReturn:
        self._count_drop(error, stage)
        raise SkipSample

    def _count_drop(self, error: DataError, stage: str) -> None:
        self._counts.add(error.reason, f"skipped {error}")
        self._drops_in_a_row[stage] += 1
        if self._drops_in_a_row[stage] >= MAX_DROPS_IN_A_ROW:
            raise FatalSampleError(
                f"{MAX_DROPS_IN_A_ROW:,} samples in a row of one worker's share were skipped: {self.counts}. "
                f"The last was {error}"
            )


def require_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UserError(f"{name} is {value!r}, but it must be one of {', '.join(map(repr, choices))}.")


def require_positive(**settings: float) -> None:
    for name, value in settings.items():
        if not value > 0:
            raise UserError(f"{name} is {value!r}, but it must be above 0.")
