"""Long work by the ranks of a process group, during which no collective waits for more than a moment."""

import queue
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from typing import TypeVar

import torch.distributed as dist

from ..errors import UserError

T = TypeVar("T")
Message = TypeVar("Message")

_SECONDS_BETWEEN_ROUNDS = 0.25


def together(
    group: dist.ProcessGroup | None,
    work: Callable[[Callable[[Message], None]], T],
    receive: Callable[[Message], None] = lambda message: None,
) -> list[T]:
    """Run `work(post)` on every rank, and return all the results. Every rank must call this.

    The work runs in a thread while the ranks meet in short rounds, however unequal their shares are. What
    any rank posts reaches `receive` on all of them, and so does an error.
    """
    if group is None:
        return [work(receive)]
    outbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
    result: Future[T] = Future()
    abandoned = threading.Event()

    def post(message: Message) -> None:
        if abandoned.is_set():
            raise InterruptedError
        outbox.put(message)

    def run() -> None:
        try:
            result.set_result(work(post))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        while True:
            is_done = bool(wait([result], _SECONDS_BETWEEN_ROUNDS).done)
            error = result.exception() if is_done else None
            messages = [outbox.get() for _ in range(outbox.qsize())]
            rounds = _gathered(group, (is_done, error and (str(error) or repr(error)), messages))
            if error:
                raise error
            for rank, (_, failure, posted) in enumerate(rounds):
                if failure:
                    raise UserError(f"Rank {rank} failed while planning: {failure}")
                for message in posted:
                    receive(message)
            if all(done for done, _, _ in rounds):
                return _gathered(group, result.result())
    finally:
        abandoned.set()


def require_same(group: dist.ProcessGroup | None, values: Mapping[str, object]) -> None:
    """Raise on every rank, with the name, if any of the values differs between them."""
    first, *others = together(group, lambda post: values)
    for rank, theirs in enumerate(others, 1):
        if differing := [name for name in first if theirs.get(name) != first[name]]:
            raise UserError(
                f"Ranks 0 and {rank} differ in {' and '.join(differing)}, so they would follow different "
                "plans. Give every rank the same data, encoder and options."
            )


def _gathered(group: dist.ProcessGroup, value: T) -> list[T]:
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values
