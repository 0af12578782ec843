"""Running tasks on a Ray cluster whose nodes have this package and can reach the job's files."""

import contextlib
import logging
import socket
from collections.abc import Callable, Generator, Iterable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import urlsplit

from ..errors import UserError, import_extra
from .local import AnyTask, HasPlace

if TYPE_CHECKING:
    from ray import ObjectRef

T = TypeVar("T")

_RETRIES = 5  # of a task whose worker or node dies
_loaded: dict[str, Callable[[HasPlace], object]] = {}


def run_on_ray(
    work: Callable[[AnyTask], T], tasks: Iterable[AnyTask], workers: int | None, address: str
) -> Generator[T, None, None]:
    """Yield the results as they come. Without `workers`, every CPU of the cluster is kept busy."""
    ray = import_extra("ray", package="ray", extra="ray")
    running: dict[ObjectRef, str] = {}

    def collect() -> T:
        [reference], _ = ray.wait(list(running))
        place = running.pop(reference)
        try:
            return ray.get(reference)
        except ray.exceptions.RayTaskError as error:
            raise (error.cause if isinstance(error.cause, UserError | OSError) else error) from None
        except ray.exceptions.RayError as error:
            raise ChildProcessError(
                f"Ray gave up on {place} ({error}). Finished work is kept: run the same command again."
            ) from None

    with _connected(ray, address):
        # In a list, which Ray doesn't look into, so that a worker unpickles `work` once and not per task.
        shared = [ray.put(work)]
        remote = ray.remote(num_cpus=1, max_retries=_RETRIES)(_perform)
        try:
            for task in tasks:
                while len(running) >= (workers or 2 * ray.cluster_resources().get("CPU", 1)):
                    yield collect()
                running[remote.remote(shared, task)] = task.place
            while running:
                yield collect()
        finally:
            for reference in running:
                ray.cancel(reference, force=True)


def _perform(shared: "list[ObjectRef]", task: HasPlace) -> object:
    import ray

    name = shared[0].hex()
    if name not in _loaded:
        _loaded.clear()
        _loaded[name] = ray.get(shared[0])
    return _loaded[name](task)


@contextlib.contextmanager
def _connected(ray: ModuleType, address: str) -> Iterator[None]:
    """Join a running cluster, and never start one. A connection that the caller has made is left open."""
    if ray.is_initialized():
        yield
        return
    try:
        if address != "auto":
            _knock(address)
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError) as error:
        raise UserError(
            f"No Ray cluster answers at {address!r} ({error}). Give a running one's HOST:PORT, or 'auto'."
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


def _knock(address: str) -> None:
    """Ray itself would keep trying a wrong address for minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if not (parts.hostname and parts.port):
        raise ValueError("it names no host and port")
    socket.create_connection((parts.hostname, parts.port), timeout=10).close()
