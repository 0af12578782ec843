"""Running tasks in forked processes, none of which outlives the caller, however that ends.

concurrent.futures can't stop a running task, and leaves its workers behind when the caller is killed.
"""

import contextlib
import gc
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Protocol, TypeVar, cast

from ..errors import UserError


class HasPlace(Protocol):
    @property
    def place(self) -> str:
        """What the task reads, for the message if its worker dies."""


AnyTask = TypeVar("AnyTask", bound=HasPlace)
T = TypeVar("T")

# Forked workers start at once, share the loaded tokenizer, and need no `__main__` guard in users' scripts.
_CONTEXT = multiprocessing.get_context("fork")


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_locally(
    work: Callable[[AnyTask], T], tasks: Iterable[AnyTask], workers: int
) -> Generator[T, None, None]:
    """Yield the results as they come. A worker is started only when a task is waiting for one."""
    processes: dict[Connection, BaseProcess] = {}
    busy: dict[Connection, str] = {}

    @contextlib.contextmanager
    def talking_to(connection: Connection) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            processes[connection].join()
            raise _died(processes[connection].exitcode or 0, busy[connection]) from None

    def collect() -> list[T]:
        results = []
        for connection in cast(list[Connection], wait(list(busy))):
            with talking_to(connection):
                result = connection.recv()
            if isinstance(result, BaseException):
                raise result
            del busy[connection]
            results.append(result)
        return results

    try:
        for task in tasks:
            results = collect() if len(busy) == workers else []
            connection = next((idle for idle in processes if idle not in busy), None)
            if connection is None:
                connection, theirs = _CONTEXT.Pipe()
                process: BaseProcess = _CONTEXT.Process(target=_serve, args=(work, theirs), daemon=True)
                process.start()
                processes[connection] = process
                theirs.close()
            busy[connection] = task.place
            with talking_to(connection):
                connection.send(task)
            yield from results
        while busy:
            yield from collect()
    finally:
        for process in processes.values():
            process.kill()
        for connection, process in processes.items():
            process.join()
            connection.close()


def _serve(work: Callable[[AnyTask], object], connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the caller's to handle
    gc.freeze()  # or each collection would walk, and so copy, all that the caller had imported
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    while True:
        try:
            result = work(connection.recv())
        except (UserError, OSError) as error:
            result = error
        except Exception:
            result = RuntimeError(f"A worker failed:\n{traceback.format_exc()}")
        connection.send(result)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _died(exit_code: int, place: str) -> OSError:
    cause = signal.strsignal(-exit_code) if exit_code < 0 else f"exit status {exit_code}"
    return ChildProcessError(
        f"A worker died ({cause}) while reading {place}. Finished work is kept: run the same command again, "
        "with fewer --workers if memory ran out."
    )
