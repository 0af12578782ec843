"""`convert` against the scripts that it replaces: python tools/benchmarks/bench_convert.py [NAME...]

It needs 15 GB of scratch space.
"""

import json
import random
import shutil
from functools import partial

import av
import numpy as np
from benchmarking import compare, encoded_photograph, photograph, report
from by_hand import video_frames
from whole_process import BY_HAND, OURS, made_once, run, run_benchmarks

from energon_chatml.media.video import sample_video

ROWS = 100_000
ENGLISH = "the a cat table red on is what two near picture shows person holding small street of and".split()  # noqa: SIM905
CHINESE = list("的一是在不了有和人这中大为上个国我以要他时来用们生到作地于出就分对成会可主发年动")


def images(folder, count, width, height, image_format="JPEG"):
    def make(path):
        path.mkdir(exist_ok=True)
        for seed in range(count):
            (path / f"{seed}.img").write_bytes(encoded_photograph(width, height, seed, image_format))

    made = made_once(folder / f"{count}-{width}x{height}-{image_format}", make)
    return [f"{made.name}/{seed}.img" for seed in range(count)]


def chats(path, count, pictures, *, per_row=1, turns=2, words=ENGLISH):
    def rows():
        rng = random.Random(0)
        texts = [" ".join(rng.choices(words, k=rng.randint(5, 70))) for _ in range(5000)]
        for number in range(count):
            messages = [{"from": ("human", "gpt")[n % 2], "value": rng.choice(texts)} for n in range(turns)]
            messages[0]["value"] = "<image>\n" * per_row + messages[0]["value"]
            row = {"id": number, "images": rng.choices(pictures, k=per_row), "conversations": messages}
            yield json.dumps(row, ensure_ascii=False)

    def make(unfinished):
        is_array = path.suffix == ".json"
        with open(unfinished, "w") as file:
            file.write("[" * is_array)
            file.writelines(("," * (is_array and n > 0)) + row + "\n" for n, row in enumerate(rows()))
            file.write("]" * is_array)

    return made_once(path, make)


def convert(source, *options):
    return run(
        [*OURS, "convert", source, "-o", source.parent / "out", "--workers", 2, *options],
        source.parent / "out",
    )


def by_hand(script, source):
    return run([*BY_HAND, script, source, source.parent / "out"], source.parent / "out")


def bench_images(folder):
    pictures = images(folder, 2000, 640, 480)
    source = chats(folder / "images.jsonl", ROWS, pictures)
    ours = convert(source).seconds
    copying = by_hand("copy_images", source).seconds
    report("100,000 image chats, against copying bytes", ROWS / copying, ROWS / ours, "rows/s", target=4)
    encoding = by_hand("reencode_images", chats(folder / "some.jsonl", ROWS // 25, pictures)).scaled(25)
    report(
        "  against re-encoding (scaled from 4,000 rows)", ROWS / encoding, ROWS / ours, "rows/s", target=20
    )
    shutil.rmtree(folder / "out")


def bench_memory(folder):
    pictures = images(folder, 2000, 32, 24)
    for suffix in ("jsonl", "json"):
        small, large = (convert(chats(folder / f"{n}.{suffix}", n, pictures)) for n in (ROWS, 10 * ROWS))
        print(
            f"peak memory of a process, .{suffix}: {small.peak_megabytes:.0f} MB for 100,000 rows "
            f"({small.seconds:.1f} s), {large.peak_megabytes:.0f} MB for 1,000,000 ({large.seconds:.1f} s); "
            "target: within 20%, and under 500 MB"
        )


def write_video(path, *, width, height, seconds, codec="libx264"):
    """A slow pan over a photograph, with changing grain, at the encoder's default settings."""
    scene = np.asarray(photograph(2 * width, height + 8, 0), np.int16)
    grain = np.random.default_rng(0).integers(-2, 3, (height + 64, width, 1), np.int16)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 30, width=width, height=height)
        stream.bit_rate = 3 * width * height
        for index in range(30 * seconds):
            left, shift = abs(index * 2 % (2 * width) - width), index * 37 % 64
            pixels = (scene[:height, left : left + width] + grain[shift : shift + height]).clip(0, 255)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.astype(np.uint8), format="rgb24")))
        container.mux(stream.encode())


def bench_video(folder):
    (frames := folder / "frames").mkdir(exist_ok=True)
    for name, width, height, seconds, codec, max_frames in [
        ("360p.mp4", 640, 360, 20, "libx264", 128),
        ("720p.mp4", 1280, 720, 10, "libx264", 128),
        ("1080p.mp4", 1920, 1080, 5, "libx264", 128),
        ("480p.avi", 640, 480, 10, "mpeg4", 128),
        ("long.mp4", 640, 360, 300, "libx264", 128),
        ("long.mp4", 640, 360, 300, "libx264", 16),
    ]:
        make = partial(write_video, width=width, height=height, seconds=seconds, codec=codec)
        path = made_once(folder / name, make)
        times = compare(
            partial(video_frames, path, frames, max_frames=max_frames),
            partial(sample_video, path, max_frames=max_frames),
            rounds=3 if seconds < 60 else 1,
        )
        what = f"video, {width}x{height} {codec}, {seconds} s, at most {max_frames} frames"
        report(
            what, *(seconds / time for time in times), "video s/s", target=2.5 if max_frames == 16 else None
        )


def bench_wide(folder):
    """Inputs that nothing was tuned to, against the script that copies bytes and checks nothing."""
    usual = images(folder, 2000, 640, 480)
    for what, count, pictures, options in [
        ("10 rows", 10, usual, {}),
        ("thumbnails", 20_000, images(folder, 2000, 32, 24), {}),
        ("12-megapixel photographs", 500, images(folder, 8, 4000, 3000), {}),
        ("1080p PNG", 500, images(folder, 8, 1920, 1080, "PNG"), {}),
        ("WebP", 10_000, images(folder, 50, 640, 480, "WEBP"), {}),
        ("16 images in a row", 1500, usual, {"per_row": 16}),
        ("200-turn chats", 3000, usual, {"per_row": 0, "turns": 200}),
        ("Chinese text", 50_000, usual, {"per_row": 0, "words": CHINESE}),
    ]:
        source = chats(folder / f"{what}.jsonl", count, pictures, **options)
        times = by_hand("copy_images", source).seconds, convert(source).seconds
        report(f"convert, {what} ({count:,})", *(count / time for time in times), "rows/s")


def main(arguments=()):
    benchmarks = {"images": bench_images, "video": bench_video, "memory": bench_memory, "wide": bench_wide}
    run_benchmarks(benchmarks, arguments)


if __name__ == "__main__":
    main(None)
