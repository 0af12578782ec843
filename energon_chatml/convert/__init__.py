"""From users' rows, or from tar files that exist already, to a prepared Energon dataset."""

from .conversion import convert
from .preparation import PrepareSummary, prepare
from .summary import ConvertSummary

__all__ = ["ConvertSummary", "PrepareSummary", "convert", "prepare"]
