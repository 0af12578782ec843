"""Random numbers and permutations that are pure functions of their inputs.

They need no memory, can be evaluated at any place, and don't change with numpy's version, as its generators
may. A run can so be resumed anywhere, on any machine.
"""

import numpy as np
from numpy.typing import ArrayLike

_ROUNDS = 4


def hashed(*values: ArrayLike) -> np.ndarray:
    """Well-mixed uint64 numbers, one for each element of the broadcast `values`, by SplitMix64."""
    state = np.zeros(1, np.uint64)
    for value in values:
        state = state + np.asarray(value).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state


def fractions(*values: ArrayLike) -> np.ndarray:
    """`hashed`, as numbers in [0, 1) that are coarse enough to be added to a count without rounding."""
    return (hashed(*values) >> np.uint64(48)) / 65536


def permuted(places: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """For each element, what stands at `place` in the random order of `range(size)` that `key` names.

    The numbers are laid out in a grid that is nearly square. Each round of a Feistel network shifts every
    row, and then every column, by a random amount. The grid has a few spare cells, and a number that lands
    in one goes through the network again.
    """
    heights = np.ceil(np.sqrt(sizes)).astype(np.int64)
    widths = -(-sizes // heights)
    rows, columns = np.divmod(places, widths)
    for step in range(_ROUNDS):
        columns = (columns + _shift(rows, keys, 2 * step)) % widths
        rows = (rows + _shift(columns, keys, 2 * step + 1)) % heights
    result = rows * widths + columns
    if (spare := result >= sizes).any():
        result[spare] = permuted(result[spare], sizes[spare], keys[spare])
    return result


def _shift(lines: np.ndarray, keys: np.ndarray, step: int) -> np.ndarray:
    state = ((lines * (2 * _ROUNDS) + step).view(np.uint64) + keys) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> np.uint64(32)) * np.uint64(0x94D049BB133111EB)
    return (state >> np.uint64(24)).view(np.int64)
