import gc
import os

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


@pytest.fixture(autouse=True)
def _quick_garbage_collection():
    """Energon collects garbage whenever a loader starts. Frozen objects aren't walked again."""
    gc.freeze()
