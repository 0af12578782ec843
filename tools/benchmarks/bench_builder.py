"""The patched IndexedDatasetBuilder against the stock one: python tools/benchmarks/bench_builder.py"""

import filecmp
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
from benchmarking import compare, report
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from energon_chatml.indexed.builder import patch_builder

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests/support"))
from stock_builder import stock_builder_class

Stock = stock_builder_class()
TOKENS = 4_000_000
POOL = 100_000
SEQUENCES = 10_000_000


class ListBuffered(Stock):
    """The usual way to speed up add_item: a Python list that numpy converts every 100,000 tokens."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.waiting = []

    def add_item(self, ids):
        self.waiting.extend(ids)
        self.sequence_lengths.append(len(ids))
        if len(self.waiting) >= 100_000:
            self.flush()

    def flush(self):
        self.data_file.write(np.array(self.waiting, self.dtype).tobytes())
        self.waiting = []

    def finalize(self, idx_path):
        self.flush()
        super().finalize(idx_path)


def random_items(mean_length, vocabulary):
    """A small pool over and over, since ids that a tokenizer has just made are in the CPU's cache too."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(mean_length // 2, mean_length * 3 // 2 + 1, POOL // mean_length)
    return [rng.integers(0, vocabulary, length).tolist() for length in lengths] * (TOKENS // POOL)


def new_builder(builder_class, prefix, dtype):
    for suffix in (".bin", ".idx"):  # replacing a file makes ext4 write the new one out at once
        prefix.with_suffix(suffix).unlink(missing_ok=True)
    return builder_class(f"{prefix}.bin", dtype)


def add_items(builder_class, prefix, dtype, items):
    builder = new_builder(builder_class, prefix, dtype)
    for ids in items:
        builder.add_item(ids)
    builder.end_document()
    builder.finalize(f"{prefix}.idx")


def add_documents(builder_class, prefix, dtype, items):
    builder = new_builder(builder_class, prefix, dtype)
    for ids in items:
        builder.add_document(ids, [len(ids)])
    builder.finalize(f"{prefix}.idx")


def require_same_files(folder):
    for suffix in ("bin", "idx"):
        assert filecmp.cmp(folder / f"stock.{suffix}", folder / f"ours.{suffix}", shallow=False)


def bench_adding(folder):
    for dtype, vocabulary in ((np.int32, 151_665), (np.uint16, 50_257)):
        for length in (16, 256, 4096):
            items = random_items(length, vocabulary)
            millions = sum(map(len, items)) / 1e6
            for name, fill, baseline in (
                ("add_item", add_items, ListBuffered),
                ("add_document", add_documents, Stock),
            ):
                stock, ours = compare(
                    partial(fill, baseline, folder / "stock", dtype, items),
                    partial(fill, IndexedDatasetBuilder, folder / "ours", dtype, items),
                    rounds=5,
                )
                require_same_files(folder)
                what = f"{name}, about {length} tokens, {dtype.__name__}"
                report(
                    what,
                    millions / stock,
                    millions / ours,
                    "Mtokens/s",
                    target=None if (name, length) == ("add_item", 16) else 2,
                )


def filled_builder(builder_class, prefix):
    """One sequence to a document. The index alone is timed, so the tokens are left out."""
    builder = new_builder(builder_class, prefix, np.int32)
    builder.add_document([], [])
    lengths = np.random.default_rng(0).integers(1, 4096, 100_000).tolist()
    for start in range(0, SEQUENCES, len(lengths)):
        builder.sequence_lengths.extend(lengths)
        builder.document_indices.extend(range(start + 1, start + 1 + len(lengths)))
    return builder


def bench_finalize(folder):
    seconds = {"stock": [], "ours": []}
    for name, builder_class in 3 * [("stock", Stock), ("ours", IndexedDatasetBuilder)]:
        builder = filled_builder(builder_class, folder / name)
        start = time.perf_counter()
        builder.finalize(f"{folder / name}.idx")
        seconds[name].append(time.perf_counter() - start)
    require_same_files(folder)
    rates = [SEQUENCES / 1e6 / min(times) for times in seconds.values()]
    report("finalize, 10 million sequences", *rates, "Mseq/s", target=10)
    tracemalloc.start()
    filled_builder(IndexedDatasetBuilder, folder / "ours").finalize(f"{folder}/ours.idx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(
        f"  peak memory, bookkeeping included: {peak / SEQUENCES:.1f} bytes a sequence (target: at most 40)"
    )


def main():
    patch_builder()
    with tempfile.TemporaryDirectory() as folder:
        bench_adding(Path(folder))
        bench_finalize(Path(folder))


if __name__ == "__main__":
    main()
