"""The options from which `plan` and `preview --step` plan a run, as `build_data_loader` would."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from ..encoders.base import BaseEncoder
    from ..loading.run import RunPlan

_COUNT = click.IntRange(min=1)
_OPTIONS = [
    click.option("--global-batch-size", type=_COUNT, metavar="G", help="The rows in an optimizer step."),
    click.option("--epochs", type=_COUNT, metavar="E", help="By default the run is endless."),
    click.option(
        "--first-epoch", type=click.IntRange(min=0), default=0, metavar="E", help="As in the loader."
    ),
    click.option("--ranks", type=_COUNT, default=1, metavar="R", help="Data-parallel ranks."),
    click.option("--batch-size", type=_COUNT, default=1, metavar="B", help="The rows in a micro-batch."),
    click.option("--split", default="train", metavar="NAME"),
    click.option("--seed", default=0, help="The loader's seed."),
    click.option("--pack/--no-pack", default=True, help="Whether a row holds several samples."),
    click.option("--blend-by", metavar="UNIT", help="What weights count: samples, tokens or trained_tokens."),
    click.option("--group-by-cost", is_flag=True, help="As in the loader."),
    click.option("--packing-buffer-size", type=_COUNT, default=2000, metavar="N", help="As in the loader."),
    click.option(
        "--max-unusable", type=click.FloatRange(0, 1), default=0.05, metavar="SHARE", help="As in the loader."
    ),
    click.option("--cache-dir", metavar="DIR", help="Where lengths and plans are kept."),
    click.option(
        "--step", type=click.IntRange(min=0), metavar="N", help="Show this step's samples. The first is 0."
    ),
]


def run_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@dataclass(frozen=True)
class RunOptions:
    global_batch_size: int | None
    epochs: int | None
    first_epoch: int
    ranks: int
    batch_size: int
    split: str
    seed: int
    pack: bool
    blend_by: str | None
    group_by_cost: bool
    packing_buffer_size: int
    max_unusable: float
    cache_dir: str | None
    step: int | None

    @classmethod
    def take_from(cls, options: dict[str, Any]) -> "RunOptions":
        """Removes them from a command's options."""
        return cls(**{field.name: options.pop(field.name) for field in fields(cls)})

    def plan(
        self, dataset: str, encoder: "BaseEncoder | None", *, workers: int | None, ray: str | None = None
    ) -> "RunPlan":
        if encoder is None or self.global_batch_size is None:
            raise click.UsageError(
                "Planning needs --global-batch-size, with --processor and --seq-length or with --encoder."
            )
        from ..encoders.packing import PackingEncoder
        from ..flavors import register_flavors
        from ..jobs.local import available_cores
        from ..loading.blend import MeasuredBlend, OrderSettings
        from ..loading.cache import Cache
        from ..loading.run import RunPlan, model_cost, plan_of
        from ..loading.table import Measurers
        from ..planning.steps import StepShape

        register_flavors()
        shape = StepShape(self.global_batch_size, self.batch_size, self.ranks)
        one_pass = self.split != "train"
        settings = OrderSettings(
            self.split,
            self.pack and isinstance(encoder, PackingEncoder),
            one_pass,
            self.seed,
            self.blend_by,
            self.packing_buffer_size,
            self.first_epoch,
        )
        measurers = Measurers(workers if ray else workers or available_cores(), ray)
        blend = MeasuredBlend(dataset, encoder, settings, Cache(self.cache_dir), measurers)
        blend.require_usable(self.max_unusable)
        plan = plan_of(blend, self.epochs or (1 if one_pass else None), self.batch_size)
        return RunPlan(blend, plan, shape, model_cost(blend), self.group_by_cost)
