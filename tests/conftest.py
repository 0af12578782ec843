import gc
import json
import os
import signal

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored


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


@pytest.fixture(scope="session")
def short_then_long(tmp_path_factory):
    """Converted from a file of 600 short chats and a file of 600 long ones."""
    from energon_chatml.convert import convert

    folder = tmp_path_factory.mktemp("sorted")
    for name, words in (("short", 10), ("long", 350)):
        rows = (
            {"prompt": f"{name} {number}", "completion": " word" * (words + number % 40)}
            for number in range(600)
        )
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    convert([folder / "short.jsonl", folder / "long.jsonl"], folder / "chats", val=0, workers=1)
    return folder / "chats"
