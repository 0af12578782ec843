"""Decoding images on one core: python tools/benchmarks/bench_decode.py [nested] [codec] [reduced]"""

import pickle
import sys
from collections.abc import Iterable

import numpy as np
import simplejpeg
import skimage.data
import torch
import transformers
from benchmarking import compare, encoded_photograph, report
from webdataset.autodecode import imagehandler

from energon_chatml import NestedImagesHandler
from energon_chatml.encoders.pixels import PixelSettings
from energon_chatml.media.images import Picture, encode_jpeg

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


def beside_codec(size: tuple[int, int]) -> None:
    """Our time as a multiple of libjpeg-turbo's, which decodes into memory that is ready for it."""
    images = [encoded_photograph(*size, seed) for seed in range(4)]
    part, pixels = pickle.dumps(images), np.zeros(3 * size[0] * size[1], np.uint8)
    floats = np.zeros((len(images), len(pixels)), np.float32)

    def with_codec() -> None:
        for data in images:
            simplejpeg.decode_jpeg(data, buffer=pixels)

    contenders = {
        "rgb8": lambda: NestedImagesHandler("rgb8")("jpgs", part),
        "torchrgb": lambda: NestedImagesHandler("torchrgb")("jpgs", part),
        "the codec and filling floats with a constant": lambda: (with_codec(), floats.fill(1)),
    }
    times = {name: compare(with_codec, function) for name, function in contenders.items()}
    multiples = ", ".join(f"{name} {ours / codec:.2f}x" for name, (codec, ours) in times.items())
    milliseconds = 1000 * times["rgb8"][0] / len(images)
    print(f"JPEG {size[0]}×{size[1]}: the codec takes {milliseconds:.2f} ms; {multiples}")


def reduced_beside_exact(what: str, images: list[bytes], size: tuple[int, int], target: float | None) -> None:
    exact, scaled = (
        PixelSettings(transformers.Qwen2VLImageProcessor(), reduces) for reduces in (False, True)
    )

    def resized(settings: PixelSettings) -> list[np.ndarray]:
        return [settings.resized(Picture.open(data), size[1], size[0]) for data in images]

    def at_an_eighth() -> None:
        for data in images:
            simplejpeg.decode_jpeg(data, min_height=1, min_width=1)

    seconds = compare(lambda: resized(exact), lambda: resized(scaled), rounds=3)
    report(
        f"{what} to {size[0]}×{size[1]}", *(len(images) / time for time in seconds), "images/s", target=target
    )
    pairs = zip(resized(exact), resized(scaled), strict=True)
    error = max(np.square(ours.astype(np.float32) - theirs).mean() for ours, theirs in pairs)
    decibels, floor = 10 * np.log10(255**2 / error), min(compare(at_an_eighth, at_an_eighth, rounds=1))
    print(f"  {decibels:.1f} dB at worst; the codec alone, at an eighth, gives {seconds[0] / floor:.2f}x")


def codec() -> None:
    for size in PHOTOGRAPHS:
        beside_codec(size)


def reduced() -> None:
    """The sizes are what Qwen2.5-VL gives 4000×3000 under budgets of 1,003,520 and 235,200 pixels."""
    photographs = [encoded_photograph(4000, 3000, seed) for seed in range(2)]
    # Enlarged photographs have no fine detail, which is what a reduced scale could lose.
    mosaic = encode_jpeg(np.tile(skimage.data.astronaut(), (6, 8, 1))[:3000, :4000], quality=90)
    reduced_beside_exact("12-megapixel photographs", photographs, (1148, 840), target=2.5)
    reduced_beside_exact("12-megapixel photographs", photographs, (560, 420), target=None)
    for size in ((1148, 840), (560, 420)):
        reduced_beside_exact("A mosaic of sharp photographs", [mosaic], size, target=None)


def nested() -> None:
    for size in PHOTOGRAPHS:
        measure("torchrgb", size, target=2)
    for size in [(64, 64), (224, 224), (4000, 3000)]:
        measure("torchrgb", size)
    for spec in ("torchrgb8", "rgb", "rgb8", "pil", "torchl", "torchrgba"):
        measure(spec, (640, 480))
    for image_format in ("PNG", "WEBP"):
        measure("torchrgb", (1280, 720), image_format)


PARTS = {part.__name__: part for part in (nested, codec, reduced)}


def main(names: Iterable[str] = PARTS) -> None:
    torch.set_num_threads(1)
    for name in names:
        PARTS[name]()


if __name__ == "__main__":
    main(sys.argv[1:] or PARTS)
