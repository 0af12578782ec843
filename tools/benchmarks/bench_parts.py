"""Three parts of our own, each beside the library code that it replaces."""

import contextlib
import functools
import pickle
from pathlib import Path
from unittest import mock

import numpy as np
from bench_data import AROUND_VGA, chats, photographs, steady_rates
from benchmarking import compare, report
from chat_models import qwen_processor
from megatron.energon import BaseWebdatasetFactory
from shards import write_dataset
from whole_process import run_benchmarks

from energon_chatml import ChatMLTaskEncoder, NestedImagesHandler, build_data_loader
from energon_chatml._energon.names import restore_key
from energon_chatml.encoders import transport
from energon_chatml.media import buffers
from energon_chatml.report.datasets import open_split


def loader_rates(what: str, path: Path, pixels: str, without: contextlib.AbstractContextManager) -> None:
    encoder = ChatMLTaskEncoder(qwen_processor(), seq_length=2048, max_pixels=1_003_520, pixels=pixels)

    def rate() -> float:
        return steady_rates([(lambda: build_data_loader(path, encoder, batch_size=8), lambda batch: 8)], 1)[0]

    rates = []
    for _ in range(2):
        with without:
            baseline = rate()
        rates.append((baseline, rate()))
    report(f"{what}, {pixels}", *np.max(rates, axis=0), "samples/s")


def without_recycling() -> contextlib.AbstractContextManager:
    return mock.patch.object(buffers, "_SMALLEST_BYTES", np.inf)


def shared_memory(scratch: Path) -> None:
    images = write_dataset(scratch / "images", chats(1000, photos=photographs(AROUND_VGA, 64), images=1))
    for pixels in ("float32", "uint8"):
        without = mock.patch.object(transport, "_in_worker", bool)
        loader_rates("Our transport, beside torch's", images, pixels, without)


def recycling(scratch: Path) -> None:
    handler = NestedImagesHandler("torchrgb")
    for width, height in ((640, 480), (1920, 1080), (4000, 3000)):
        photos = photographs([(width, height)], 4)
        part, what = pickle.dumps(photos), f"Recycled buffers, beside numpy's, {width}×{height}"
        decode = functools.partial(handler, "jpgs", part)
        seconds = compare(without_recycling()(decode), decode)
        report(f"{what}, torchrgb", 4 / seconds[0], 4 / seconds[1], "images/s")
        images = write_dataset(scratch / str(width), chats(100, photos=photos, images=1))
        loader_rates(what, images, "float32", without_recycling())


def tar_reader(scratch: Path) -> None:
    [dataset] = open_split(write_dataset(scratch / "text", chats(10_000), shard_size=100), "train")
    stock = BaseWebdatasetFactory.build(dataset.factory).dataset
    for name, order in (
        ("in order", range(4000)),
        ("at random", np.random.default_rng(0).permutation(10_000)[:4000].tolist()),
    ):
        seconds = compare(
            lambda order=order: [stock.restore_sample(restore_key(index)) for index in order],
            lambda order=order: [dataset.parts(index) for index in order],
            rounds=3,
        )
        report(f"Our tar reader, beside Energon's, {name}", 4000 / seconds[0], 4000 / seconds[1], "samples/s")


if __name__ == "__main__":
    run_benchmarks({part.__name__: part for part in (shared_memory, recycling, tar_reader)}, None)
