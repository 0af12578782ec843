"""Keeping several requests in flight, so that their waits overlap."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_flight(function: Callable[[T], R], items: Iterable[T], ahead: int = 32) -> Generator[R, None, None]:
    """Like `map`, in order, but threads are at work on up to `ahead` items before they are asked for."""
    waiting: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(ahead, thread_name_prefix="storage")
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) >= ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        # At a normal end no thread is left, so the caller may fork. An error waits for no request.
        pool.shutdown(wait=not waiting, cancel_futures=True)
