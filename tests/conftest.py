import gc
import os

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["ENERGON_CHATML_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _quick_garbage_collection():
    """Energon collects garbage whenever a loader starts. Frozen objects aren't walked again."""
    gc.freeze()


@pytest.fixture(scope="session")
def s3():
    """An S3 server on the loopback address. Every test that names an s3:// URL must ask for it."""
    from local_s3 import local_s3

    with local_s3() as server:
        yield server
