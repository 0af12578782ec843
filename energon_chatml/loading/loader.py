"""`build_data_loader`: from its options to a planned run, and a loader that follows it."""

import dataclasses
import logging
import math
import os

import torch.distributed as dist

from .._energon.blends import DataSource
from ..encoders.base import BaseEncoder
from ..errors import UserError, whole_number
from ..jobs.local import available_cores
from ..planning.cost import Cost
from ..planning.steps import StepShape
from .blend import MAX_UNUSABLE, MeasuredBlend, OrderSettings
from .cache import Cache
from .planned import PlannedLoader
from .ranks import Ranks
from .run import RunPlan, model_cost, plan_of
from .sharing import require_same, together
from .table import Measurers

_MAX_MEASURING_PROCESSES = 16


def build_data_loader(
    path: DataSource,
    encoder: BaseEncoder,
    *,
    batch_size: int,
    split: str = "train",
    pack: bool = False,
    global_batch_size: int | None = None,
    epochs: int | None = None,
    first_epoch: int = 0,
    start_row: int = 0,
    one_pass: bool | None = None,
    seed: int = 0,
    blend_by: str | None = None,
    num_workers: int = 2,
    group: dist.ProcessGroup | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    measure_with: dist.ProcessGroup | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    max_unusable: float = MAX_UNUSABLE,
    cost: Cost | None = None,
    group_by_cost: bool = False,
    packing_buffer_size: int = 2000,
    shuffle_buffer_size: int = 100,
) -> PlannedLoader:
    """Plan a run over a dataset or a metadataset, and return this rank's loader. See docs/loader.md.

    With a process group, every rank of it must call this, because they measure the samples together.

    Args:
        batch_size: Rows in a batch, on this rank. With `pack`, a row is a pack of samples.
        global_batch_size: Rows in an optimizer step; by default one batch on each rank.
        epochs: By default endless, or one with `one_pass`.
        first_epoch: The number of the epoch to start with, for a trainer that builds a loader for each.
        start_row: The rows that were consumed already.
        one_pass: Whether to go through the samples in order. By default on for every split but "train".
        blend_by: What weights count: "samples", "tokens" or "trained_tokens". By default, what the recipe
            says, or else samples.
        num_workers: Processes for this rank.
        group: The data-parallel process group; by default Megatron's, else all ranks. Or give `rank` and
            `world_size`, and no collective is used.
        measure_with: A wider group than `group`, all of whose ranks build this loader now.
        max_unusable: The share of a dataset that may be skipped before planning stops.
        cost: A `CostModel`, or a function like it; by default from the config.json beside the processor.
        group_by_cost: Whether rows of like cost share a step, for runs with one row on each rank.
        packing_buffer_size: Packs are chosen from at least this many samples.
        shuffle_buffer_size: Samples are mixed at least this far. The shuffle is global, so it always holds.
    """
    if not isinstance(encoder, BaseEncoder):
        raise UserError(
            f"{type(encoder).__name__} isn't one of our encoders. Use Energon's `get_train_dataset`."
        )
    one_pass = split != "train" if one_pass is None else bool(one_pass)
    if epochs is not None or one_pass:
        epochs = whole_number("epochs", 1 if epochs is None else epochs)
    batch_size = whole_number("batch_size", batch_size)
    start_row = whole_number("start_row", start_row, least=0)
    num_workers = whole_number("num_workers", num_workers, least=0)
    ranks = Ranks.find(group, rank, world_size)
    step_rows = batch_size * ranks.world_size if global_batch_size is None else global_batch_size
    shape = StepShape(whole_number("global_batch_size", step_rows), batch_size, ranks.world_size)
    settings = OrderSettings(
        split=split,
        pack=bool(pack),
        one_pass=one_pass,
        seed=whole_number("seed", seed, least=-math.inf),
        blend_by=blend_by,
        packing_buffer_size=whole_number("packing_buffer_size", packing_buffer_size),
        first_epoch=whole_number("first_epoch", first_epoch, least=0),
    )

    sharing = ranks.group if measure_with is None else measure_with
    if sharing is not None and dist.get_world_size(sharing) == 1:
        sharing = None
    run_options = {
        "epochs": epochs,
        "start_row": start_row,
        "group_by_cost": group_by_cost,
        "cost": bool(cost),
    }
    settings = _agreed(sharing, settings, dataclasses.asdict(shape) | run_options)
    start = ranks.rank / ranks.world_size
    measurers = Measurers(_measuring_processes(num_workers), group=sharing, start=start)
    blend = MeasuredBlend(path, encoder, settings, Cache(cache_dir), measurers)
    blend.require_usable(max_unusable)
    for totals in blend.totals:
        for reason, count in totals.counts.skipped.items():
            encoder.count(reason, f"skipped {totals.counts.examples[reason]}", count)

    needs_cost = group_by_cost or ranks.world_size > 1
    plans = []

    def plan_ahead(post: object) -> Cost | None:
        plans.append(plan := plan_of(blend, epochs, batch_size))
        if plan.row_count is None:  # asking for it has planned all of a finite run
            plan.reach(start_row)
        return model_cost(blend) if needs_cost and cost is None else None

    # Every rank takes the first one's model, since they would deal differently if one couldn't fetch it.
    first_ranks_cost = together(sharing, plan_ahead)[0]
    run = RunPlan(blend, plans[0], shape, cost or first_ranks_cost, group_by_cost)
    return PlannedLoader(run, ranks, num_workers, start_row)


def _agreed(
    group: dist.ProcessGroup | None, settings: OrderSettings, options: dict[str, object]
) -> OrderSettings:
    """Ranks that planned differently would repeat some samples and lose others, and none would notice."""
    require_same(group, dataclasses.asdict(settings) | options | {"seed": None})
    seeds = together(group, lambda post: settings.seed)
    if settings.seed != seeds[0]:
        logging.getLogger("energon_chatml").warning(
            "This rank's seed is %d, but all ranks follow one plan, so it takes rank 0's, %d.",
            settings.seed,
            seeds[0],
        )
    return dataclasses.replace(settings, seed=seeds[0])


def _measuring_processes(num_workers: int) -> int:
    """Measuring may use this rank's share of the machine, since training hasn't begun."""
    cores = available_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return num_workers and max(num_workers, min(cores, _MAX_MEASURING_PROCESSES))
