"""A guard around Energon's tar reader."""

import struct
import tarfile
from bisect import bisect_right
from typing import Any

from ..errors import DataError


class GuardedReader:
    """Names the shard when it is cut or its index is stale, and keeps the reader's memory flat."""

    def __init__(self, reader: Any) -> None:
        self._reader = reader

    def __len__(self) -> int:
        return len(self._reader)

    def __getitem__(self, index: int) -> Any:
        reader = self._reader
        try:
            sample = reader[index]
        except (tarfile.TarError, ValueError, IndexError, struct.error) as error:
            shard = bisect_right(reader.shard_count_cumsum, index) - 1
            raise DataError(
                "damaged_shard",
                f"{reader.shard_infos[shard].path}, sample {index - reader.shard_count_cumsum[shard] + 1}: "
                f"the shard is cut short, or has changed since it was indexed ({error}). "
                "Copy it again, or run `energon-chatml prepare` on its folder.",
            ) from None
        # tarfile remembers every header that it reads, again in every epoch.
        for tar in reader.itar_files_cache.values():
            tar.members.clear()
        return sample
