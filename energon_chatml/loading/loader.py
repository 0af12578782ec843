"""`build_data_loader`, and the two loaders that it returns."""

import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from megatron.energon.savable_loader import BasicDataLoader, SavableDataLoader

from ..encoders.base import BaseEncoder, require_positive
from ..errors import UserError
from .plan import AllSkippedError, Plan, open_factories, used_indexes
from .ranks import Ranks
from .state import checkpoint, position_in
from .workers import TidyWorkers, collector_settings

_SNAPSHOT_SECONDS = 10  # restoring replays the batches since a worker's last snapshot


def build_data_loader(
    path: str | os.PathLike[str],
    encoder: BaseEncoder,
    *,
    batch_size: int,
    split: str = "train",
    pack: bool = False,
    num_workers: int = 2,
    seed: int = 0,
    one_pass: bool | None = None,
    packing_buffer_size: int = 2000,
    shuffle_buffer_size: int = 100,
    rank: int | None = None,
    world_size: int | None = None,
) -> "TrainingLoader | OnePassLoader":
    """A savable loader over a dataset or a metadataset.

    Args:
        batch_size: Rows in a batch, on this rank. With `pack`, a row is a pack of samples.
        num_workers: Processes for this rank. A dataset too small to feed them all gets fewer.
        one_pass: Whether to go through the samples once and in order, not for ever and shuffled.
            By default it is on for every split but "train".
        packing_buffer_size: How many samples, at most, a worker chooses its packs from.
        rank, world_size: By default those of Megatron's data-parallel group, else of torch.distributed.
    """
    if not isinstance(encoder, BaseEncoder):
        raise UserError(
            f"{type(encoder).__name__} isn't one of our encoders. Use Energon's `get_train_dataset`."
        )
    require_positive(batch_size=batch_size, packing_buffer_size=packing_buffer_size)
    ranks = Ranks.find(rank, world_size)
    sizes = tuple(len(used_indexes(factory)) for factory in open_factories(path, split))
    one_pass = split != "train" if one_pass is None else one_pass
    if not one_pass:
        # Energon can't repeat a dataset in a worker that has none of its samples.
        if min(sizes) < ranks.world_size:
            raise UserError(
                f"{path} has a dataset of {min(sizes)} samples, fewer than the {ranks.world_size} ranks. "
                "Add samples, or merge it into another dataset."
            )
        num_workers = min(num_workers, min(sizes) // ranks.world_size)
        # Buffers that spanned epochs would give some samples twice before others had come once.
        share = -(-sum(sizes) // (ranks.world_size * max(num_workers, 1)))
        packing_buffer_size = math.ceil(share / math.ceil(share / packing_buffer_size))
        shuffle_buffer_size = min(shuffle_buffer_size, share // 10)
    plan = Plan(
        path=os.fspath(path),
        split=split,
        encoder=encoder,
        ranks=ranks,
        batch_size=batch_size,
        num_workers=num_workers,
        seed=seed,
        one_pass=one_pass,
        packing_buffer_size=packing_buffer_size if pack or encoder.always_packs else None,
        shuffle_buffer_size=shuffle_buffer_size,
        sizes=sizes,
    )
    return OnePassLoader(plan) if one_pass else TrainingLoader(plan)


class TrainingLoader(TidyWorkers, SavableDataLoader):
    """Energon's savable loader: endless and shuffled. Its state is plain data, and is checked on restore."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(
            plan.training_dataset(),
            checkpoint_every_sec=_SNAPSHOT_SECONDS,
            **collector_settings(plan.num_workers),
        )
        self._plan = plan

    def __len__(self) -> int:
        """Unpacked batches in an epoch: the same on every rank, which Energon's own number isn't."""
        return -(-sum(self._plan.sizes) // (self._plan.ranks.world_size * self._plan.batch_size))

    def save_state_rank(self) -> dict[str, Any]:
        # Energon would wait for ever on workers that have ended, or that only the first `next()` will start.
        if self._iterator is not None and self._iterator._shutdown:
            raise UserError("The loader is closed. Save its state before closing it.")
        self._has_workers = self._iterator is not None
        position = super().save_state_rank()
        if self._has_workers:
            # A worker that is asked while it is still starting answers with no state and a wrong offset.
            at_start = self.dataset.get_initial_checkpoint()
            for worker, saved in enumerate(position.worker_states):
                if saved.state is None:
                    position.worker_states[worker] = (
                        at_start[worker] if at_start else replace(saved, offset=0)
                    )
        return checkpoint(self._plan.order_settings(), position)

    def restore_state_rank(self, state: dict[str, Any]) -> None:
        if self._iterator is not None:
            raise UserError("The loader's workers are running. Restore its state before the first batch.")
        position = position_in(state, self._plan.order_settings())
        self._has_workers = False
        super().restore_state_rank(position)
        if position is not None and self.num_workers:
            # Energon forgets the batches that a worker will replay, so a save made before that worker's
            # next batch would go back in time.
            for worker, saved in enumerate(position.worker_states):
                self._worker_sample_counters[worker] += saved.offset


class OnePassLoader:
    """Each iteration yields every sample once across the ranks, in as many batches on every rank.

    With several ranks, the batches are first counted without decoding anything. A rank that has fewer then
    adds fillers that carry no loss, so that no rank waits for another in a collective.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._delivered = 0
        self._resume_at = 0

    def __iter__(self) -> Iterator[Any]:
        self._delivered, self._resume_at = self._resume_at, 0
        for batch in itertools.islice(self._batches(), self._delivered, None):
            self._delivered += 1
            yield batch
        self._delivered = 0

    def __len__(self) -> int:
        return self._most_batches

    def save_state_rank(self) -> dict[str, Any]:
        return checkpoint(self._plan.order_settings(), self._resume_at or self._delivered)

    def restore_state_rank(self, state: dict[str, Any]) -> None:
        self._resume_at = position_in(state, self._plan.order_settings())

    def _batches(self) -> Iterator[Any]:
        plan, count = self._plan, 0
        is_alone = plan.ranks.world_size == 1
        wanted = 0 if is_alone else self._most_batches
        for batch in _one_pass(plan):
            count += 1
            yield batch
        if not (count or wanted):
            raise AllSkippedError(
                f"{plan.path}: every sample of the split {plan.split!r} was skipped: {plan.encoder.counts}."
            )
        for _ in range(count, wanted):
            yield plan.encoder.filler(
                batch_size=plan.batch_size, packing=plan.packing_buffer_size is not None
            )

    @cached_property
    def _most_batches(self) -> int:
        """An upper bound: samples that fail to decode can only make it fewer."""
        ranks = self._plan.ranks
        plan = replace(self._plan, encoder=self._plan.encoder.measuring_only())

        def count(rank: int) -> int:
            return sum(1 for _ in _one_pass(replace(plan, ranks=Ranks(rank, ranks.world_size))))

        if ranks.group is not None and ranks.world_size > 1:
            return ranks.largest(count(ranks.rank))
        return max(map(count, range(ranks.world_size)))


class _PassLoader(TidyWorkers, BasicDataLoader):
    pass


def _one_pass(plan: Plan) -> Iterator[Any]:
    """A new loader each time: Energon's would go on from where an unfinished pass stopped."""
    loader = _PassLoader(plan.one_pass_dataset(), **collector_settings(plan.num_workers))
    try:
        yield from loader
    finally:
        loader.close()
