"""The loader that follows a plan."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch.distributed as dist

from .._energon.format1 import Format1Run
from .._energon.tar_files import close_shards
from ..encoders.batches import SampleBatch
from ..errors import UserError, whole_number
from ..planning.steps import StepShape
from .assembly import BatchMaker
from .checkpoints import FORMAT, LoaderState, check_identity, identity_of, require_format
from .ranks import Ranks
from .run import RunPlan
from .workers import Workers


class PlannedLoader:
    """This rank's batches. Its position is the number of rows that the whole job has consumed.

    A new `iter` goes on from there. It starts from the beginning only after the end was reached, or in a
    one-pass loader that wasn't restored.
    """

    def __init__(self, plan: RunPlan, ranks: Ranks, num_workers: int, start_row: int) -> None:
        self.plan, self.num_workers = plan, num_workers
        self.rank, self.world_size, self._group = ranks.rank, ranks.world_size, ranks.group
        self._workers: Workers | None = None
        self._format1: Format1Run | None = None
        self._starts_afresh = False
        self.seek(start_row)

    @property
    def steps(self) -> int | None:
        """The optimizer steps of the whole run, or None if it is endless."""
        return self.plan.steps

    def __len__(self) -> int:
        """This rank's batches: those of the whole run, or of an epoch if it is endless."""
        shape, steps = self._shape, self.steps
        if steps is None:
            steps = -(-self.plan.schedule.plan.rows_in(1) // shape.global_batch_size)
        return steps * shape.micro_batches

    @property
    def batches_left(self) -> int | None:
        """How many more batches this rank gets, or None if the run is endless."""
        return None if self.steps is None else max(len(self) - self._batch_number, 0)

    def __iter__(self) -> Iterator[Any]:
        """The type of the batches depends on the encoder and its layout."""
        if self._starts_afresh:
            self.seek(0)
        self._starts_afresh = self.plan.blend.settings.one_pass
        return self._batches(self._batch_number)

    def seek(self, row: int, global_batch_size: int | None = None) -> None:
        """Go on with a step that starts at `row`, and from then on with steps of another size if given."""
        row = whole_number("row", row, least=0)
        self.close()
        steps, shape = self.plan.schedule, self._shape
        if global_batch_size is not None:
            shape = dataclasses.replace(
                shape, global_batch_size=whole_number("global_batch_size", global_batch_size)
            )
        if steps.group_by_cost and (shape != self._shape or row % shape.global_batch_size):
            raise UserError(
                "With group_by_cost, the global batch size can't change, and start_row must be a multiple "
                "of it."
            )
        step, origin = divmod(row, shape.global_batch_size)
        self.plan.schedule = dataclasses.replace(steps, shape=shape, origin=origin)
        #: This rank's next batch, counted from step 0.
        self._batch_number = step * shape.micro_batches
        self._format1, self._starts_afresh = None, False

    def close(self) -> None:
        """End the workers now. Iterating again starts new ones."""
        if self._workers is not None:
            self._workers.close()
            self._workers = None
            close_shards()
        if self._format1 is not None:
            self._format1.close()

    @property
    def identity(self) -> dict[str, str]:
        """Names the data and the settings, for a trainer that stores its own position."""
        return identity_of(self.plan)

    def check_identity(self, saved: Mapping[str, str]) -> None:
        check_identity(saved, self.plan)

    def save_state_rank(self) -> LoaderState:
        """Small plain data, the same on every rank."""
        if self._format1 is not None:
            return self._format1.state()
        steps = self.plan.schedule
        step, in_step = divmod(self._batch_number, self._shape.micro_batches)
        state = {"format": FORMAT, "row": steps.first_row(step), "identity": self.identity}
        state |= {"epochs": steps.plan.epochs, "ended": self.steps is not None and step >= self.steps}
        return state | ({"batches_in_step": in_step, "shape": self._dealing()} if in_step else {})

    def restore_state_rank(self, state: LoaderState) -> None:
        require_format(state)
        if state["format"] == 1:
            self.seek(0)
            self._format1 = self._format1_run(state)
            return
        self.check_identity(state["identity"])
        epochs = self.plan.schedule.plan.epochs
        if state["ended"] and (epochs is None or epochs > state["epochs"]):
            next_epoch = self.plan.blend.settings.first_epoch + state["epochs"]
            raise UserError(
                f"The loader state is from the end of a run of {state['epochs']} epochs. To train further, "
                f"leave it out, and build the loader with first_epoch={next_epoch}."
            )
        if epochs != state["epochs"] and ("shape" in state or self.plan.schedule.group_by_cost):
            raise UserError(
                f"The loader state was saved with epochs={state['epochs']}, and now epochs={epochs}. "
                "That can't change inside a step or with group_by_cost, where it would repeat or skip data."
            )
        if state.get("shape", self._dealing()) != self._dealing():
            raise UserError(
                f"The loader state was saved inside a step, with {state['shape']}, but now "
                f"{self._dealing()}, which would repeat or skip data. Resume with the same shape, or from a "
                "state saved at the end of a step."
            )
        self.seek(state["row"])
        self._batch_number += state.get("batches_in_step", 0)
        self.plan.schedule.plan.reach(state["row"])

    state_dict, load_state_dict = save_state_rank, restore_state_rank

    def save_state_global(self, global_dst_rank: int) -> list[LoaderState] | None:
        """Every rank's state on the rank `global_dst_rank`, and None on the others, as in Energon."""
        state = self.save_state_rank()
        if self.world_size == 1 or not dist.is_initialized():
            return [state] * self.world_size
        states = [state] * self.world_size if dist.get_rank() == global_dst_rank else None
        dist.gather_object(state, states, global_dst_rank, self._group)
        return states

    def restore_state_global(self, state: list[LoaderState] | None, *, src_rank: int | None = None) -> None:
        """With `src_rank`, only that data-parallel rank needs to pass the states."""
        holder: list[Any] = [state]
        if src_rank is not None and self.world_size > 1:
            source = src_rank if self._group is None else dist.get_global_rank(self._group, src_rank)
            dist.broadcast_object_list(holder, source, self._group)
        self.restore_state_rank(holder[0][self.rank % len(holder[0])])

    @property
    def _shape(self) -> StepShape:
        return self.plan.schedule.shape

    def _dealing(self) -> dict[str, object]:
        """What decides which rows of a step a batch has."""
        steps = self.plan.schedule
        return {
            **dataclasses.asdict(steps.shape),
            "cost": steps.cost_name,
            "pads_to_longest": steps.pads_to_longest,
        }

    def _batches(self, number: int) -> Iterator[SampleBatch]:
        if self._format1 is not None:
            yield from self._format1.batches()
            self.seek(0)
            return
        one_pass = self.plan.blend.settings.one_pass
        try:
            while True:
                if one_pass and number != self._batch_number:  # another pass has been at work meanwhile
                    self.close()
                    self._batch_number = number
                if self.batches_left == 0:
                    break
                batch = self._next_batch()
                number = self._batch_number
                self._starts_afresh = one_pass or self.batches_left == 0
                yield batch
        finally:
            if one_pass:  # nobody goes on with a pass that was left unfinished
                self.close()
        self.close()
        if one_pass:
            self.seek(0)
        self._starts_afresh = True

    def _next_batch(self) -> SampleBatch:
        if self._workers is None:
            maker = BatchMaker(self.plan, self.rank)
            self._workers = Workers(maker.batches, self._batch_number, self.num_workers)
        try:
            batch = next(self._workers)
        except BaseException:  # the other workers would go on, and leave out the batches of this one
            self.close()
            raise
        self._batch_number += 1
        return batch

    def _format1_run(self, state: LoaderState) -> Format1Run:
        blend, encoder = self.plan.blend, self.plan.blend.encoder
        if self.steps is not None and not blend.settings.one_pass:
            raise UserError("A loader state of format 1 doesn't count epochs. Resume it without `epochs`.")
        lengths = encoder.length_settings({})
        settings = {
            "world_size": self.world_size,
            "rank": self.rank,
            "batch_size": self._shape.batch_size,
            "one_pass": blend.settings.one_pass,
            "dataset_sizes": [len(member.dataset.indexes) for member in blend.members],
            "pack": blend.settings.pack,
            **{
                name.replace(" ", "_"): lengths.get(name)
                for name in ("seq_length", "pad_multiple", "label shift")
            },
        }
        saved = {**state["settings"], "pack": state["settings"]["packing_buffer_size"] is not None}
        return Format1Run(
            {**state, "settings": saved},
            blend.source,
            blend.settings.split,
            encoder,
            blend.settings.seed,
            settings,
        )
