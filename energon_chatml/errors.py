"""The errors that users can mend. The command line prints them without a traceback."""

import importlib
import math
import operator
from types import ModuleType
from typing import SupportsIndex


class UserError(ValueError):
    """A setting or an input is wrong. The message gives place, value, rule and remedy."""


class DataError(UserError):
    """One row or sample is unusable; its neighbours may be fine.

    `reason` is a short snake_case name under which such errors are counted.
    """

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message

    def at(self, place: str) -> "DataError":
        """The same error with `place` in front, so that each layer adds what it knows."""
        return DataError(self.reason, f"{place}: {self.message}")


class AllSkippedError(UserError):
    """The split has samples, but none that the encoder can use."""


class EmptySplitError(UserError):
    """The dataset has no samples in the split, or no such split."""


class EmptyMemberError(UserError):
    """A metadataset's split names a dataset that has no samples in it."""


def whole_number(name: str, value: object, *, least: float = 1) -> int:
    """A setting as a plain int, also where it was given as one of numpy's."""
    if not (isinstance(value, SupportsIndex) and operator.index(value) >= least):
        bound = f", {least} or more" if math.isfinite(least) else ""
        raise UserError(f"{name} is {value!r}, but it must be a whole number{bound}.")
    return operator.index(value)


def place_of(shard: str, key: str) -> str:
    return f"{shard}, key {key}"


def import_extra(module: str, *, package: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs {package}, which can't be imported ({error}). "
            f"Run `pip install {package}`, or install energon_chatml with its [{extra}] extra."
        ) from error
