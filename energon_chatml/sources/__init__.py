"""Users' files as batches of rows: cheap to cut out in one process, and parsed in another."""

from .batches import RowBatch
from .discovery import Found, Source, discover, find_sources
from .given import Paths
from .listings import Exclusions

__all__ = ["Exclusions", "Found", "Paths", "RowBatch", "Source", "discover", "find_sources"]
