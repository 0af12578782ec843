"""The planner: python tools/benchmarks/bench_plan.py [balance|fill|scale|measuring|loading...]"""

import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from bench_data import AROUND_VGA, chats, photographs, race
from benchmarking import compare, report
from chat_models import qwen_chat_tokenizer, qwen_processor
from megatron import energon
from mixes import MODELS, lognormal, plan_of, records, vision_mix
from shards import write_dataset

from energon_chatml import ChatMLTaskEncoder, build_data_loader
from energon_chatml.encoders.packing import pack
from energon_chatml.loading import table
from energon_chatml.planning.steps import Steps, StepShape

RANKS = 64


def balance(scratch: Path) -> None:
    """The baseline packs buffers of 2,000 and gives each rank its own packs, as stock Energon does."""
    for capacity in (16_384, 32_768):
        sizes = vision_mix(300_000, capacity)
        plan, buffers = plan_of(sizes, capacity=capacity), range(0, len(sizes) - 2000, 2000)
        packs = [
            start + np.array(one)
            for start in buffers
            for one in pack(sizes["width"][start:][:2000].tolist(), capacity)
        ]
        for model in MODELS:
            costs = model(sizes)
            by_rank = np.array(
                [costs[one].sum() for one in packs[: len(packs) // (4 * RANKS) * 4 * RANKS]]
            ).reshape(RANKS, -1)
            line = f"{capacity:>6} tokens, {model.parameters / 1e9:.2f} B:"
            for count, grouped in ((4, False), (2, False), (1, False), (1, True)):
                loads = by_rank.reshape(RANKS, -1, count).sum(axis=2)
                steps = Steps(plan, StepShape(RANKS * count, 1, RANKS), model, group_by_cost=grouped)
                before, now = loads.mean() / loads.max(axis=0).mean(), steps.busy_share(range(256 // count))
                line += f"  at {count}{' grouped' * grouped} {before:.1%} -> {now:.1%}"
            print(line)
    steps = Steps(plan_of(vision_mix(100_000, 16_384)), StepShape(256, 4, 8), MODELS[0], pads_to_longest=True)
    sorted_widths = np.array(
        [rows.sizes["width"][steps.batches(rows)] for rows in map(steps.rows, range(300))]
    )
    as_drawn = steps.plan.rows(0, 300 * 256).sizes["width"].reshape(-1, 4)
    wastes = (1 - widths.mean() / widths.max(axis=-1).mean() for widths in (as_drawn, sorted_widths))
    print("Padding in unpacked batches of 4, in steps of 256: {:.1%} -> {:.1%}".format(*wastes))


def fill(scratch: Path) -> None:
    rng = np.random.default_rng(0)
    for capacity in (2048, 8192, 32_768, 131_072, 1 << 20):
        mixes = {
            "the mix": vision_mix(200_000, capacity),
            "chats": records(lognormal(rng, 600, 1, 200_000).clip(1, capacity)),
            "20,000 of about 200": records(rng.integers(180, 221, 20_000)),
        }
        fills = []
        for name, sizes in mixes.items():
            rows = plan_of(sizes, capacity=capacity).rows(
                0, min(8192, 600_000 * int(sizes["width"].mean()) // capacity)
            )
            fills.append(f"{name} {rows.sizes['width'].sum() / len(rows) / capacity:.2%}")
        print(f"{capacity:>9,} tokens: {', '.join(fills)}")


def scale(scratch: Path) -> None:
    """10,000 shards that are links to one, so that measuring one of them gives the lengths of all."""
    lengths = vision_mix(1100, 16_384)["width"][:1000]
    data = write_dataset(scratch / "data", [{"json": {"text": " word" * int(count)}} for count in lengths])
    names = [f"shard-{number}.tar" for number in range(10_000)]
    for name in names[1:]:
        for suffix in ("", ".idx"):
            os.link(data / f"shard-0.tar{suffix}", data / f"{name}{suffix}")
    (data / ".nv-meta/.info.json").write_text(json.dumps({"shard_counts": dict.fromkeys(names, 1000)}))
    (data / ".nv-meta/split.yaml").write_text(json.dumps({"split_parts": {"train": ["shard-{0..9999}.tar"]}}))
    for stage in ("plan", "resume"):
        subprocess.run([sys.executable, "-W", "ignore", __file__, "--stage", stage, scratch], check=True)


def scale_stage(stage: str, scratch: Path) -> None:
    encoder = ChatMLTaskEncoder(qwen_chat_tokenizer(), seq_length=16_384)
    settings = {
        "batch_size": 1,
        "pack": True,
        "global_batch_size": 256,
        "rank": 5,
        "world_size": 64,
        "epochs": 1,
    }
    if stage == "plan":
        measure, first = table.measure, []

        def as_the_first(members, chunk):
            first[:] = first or measure(members, chunk)
            return chunk.number, first[1]

        table.measure, settings["num_workers"] = as_the_first, 0
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    loader = build_data_loader(
        scratch / "data", encoder, cache_dir=scratch / "cache", start_row=256 * 4321, **settings
    )
    if stage == "resume":
        next(iter(loader))
    seconds = time.perf_counter() - start
    peak = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) - before
    if stage == "plan":
        print(f"10 million samples planned in {seconds:.1f} s, at {peak / 1e7:.1f} bytes each")
    else:
        workers = [round(child.memory_full_info().uss / 1e6) for child in psutil.Process().children()]
        print(
            f"The first batch of step 4,321 after {seconds:.2f} s; the trainer grew by {peak / 1e6:.0f} MB, "
            f"and the workers have {workers} MB"
        )


def measuring(scratch: Path) -> None:
    """On one core. ms-swift gets its rows and images in memory, and we read ours from shards."""
    os.environ["LOG_LEVEL"] = "ERROR"  # ms-swift's
    from swift.model import get_processor
    from swift.template import get_template
    from tiny_models import tiny_qwen_vl

    processor = qwen_processor()
    processor.save_pretrained(scratch / "model")
    tiny_qwen_vl(processor).config.save_pretrained(scratch / "model")
    template = get_template(
        get_processor(str(scratch / "model"), model_type="qwen2_5_vl"), template_type="qwen2_5_vl"
    )
    template.set_mode("train")
    encoder = ChatMLTaskEncoder(processor, seq_length=8192)
    for name, images, theirs, target in (("image", 1, 60, 25), ("text", 0, 1000, 3)):
        samples = list(chats(3000, photos=photographs(AROUND_VGA, 64 * images), images=images))
        path = write_dataset(scratch / name, samples)

        def swift(samples=samples[:theirs]):
            for sample in samples:
                row = {"messages": [dict(turn) for turn in sample["json"]["conversations"]]}
                template.encode(row | {"images": pickle.loads(sample["jpgs"])} if "jpgs" in sample else row)

        def ours(path=path):
            build_data_loader(
                path, encoder, batch_size=1, num_workers=0, cache_dir=tempfile.mkdtemp(dir=scratch)
            )

        seconds = compare(swift, ours, rounds=3)
        report(
            f"Measuring {name} chats",
            theirs / seconds[0],
            len(samples) / seconds[1],
            "samples/s",
            target=target,
        )


def loading(scratch: Path) -> None:
    """The baseline is stock Energon with our encoder, which reads runs of 32 samples in order."""
    encoder = ChatMLTaskEncoder(qwen_processor(), seq_length=2048, pixels="uint8")
    for name, images, shard_size in (("text", 0, 5000), ("text", 0, 4), ("image", 1, 1000)):
        samples = chats(
            6000 if images else 40_000, photos=photographs(AROUND_VGA, 64 * images), images=images
        )
        path = write_dataset(scratch / f"{name}{shard_size}", samples, shard_size=shard_size)
        shards = list(path.glob("*.tar"))
        build_data_loader(path, encoder, batch_size=8, cache_dir=scratch / "cache")
        os.sync()

        def cold(loader, shards=shards):
            for shard in shards:
                for file in (shard, f"{shard}.idx"):
                    with open(file, "rb") as opened:
                        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return loader

        def stock(path=path):
            config = energon.WorkerConfig(rank=0, world_size=1, num_workers=2)
            settings = {"batch_size": 8, "shuffle_buffer_size": 100, "max_samples_per_sequence": 32}
            dataset = energon.get_train_dataset(path, worker_config=config, task_encoder=encoder, **settings)
            return energon.get_savable_loader(dataset, gc_collect_every_n_steps=1000)

        def ours(path=path):
            return build_data_loader(path, encoder, batch_size=8, cache_dir=scratch / "cache")

        what = f"{name} chats in {len(shards):,} shards, from a cold page cache"
        race(
            what,
            (lambda: cold(stock()), lambda _: 8),
            (lambda: cold(ours()), lambda _: 8),
            "samples/s",
            target=0.9,
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--stage"]:
        scale_stage(sys.argv[2], Path(sys.argv[3]))
    else:
        sys.path.append(str(Path(__file__).parents[1] / "examples"))
        for part in sys.argv[1:] or ("balance", "fill", "scale", "measuring", "loading"):
            with tempfile.TemporaryDirectory() as folder:
                globals()[part](Path(folder))
