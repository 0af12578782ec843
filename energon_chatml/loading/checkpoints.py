"""What a loader's state holds, and whether a saved one fits the run that is to resume it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ..errors import UserError
from .run import ORDER_VERSION, RunPlan

FORMAT = 2
#: Plain data, whose keys depend on its format.
LoaderState = dict[str, Any]


def identity_of(run: RunPlan) -> dict[str, str]:
    """All that the sequence of rows depends on. It names no path, so the data may move."""
    blend, steps = run.blend, run.schedule
    settings = dataclasses.asdict(blend.settings)
    if not blend.settings.pack:
        settings["packing_buffer_size"] = None
    settings["group_by_cost"] = steps.group_by_cost and (
        steps.shape.global_batch_size,
        steps.origin,
        steps.cost_name,
    )
    settings["batch_size of a dataset in which only some images have captions"] = steps.plan.maker.one_kind_in
    identity = {"version of the planner": str(ORDER_VERSION), "number of datasets": str(len(blend.members))}
    identity |= {name: repr(value) for name, value in settings.items()}
    for described in blend.encoder_settings.values():
        identity |= {name: identity.get(name, value) for name, value in described.items()}
    for number, (member, totals) in enumerate(zip(blend.members, blend.totals, strict=True), 1):
        dataset = member.dataset
        identity[f"content of dataset {number}"] = f"#{totals.data_digest}"
        identity[f"weight and repetitions of dataset {number}"] = repr(
            (dataset.weight and float(dataset.weight), float(dataset.repetitions))
        )
        identity[f"tokens of dataset {number}"] = f"#{totals.token_digest}"
    return identity


def check_identity(saved: Mapping[str, str], run: RunPlan) -> None:
    """Raise if the run differs from the one that had the identity `saved`.

    The digest of a tokenizer or a transform can change with a library or with Python itself. It counts only
    if the tokens have changed too.
    """
    identity = identity_of(run)
    changed = [name for name, value in identity.items() if saved.get(name, value) != value]
    of_encoder = {name for described in run.blend.encoder_settings.values() for name in described}
    if all(name in of_encoder and identity[name].startswith("#") for name in changed):
        return
    causes = [name for name in changed if not name.startswith("tokens of")] or changed
    changes = "; ".join(_change(name, saved[name], identity[name], run) for name in causes[:5])
    raise UserError(
        f"The loader state doesn't fit this run, and would repeat or skip data: {changes}. Resume with "
        "the same data and settings, or start the loader afresh with a new seed. After `convert --append`, "
        "docs/storage.md says how to resume on the earlier shards."
    )


def require_format(state: object) -> None:
    if not isinstance(state, dict) or state.get("format") not in (1, FORMAT):
        raise UserError(
            f"This is not a loader state of format 1 or {FORMAT}. Pass what `save_state_rank()` returned, "
            "and upgrade energon_chatml if a newer release saved it."
        )


def _change(name: str, before: str, now: str, run: RunPlan) -> str:
    noun, _, number = name.rpartition(" of dataset ")
    if noun:
        name = f"{noun} of the dataset {run.blend.members[int(number) - 1].dataset.name}"
    if before.startswith("#") or now.startswith("#"):
        return f"the {name} changed"
    return f"{name} was {before}, and is now {now}"
