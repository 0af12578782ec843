"""From users' rows, or from tar files that exist already, to a prepared Energon dataset."""

from .conversion import ConvertSummary, convert
from .preparation import PrepareSummary, prepare

__all__ = ["ConvertSummary", "PrepareSummary", "convert", "prepare"]
