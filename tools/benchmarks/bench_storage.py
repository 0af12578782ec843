"""Buckets, Arrow files and archives: python tools/benchmarks/bench_storage.py [NAME...]

The bucket is moto's S3 server on the loopback address, which shares the cores with what is measured.
"""

import json
import os
import shutil
import sys
import time
import zipfile
from functools import partial
from itertools import islice
from pathlib import Path
from unittest import mock

import pyarrow
from bench_convert import by_hand, chats, convert, images
from benchmarking import report
from whole_process import OURS, made_once, run, run_benchmarks

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests/support"))
from local_s3 import local_s3

DELAY = 0.03
SECONDS = 4


def bench_training(folder):
    from chat_models import qwen_processor
    from megatron import energon

    from energon_chatml import ChatMLTaskEncoder, build_data_loader, storage

    def ours(url):
        return build_data_loader(url, encoder, batch_size=8, num_workers=2, cache_dir=folder / "cache")

    def energons(url):
        with mock.patch("energon_chatml.flavors.factory.improve_reading"):  # which would put our reader in
            dataset = energon.get_train_dataset(
                storage.energon_name(url),
                worker_config=energon.WorkerConfig(rank=0, world_size=1, num_workers=2),
                batch_size=8,
                shuffle_buffer_size=100,
                max_samples_per_sequence=100,
                task_encoder=encoder,
            )
        return energon.get_loader(dataset)

    pictures, encoder = images(folder, 200, 640, 480), ChatMLTaskEncoder(qwen_processor(), seq_length=2048)
    with local_s3() as s3:
        for what, count, per_row, shard_rows in [("image chats", 2000, 1, 50), ("short text", 8000, 0, 1000)]:
            source = chats(folder / f"{what}.jsonl", count, pictures, per_row=per_row)
            url = s3.upload(made_once(folder / what, partial(converted, source, shard_rows)))
            rates = {}
            for name, loader_of, delay in [
                ("ours", ours, 0),
                ("ours", ours, DELAY),
                ("Energon", energons, DELAY),
            ]:
                rates[name, delay], requests, size = steady_rate(s3, loader_of(url), delay)
                print(
                    f"  {name}, {1000 * delay:.0f} ms: {requests:.3f} requests and {size:,.0f} bytes a sample"
                )
            delayed = rates["ours", DELAY]
            report(f"{what}, 30 ms against none", rates["ours", 0], delayed, "samples/s", target=0.8)
            report(f"{what}, 30 ms, against Energon's reader", rates["Energon", DELAY], delayed, "samples/s")


def converted(source, shard_rows, out):
    run([*OURS, "convert", source, "-o", out, "--shard-rows", shard_rows, "--val", 0], out)


def steady_rate(s3, loader, delay):
    """Samples a second after the first batches, and the requests and bytes for each sample from the start."""
    with s3.faults(delay=delay) as requests:
        batches = iter(loader)
        first = sum(len(batch.sample_keys) for batch in islice(batches, 24))
        start, samples = time.perf_counter(), 0
        while samples % 16 or time.perf_counter() - start < SECONDS:  # two workers deliver in pairs
            samples += len(next(batches).sample_keys)
        seconds = time.perf_counter() - start
    loader.close() if hasattr(loader, "close") else loader._iterator._shutdown_workers()
    total = first + samples
    return samples / seconds, len(requests) / total, sum(size for _, _, size, _ in requests) / total


def bench_remote_images(folder):
    pictures, count = images(folder, 200, 640, 480), 2000
    rows = [json.loads(line) for line in chats(folder / "image chats.jsonl", count, pictures).open()]
    # In this order no image comes twice in a short stretch, so that every row costs a request.
    lines = [json.dumps(row | {"images": [pictures[n % 200]]}) + "\n" for n, row in enumerate(rows)]
    (folder / "in turn.jsonl").write_text("".join(lines[:100]))
    with local_s3() as s3:
        url = os.environ["BENCH_IMAGES"] = s3.url()
        s3.upload(folder / Path(pictures[0]).parent, f"{url}/{Path(pictures[0]).parent}")
        s3.put(f"{url}/rows.jsonl", "".join(lines).encode())
        with s3.faults(delay=DELAY):
            in_turn = by_hand("fetch_in_turn", folder / "in turn.jsonl").scaled(count / 100)
            ours = run(
                [*OURS, "convert", f"{url}/rows.jsonl", "-o", s3.url(), "--workers", 2], folder / "out"
            )
    what = "convert, bucket to bucket at 30 ms, against fetching in turn"
    report(what, count / in_turn, count / ours.seconds, "rows/s", target=5)


def write_forms(folder, count, side, path):
    """The same rows with their images loose, in a stored and a deflated zip, and embedded in Arrow."""
    pictures = [(folder / name).read_bytes() for name in images(folder, 200, side * 4 // 3, side)]
    rows = [json.loads(line) for line in chats(folder / f"{count}.jsonl", count, ["a"]).open()]
    files = {f"images/{n // 1000}/{n}.jpg": pictures[n % 200] for n in range(count)}
    path.mkdir()
    for name, data in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(data)
    for name, method in [("stored.zip", zipfile.ZIP_STORED), ("deflated.zip", zipfile.ZIP_DEFLATED)]:
        with zipfile.ZipFile(path / name, "w", method, compresslevel=1) as archive:
            for member, data in files.items():
                archive.writestr(member, data)
    named = [row | {"images": [name]} for row, name in zip(rows, files, strict=True)]
    (path / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in named))
    table = pyarrow.Table.from_pylist(
        [row | {"images": [{"bytes": files[row["images"][0]]}]} for row in named]
    )
    with pyarrow.ipc.new_stream(str(path / "rows.arrow"), table.schema) as writer:
        writer.write_table(table, 100)  # as `datasets` writes images


def forms(path):
    return {
        "loose files": partial(convert, path / "rows.jsonl"),
        "Arrow": partial(convert, path / "rows.arrow"),
        "stored zip": partial(convert, path / "rows.jsonl", "--media-root", path / "stored.zip"),
        "deflated zip": partial(convert, path / "rows.jsonl", "--media-root", path / "deflated.zip"),
    }


def bench_sources(folder):
    count = 20_000
    path = made_once(folder / "forms", partial(write_forms, folder, count, 480))
    rounds = [{name: convert().seconds for name, convert in forms(path).items()} for _ in range(3)]
    rates = {name: count / min(seconds[name] for seconds in rounds) for name in rounds[0]}
    for name in list(rates)[1:]:
        report(
            f"convert, {name} against loose files", rates["loose files"], rates[name], "rows/s", target=0.8
        )
    shutil.rmtree(path / "out")


def bench_memory(folder):
    sizes = [made_once(folder / f"forms-{n}", partial(write_forms, folder, n, 48)) for n in (20_000, 200_000)]
    for name in ("Arrow", "stored zip"):
        small, large = (forms(path)[name]().peak_megabytes for path in sizes)
        print(
            f"peak memory of a process, {name}: {small:.0f} MB for 20,000 images, {large:.0f} MB for 200,000"
        )


def main(arguments=()):
    benchmarks = {
        "training": bench_training,
        "remote-images": bench_remote_images,
        "sources": bench_sources,
        "memory": bench_memory,
    }
    run_benchmarks(benchmarks, arguments)


if __name__ == "__main__":
    main(None)
