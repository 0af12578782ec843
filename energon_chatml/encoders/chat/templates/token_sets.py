"""Finding a few special tokens among many ids."""

from collections.abc import Iterable

import numpy as np


class TokenSet:
    """Called with ids, it gives what `np.isin` would. It looks them up in a table, which is much quicker."""

    def __init__(self, token_ids: Iterable[int]) -> None:
        members = list(token_ids)
        # The last entry stays False, and stands for every higher id.
        self._table = np.zeros(max(members, default=0) + 2, bool)
        self._table[members] = True

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        return self._table.take(ids, mode="clip")
