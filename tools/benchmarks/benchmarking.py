"""What the benchmarks share: fair timing, a line of output, and inputs that look like real data."""

import functools
import io
import time
from collections.abc import Callable

import numpy as np
import skimage.data
from PIL import Image


def compare(
    baseline: Callable[[], object], ours: Callable[[], object], *, rounds: int = 5
) -> tuple[float, float]:
    """The best seconds of each. They take turns, so that a noisy neighbour slows both alike."""
    best = [float("inf")] * 2
    for _ in range(rounds):
        for side, function in enumerate((baseline, ours)):
            start = time.perf_counter()
            function()
            best[side] = min(best[side], time.perf_counter() - start)
    return best[0], best[1]


def report(
    what: str, baseline_rate: float, our_rate: float, unit: str, *, target: float | None = None
) -> None:
    ratio = our_rate / baseline_rate
    verdict = "" if target is None else f"  target {target:g}x {'met' if ratio >= target else 'MISSED'}"
    print(
        f"{what:<58} {baseline_rate:>12,.1f} -> {our_rate:>12,.1f} {unit:<10} {ratio:6.2f}x{verdict}",
        flush=True,
    )


@functools.cache
def _originals() -> list[Image.Image]:
    # Public-domain and CC0 photographs that ship inside scikit-image.
    names = ("astronaut", "chelsea", "coffee", "rocket")
    return [Image.fromarray(getattr(skimage.data, name)()) for name in names]


def photograph(width: int, height: int, seed: int) -> Image.Image:
    """A random crop of a real photograph, with sensor grain, so that it compresses like one at any size."""
    rng = np.random.default_rng(seed)
    original = _originals()[seed % len(_originals())]
    left, top, right, bottom = rng.uniform(0, 0.15, 4) * (*original.size, *original.size)
    box = (left, top, original.width - right, original.height - bottom)
    pixels = np.asarray(original.resize((width, height), Image.Resampling.BICUBIC, box), np.int16)
    grain = rng.integers(-4, 5, (height, width, 1), np.int16)
    return Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8))


def encoded_photograph(width: int, height: int, seed: int, image_format: str = "JPEG") -> bytes:
    file = io.BytesIO()
    photograph(width, height, seed).save(file, image_format, quality=90)
    return file.getvalue()
