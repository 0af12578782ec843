"""Keeping a loader worker's freed memory, for the processor's next call.

A processor allocates several arrays of tens of megabytes for each image. glibc takes such blocks from the
kernel and gives them back at once, and touching the fresh pages can take as long as the processing does.
"""

import ctypes
import functools
import platform

import torch

# The numbers of two of `mallopt`'s settings, from glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_MAX_IDLE_BYTES = 1 << 29


def reuse_freed_memory() -> None:
    """The setting holds for a whole process, so the trainer's own is left alone."""
    if torch.utils.data.get_worker_info() is not None:
        _configure_glibc()


@functools.cache
def _configure_glibc() -> None:
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)  # large blocks come from the heap too
        mallopt(_M_TRIM_THRESHOLD, _MAX_IDLE_BYTES)
