"""Users' files as batches of rows: cheap to cut out in one process, and parsed in another."""

from .batches import Batch
from .discovery import Paths, Source, find_sources

__all__ = ["Batch", "Paths", "Source", "find_sources"]
