"""Seeded datasets for the loader benchmarks, and a timer for loaders."""

import functools
import gc
import logging
import pydoc_data.topics
import random
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil
from benchmarking import encoded_photograph, report

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests/support"))
from shards import chat

logging.getLogger("energon_chatml").setLevel(logging.ERROR)

AROUND_VGA = [(640, 480), (640, 427), (500, 375), (480, 640), (612, 612), (640, 360), (800, 600), (427, 640)]

#: Makes a loader, and says how much work one of its batches is.
Contender = tuple[Callable[[], Iterable[Any]], Callable[[Any], float]]


@functools.cache
def _words() -> list[str]:
    return " ".join(pydoc_data.topics.topics.values()).split()  # Python's own manual


def prose(rng: random.Random, words: int) -> str:
    start = rng.randrange(len(_words()) - words)
    return " ".join(_words()[start : start + words])


def chinese(rng: random.Random, words: int) -> str:
    return "".join(
        chr(0x4E00 + int(rng.paretovariate(0.4)) % 3000) + "，" * (rng.random() < 0.1)
        for _ in range(2 * words)
    )


def photographs(sizes: list[tuple[int, int]], count: int, image_format: str = "JPEG") -> list[bytes]:
    return [encoded_photograph(*sizes[seed % len(sizes)], seed, image_format) for seed in range(count)]


def chats(
    count: int,
    *,
    exchanges: tuple[int, int] = (1, 3),
    words: int = 60,
    text: Callable[[random.Random, int], str] = prose,
    photos: list[bytes] | None = None,
    images: int = 0,
    frames: int = 0,
) -> Iterator[dict[str, Any]]:
    rng = random.Random(0)
    for _ in range(count):
        turns = [
            text(rng, rng.randint(3, limit))
            for _ in range(rng.randint(*exchanges))
            for limit in (words // 2, 2 * words)
        ]
        turns[0] = "<image>" * images + "<video>" * bool(frames) + turns[0]
        video = rng.choices(photos or [], k=frames)
        yield chat(*turns, images=rng.choices(photos or [], k=images), videos=[video] if video else [])


def race(
    what: str,
    baseline: Contender,
    ours: Contender,
    unit: str,
    *,
    target: float | None = None,
    seconds: float = 2,
) -> None:
    report(what, *steady_rates([baseline, ours], seconds), unit, target=target)


def steady_rates(contenders: list[Contender], seconds: float) -> list[float]:
    """The better of two rates of each, taken in turns. A loader rests while it waits."""
    loaders = [make_loader() for make_loader, _ in contenders]
    running = [(iter(loader), work) for loader, (_, work) in zip(loaders, contenders, strict=True)]
    for batches, _ in running:
        next(batches)
    rounds = [[_steady_rate(batches, work, seconds) for batches, work in running] for _ in range(2)]
    for loader in loaders:
        end_workers(loader)
    del loaders, loader, running, batches
    gc.collect()
    return list(map(max, *rounds))


def end_workers(loader: Any) -> None:
    if hasattr(loader, "close"):
        loader.close()
    elif getattr(loader, "_iterator", None) is not None:  # Energon's workers outlive their iterator
        loader._iterator._shutdown_workers()


def _steady_rate(batches: Iterator[Any], work: Callable[[Any], float], seconds: float) -> float:
    _wait_until_workers_rest()
    for _ in range(6):  # the four that were prefetched, and the first that each worker makes afresh
        next(batches)
    start, done, count = time.perf_counter(), 0.0, 0
    while count % 2 or count < 4 or time.perf_counter() - start < seconds:  # two workers deliver in pairs
        done += work(next(batches))
        count += 1
    return done / (time.perf_counter() - start)


def _wait_until_workers_rest() -> None:
    workers = psutil.Process().children()
    while any(worker.status() == psutil.STATUS_RUNNING for worker in workers):
        time.sleep(0.02)
