"""Joining the user's options to those that a trainer decides, and refusing the settings that can't work."""

from collections.abc import Mapping
from typing import Any

from ..errors import UserError

#: Keyword arguments for the encoder or the loader, which check them.
Options = Mapping[str, Any]


def with_decided(name: str, options: Options, decided: Options) -> Options:
    """`name` is the argument in which the user gave `options`."""
    if taken := sorted(options.keys() & decided.keys()):
        raise UserError(
            f"{name} has {', '.join(taken)}, which the trainer's own settings decide. Remove that."
        )
    return {**options, **decided}


def refuse(faults: Mapping[str, bool]) -> None:
    """Raise one error with every message whose fault is present, so that one restart mends them all."""
    if found := [message for message, is_present in faults.items() if is_present]:
        heading = "These settings would be ignored, or would make the run hang or train wrongly:"
        raise UserError("\n- ".join([heading, *found]))
