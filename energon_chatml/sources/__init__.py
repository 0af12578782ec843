"""Users' files as batches of rows: cheap to cut out in one process, and parsed in another."""

from .batches import Batch
from .discovery import Found, Source, discover, find_sources
from .given import Paths
from .listings import Exclusions

__all__ = ["Batch", "Exclusions", "Found", "Paths", "Source", "discover", "find_sources"]
