"""Getting a batch's tensors from a loader worker to the trainer without copying them.

torch moves each tensor into a fresh /dev/shm file. For pixels, the page faults of that cost more than
decoding does. Here a worker writes large tensors into a few buffers that both processes keep mapped, and
takes a buffer again once the trainer has let go of its tensor. They are memfd files, so a container's small
/dev/shm doesn't limit them. Small tensors simply travel in the pipe.
"""

import math
import mmap
import os
import uuid
import weakref
from collections.abc import Callable
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Protocol

import numpy as np
import torch

from ..media.buffers import recycled

_SMALLEST_SHARED_BYTES = 1 << 18
_MAX_BUFFERS = 32  # if the trainer holds on to more batches than this, further ones go through the pipe
_HEADER_BYTES = mmap.PAGESIZE  # its first byte is 1 while the trainer has the tensor


class _SentDescriptor(Protocol):
    """What multiprocessing's `DupFd` returns."""

    def detach(self) -> int: ...


class _Buffer:
    def __init__(self, size: int) -> None:
        self.id = uuid.uuid4().int
        self.size = size
        self.unsent_descriptor: int | None = os.memfd_create("energon_chatml")
        os.ftruncate(self.unsent_descriptor, _HEADER_BYTES + size)  # only touched pages take memory
        self.memory = mmap.mmap(self.unsent_descriptor, 0)
        self.address = _bytes_of(self.memory).ctypes.data
        #: A weak reference to the array that uses the buffer in this process.
        self.user: Callable[[], np.ndarray | None] = lambda: None

    @property
    def is_free(self) -> bool:
        return self.user() is None and not self.memory[0]


_own_buffers: list[_Buffer] = []
_workers_buffers: dict[int, tuple[int, mmap.mmap]] = {}  # by buffer id: the worker's pid, and the memory
os.register_at_fork(after_in_child=_own_buffers.clear)
os.register_at_fork(after_in_child=_workers_buffers.clear)


class _Outbound(torch.Tensor):
    """An ordinary tensor, except in how multiprocessing pickles it. It arrives as a plain one."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


def allocate(shape: tuple[int, ...], dtype: type[np.generic]) -> np.ndarray:
    """Uninitialised memory for a tensor of a batch, to be filled and then given to `outbound`."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _SMALLEST_SHARED_BYTES or not _in_worker() or not hasattr(os, "memfd_create"):
        return recycled(shape, dtype)
    buffer = next((buffer for buffer in _own_buffers if size <= buffer.size and buffer.is_free), None)
    if buffer is None:
        if len(_own_buffers) == _MAX_BUFFERS:
            return recycled(shape, dtype)
        buffer = _Buffer(max(4 * size, 1 << 28))
        _own_buffers.append(buffer)
    whole = _bytes_of(buffer.memory)
    buffer.user = weakref.ref(whole)  # every view keeps `whole` alive
    return whole[:size].view(dtype).reshape(shape)


def outbound(array: np.ndarray) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.as_subclass(_Outbound) if _in_worker() else tensor


def forget_ended_workers() -> None:
    """Unmap the buffers of workers that have ended. A tensor that is still in use keeps its own."""
    for buffer_id, (pid, _) in list(_workers_buffers.items()):
        try:
            os.kill(pid, 0)
        except OSError:
            _workers_buffers.pop(buffer_id, None)


def _in_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None


def _bytes_of(memory: mmap.mmap) -> np.ndarray:
    return np.frombuffer(memory, np.uint8, offset=_HEADER_BYTES)


def _send(tensor: _Outbound) -> tuple[Callable[..., torch.Tensor], tuple[object, ...]]:
    array = tensor.numpy()
    buffer = next((buffer for buffer in _own_buffers if buffer.address == tensor.data_ptr()), None)
    if buffer is None or buffer.memory[0] or not tensor.is_contiguous():
        return torch.from_numpy, (array,)
    buffer.memory[0] = 1
    descriptor = None
    if buffer.unsent_descriptor is not None:
        descriptor = DupFd(buffer.unsent_descriptor)
        os.close(buffer.unsent_descriptor)
        buffer.unsent_descriptor = None
    return _receive, (buffer.id, os.getpid(), descriptor, array.shape, array.dtype)


def _receive(
    buffer_id: int, pid: int, descriptor: _SentDescriptor | None, shape: tuple[int, ...], dtype: np.dtype
) -> torch.Tensor:
    if descriptor is not None:
        forget_ended_workers()
        with open(descriptor.detach(), "r+b") as file:
            _workers_buffers[buffer_id] = pid, mmap.mmap(file.fileno(), 0)
    if buffer_id not in _workers_buffers:
        raise RuntimeError(f"The loader worker with pid {pid} ended before its batch was read.")
    _, memory = _workers_buffers[buffer_id]
    whole = _bytes_of(memory)
    weakref.finalize(whole, _release, memory, os.getpid()).atexit = False
    return torch.from_numpy(whole[: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape))


def _release(memory: mmap.mmap, receiver_pid: int) -> None:
    if os.getpid() == receiver_pid:  # not a forked child's copy of the tensor
        memory[0] = 0


ForkingPickler.register(_Outbound, _send)
