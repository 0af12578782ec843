"""A quicker and more careful front for Energon's tar reader."""

import os
import re
import struct
import tarfile
import weakref
from bisect import bisect_right
from functools import lru_cache
from typing import Any

from megatron.energon import SourceInfo
from megatron.energon.flavors.webdataset.config import skip_meta_re, split_name_re

from ..errors import DataError

_BLOCK = 512
_OPEN_SHARDS = 32


class ShardReader:
    """Reads a sample's plain members from a local tar with a few `pread`s, much sooner than tarfile.

    All else is left to Energon's reader: remote files, long names, and anything that looks wrong.
    """

    def __init__(self, reader: Any) -> None:
        self._reader = reader
        shards = reader.shard_infos
        self._open = lru_cache(_OPEN_SHARDS)(lambda number: _open_if_local(shards[number].path))

    def __len__(self) -> int:
        return len(self._reader)

    def __getitem__(self, index: int) -> Any:
        reader = self._reader
        number = bisect_right(reader.shard_count_cumsum, index) - 1
        shard, index_in_shard = reader.shard_infos[number], index - reader.shard_count_cumsum[number]
        try:
            tar = self._open(number)
            found = tar and tar.read(index_in_shard, reader.part_filter)
            if not found:
                return self._by_energon(index)
        except (tarfile.TarError, ValueError, IndexError, struct.error) as error:
            raise DataError(
                "damaged_shard",
                f"{shard.path}, sample {index_in_shard + 1}: the shard is cut short, or has changed since it "
                f"was indexed ({error}). Copy it again, or run `energon-chatml prepare` on its folder.",
            ) from None
        key, parts = found
        if not reader.sample_filter(f"{shard.name}/{key}"):
            return None
        names = tuple(f"{key}.{part}" for part in parts)
        source = SourceInfo(
            dataset_path=reader.base_path, index=index, shard_name=shard.name, file_names=names
        )
        return {
            "__key__": key,
            "__shard__": shard.name,
            "__restore_key__": ("Webdataset", index),
            "__sources__": (source,),
            **parts,
        }

    def _by_energon(self, index: int) -> Any:
        sample = self._reader[index]
        for tar in self._reader.itar_files_cache.values():
            tar.members.clear()  # tarfile remembers every header that it reads, again in every epoch
        return sample


class _LocalTar:
    def __init__(self, path: str) -> None:
        self._tar, self._index = map(self._descriptor, (path, f"{path}.idx"))

    def _descriptor(self, path: str) -> int:
        descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def read(self, index: int, is_wanted: Any) -> tuple[str, dict[str, bytes]] | None:
        """The sample's key and wanted parts, or None if it isn't plain."""
        offset, end = struct.unpack("<2Q", os.pread(self._index, 16, 8 * index))
        key, parts = None, {}
        while offset < end:
            header = os.pread(self._tar, _BLOCK, offset)
            # A regular file or a PAX header, with an octal size, and a name that needs no prefix.
            if (
                header[257:262] != b"ustar"
                or header[156] not in b"0x"
                or header[124] & 0x80
                or header[345:346] != b"\0"
            ):
                return None
            size, start = int(header[124:136].strip(b"\0 "), 8), offset + _BLOCK
            offset = start + -(-size // _BLOCK) * _BLOCK
            if offset > end:
                return None
            if header[156:157] == b"x":  # webdataset writes one for each member's fractional mtime
                if re.search(rb" (path|size|GNU\.sparse\.\w+)=", os.pread(self._tar, size, start)):
                    return None
                continue
            name = header[:100].partition(b"\0")[0].decode(errors="surrogateescape")
            match = split_name_re.match(name)
            if not match or skip_meta_re.match(name) or key not in (None, match[1]):
                return None
            key = match[1]
            if is_wanted(match[2]):
                parts[match[2]] = os.pread(self._tar, size, start)
                if len(parts[match[2]]) != size:
                    return None
        return None if key is None else (key, parts)


def _open_if_local(path: Any) -> _LocalTar | None:
    return _LocalTar(str(path)) if path.is_local() else None
