"""Arrays in recycled memory.

The C allocator hands large blocks back to the kernel, and touching fresh pages again takes longer than
decoding a JPEG into them. So the memory of an array that nothing refers to any more is kept for the next.
"""

import math
import weakref

import numpy as np

_SMALLEST_BYTES = 1 << 17
_MAX_IDLE_BYTES = 1 << 28
_idle: dict[int, list[np.ndarray]] = {1 << power: [] for power in range(17, 28)}  # by size


def recycled(shape: tuple[int, ...], dtype: type[np.generic]) -> np.ndarray:
    """Like `np.empty`. The array is the caller's for as long as it, or any view of it, is in use."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    capacity = 1 << (size - 1).bit_length()
    if size < _SMALLEST_BYTES or capacity not in _idle:
        return np.empty(shape, dtype)
    try:
        block = _idle[capacity].pop()
    except IndexError:
        block = np.empty(capacity, np.uint8)
    # Through a memoryview, so that views refer to `array` and not past it to `block`.
    array = np.frombuffer(block.data[:size], dtype)
    weakref.finalize(array, _keep, block).atexit = False
    return array.reshape(shape)


def _keep(block: np.ndarray) -> None:
    if len(block) + sum(size * len(blocks) for size, blocks in _idle.items()) <= _MAX_IDLE_BYTES:
        _idle[len(block)].append(block)
