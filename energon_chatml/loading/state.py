"""Loader checkpoints as plain data, which `torch.load` reads with `weights_only=True`."""

import dataclasses
from typing import Any

import numpy as np
from megatron.energon.flavors.webdataset.sample_loader import SliceState
from megatron.energon.rng import SystemRngState
from megatron.energon.savable_loader import (
    SavableDataLoaderState,
    SavableDatasetCheckpoint,
    SavableDatasetState,
)
from megatron.energon.state import FlexState

from ..errors import UserError

FORMAT = 1
_TYPES = {
    kind.__name__: kind
    for kind in (
        FlexState,
        SavableDataLoaderState,
        SavableDatasetCheckpoint,
        SavableDatasetState,
        SliceState,
        SystemRngState,
    )
}


def checkpoint(settings: dict[str, Any], position: Any) -> dict[str, Any]:
    """`settings` are whatever decides the order of the data, and `position` is how far the loader is."""
    return {"format": FORMAT, "settings": settings, "position": _to_plain(position)}


def position_in(state: Any, settings: dict[str, Any]) -> Any:
    """The position in a checkpoint, which must have been saved under the same settings."""
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise UserError(
            f"This is not a loader state of format {FORMAT}. Pass what `save_state_rank()` returned, and "
            "upgrade energon_chatml if a newer release saved it."
        )
    for name, value in settings.items():
        if (saved := state["settings"].get(name, value)) != value:
            raise UserError(
                f"The loader state was saved with {name}={saved}, but now {name}={value}, which would repeat "
                "or skip data. Resume with the same settings, or start the loader afresh with a new seed."
            )
    return _from_plain(state["position"])


def _to_plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return {"__array__": value.tolist(), "dtype": value.dtype.name}
    if isinstance(value, list | tuple):
        return type(value)(map(_to_plain, value))
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, dict):
        fields = value
    else:
        return value.item() if isinstance(value, np.generic) else value
    plain = {name: _to_plain(item) for name, item in fields.items()}
    return plain if type(value) is dict else {"__type__": type(value).__name__, **plain}


def _from_plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_from_plain, value))
    if not isinstance(value, dict):
        return value
    if "__array__" in value:
        return np.array(value["__array__"], value["dtype"])
    fields = {name: _from_plain(item) for name, item in value.items() if name != "__type__"}
    return _TYPES[value["__type__"]](**fields) if "__type__" in value else fields
