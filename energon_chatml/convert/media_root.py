"""Finding the file that a row names: on a disk, in a bucket, or inside a zip or tar archive."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .. import storage
from ..media.file_names import EXTENSIONS, MediaKind
from ..storage import ReadablePath, VirtualPath
from ..storage.archives import ArchivePath, packed_folder, through_archives

IN_BUCKET = re.compile("(s3|msc)://", re.IGNORECASE)
#: The request that finds an object brings all of it along, up to this size.
_FETCHED_BYTES = 16 << 20
_REMEMBERED_FOLDERS = 4096


class VirtualFile(NamedTuple):
    """A file or folder in a bucket or an archive."""

    path: VirtualPath
    #: Its content, if that came with finding it.
    data: bytes | None = None

    def __str__(self) -> str:
        return str(self.path)


class MediaRoot:
    """The folder from which a source's paths start. It may be used from several threads."""

    def __init__(self, folder: ReadablePath) -> None:
        self.folder, self._text = folder, str(folder)
        self._inside_archive = (f"{folder}/",) if isinstance(folder, ArchivePath) else ()
        self._archived: dict[tuple[str, bool], ArchivePath | None] = {}

    def join(self, name: str) -> str:
        return name if IN_BUCKET.match(name) else os.path.join(self._text, name)

    def is_remote(self, name: str) -> bool:
        return bool(IN_BUCKET.match(self.join(name)))

    def find(self, name: str, kind: MediaKind) -> str | VirtualFile | None:
        """A local file's path is a plain string, since rows name millions of them."""
        for path in map(self.join, _spellings(name, kind)):
            is_local = not IN_BUCKET.match(path)
            if is_local and not path.startswith(self._inside_archive) and os.path.exists(path):
                return path
            if found := self._find_elsewhere(path, kind, is_local=is_local):
                return found
        return None

    def _find_elsewhere(self, path: str, kind: MediaKind, *, is_local: bool) -> str | VirtualFile | None:
        if "\0" in path:
            return None
        folder, _, name = path.rpartition("/")
        folder = folder or "/"
        # Once a folder has turned out to be packed, a bucket isn't asked for its loose files any more.
        archived = self._archive_of(folder, by_name=True) or self._archived.get((folder, False))
        if archived and (found := _fetch(archived / name, kind)):
            return found
        if not is_local and (found := _fetch(storage.as_path(path), kind)):
            return found
        packed = None if archived else self._archive_of(folder, by_name=False)
        return _fetch(packed / name, kind) if packed else None

    def _archive_of(self, folder: str, *, by_name: bool) -> ArchivePath | None:
        """`folder` as a place in an archive that its path names, or else in one that stands in for it."""
        if (folder, by_name) in (known := self._archived):
            return known[folder, by_name]
        path = storage.as_path(folder)
        try:
            found = through_archives(path) if by_name else packed_folder(path, below=self.folder)
        except OSError as error:
            if isinstance(error, storage.StorageError):
                raise
            found = None  # a name that is too long, or a folder that we may not look into
        if len(known) >= _REMEMBERED_FOLDERS:
            self._archived = known = {}
        known[folder, by_name] = archived = found if isinstance(found, ArchivePath) else None
        return archived


def _fetch(path: ReadablePath, kind: MediaKind) -> str | VirtualFile | None:
    if isinstance(path, Path):  # from a profile that stands for a local folder
        return str(path) if path.exists() else None
    try:
        return VirtualFile(path, path.read_if_small(_FETCHED_BYTES))
    except FileNotFoundError:
        return VirtualFile(path) if kind == "video" and path.is_dir() else None
    except storage.StorageError:
        raise
    except OSError:  # whoever reads it will meet the same damage, and name it
        return VirtualFile(path)


def _spellings(name: str, kind: MediaKind) -> Iterator[str]:
    yield name
    # A list made on Windows, a stray space in a cell, or an id without its extension.
    if (tidy := name.strip().replace("\\", "/")) != name:
        yield tidy
    for extension in EXTENSIONS[kind]:
        yield f"{tidy}.{extension}"
        yield f"{tidy}.{extension.upper()}"
