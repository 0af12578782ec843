"""Nested JPEGs to images, on one core: python tools/benchmarks/bench_decode.py"""

import pickle

import torch
from benchmarking import compare, encoded_photograph, report
from webdataset.autodecode import imagehandler

from energon_chatml import NestedImagesHandler

PHOTOGRAPHS = [(640, 480), (1024, 768), (1280, 720), (1920, 1080)]


def measure(
    spec: str, size: tuple[int, int], image_format: str = "JPEG", target: float | None = None
) -> None:
    count = max(1, min(500, 4_000_000 // (size[0] * size[1])))
    parts = [
        pickle.dumps([encoded_photograph(*size, seed, image_format) for seed in (n, n + 1)])
        for n in range(count)
    ]
    stock, ours = imagehandler(spec), NestedImagesHandler(spec)

    def with_webdataset() -> None:
        for part in parts:
            [stock("jpg", data) for data in pickle.loads(part)]

    def with_ours() -> None:
        for part in parts:
            ours("jpgs", part)

    rates = [2 * count / seconds for seconds in compare(with_webdataset, with_ours)]
    report(f"{image_format} {size[0]}×{size[1]} to {spec}", *rates, "images/s", target=target)


def main() -> None:
    torch.set_num_threads(1)
    for size in PHOTOGRAPHS:
        measure("torchrgb", size, target=2)
    for size in [(64, 64), (224, 224), (4000, 3000)]:
        measure("torchrgb", size)
    for spec in ("torchrgb8", "rgb", "rgb8", "pil", "torchl", "torchrgba"):
        measure(spec, (640, 480))
    for image_format in ("PNG", "WEBP"):
        measure("torchrgb", (1280, 720), image_format)


if __name__ == "__main__":
    main()
