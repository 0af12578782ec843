"""Going through folders and globs in the same order on a disk, in a bucket and inside an archive."""

import functools
import glob
import os
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from .. import storage
from ..media.file_names import natural_order
from ..storage import FileInfo, ReadablePath, VirtualPath
from ..storage.archives import through_archives

#: A folder, the names of its subfolders, and those of its files.
Step = tuple[ReadablePath, list[str], list[str]]


class Tree:
    """A folder and all that is under it. A bucket is asked for its listing only once."""

    def __init__(self, top: ReadablePath, ignore: Collection[ReadablePath] = ()) -> None:
        self.top, self._ignore = top, ignore

    def walk(self) -> Iterator[Step]:
        """Each folder from the top down, with its names in natural order.

        The caller may remove subfolders from their list, and they are then left alone. So are hidden ones.
        """
        steps = self._walk_disk(self.top) if isinstance(self.top, Path) else self._walk_listing(self.top)
        for parent, folders, names in steps:
            folders.sort(key=natural_order)
            yield parent, folders, sorted(names, key=natural_order)
            folders[:] = [name for name in folders if not is_hidden(name)]

    def info(self, parent: ReadablePath, name: str) -> FileInfo:
        """Of a file that `walk` gave. A broken link has its own size and time."""
        if isinstance(parent, VirtualPath):
            return self._files[parent][name]
        return storage.local_info(os.lstat(os.path.join(parent, name)))

    def _walk_disk(self, top: Path) -> Iterator[Step]:
        seen = {os.path.realpath(path) for path in self._ignore if isinstance(path, Path)}
        seen.discard(os.path.realpath(top))

        def fail(error: OSError) -> None:
            raise error

        for parent, folders, names in os.walk(top, onerror=fail, followlinks=True):
            real = os.path.realpath(parent)
            if real in seen:
                folders.clear()
                continue
            seen.add(real)
            yield Path(parent), folders, [name for name in names if os.path.join(real, name) not in seen]

    def _walk_listing(self, parent: VirtualPath) -> Iterator[Step]:
        folders = [name for name in self._subfolders[parent] if parent / name not in self._ignore]
        ignored = {path.name for path in self._ignore if path.parent == parent}
        yield parent, folders, [name for name in self._files.get(parent, ()) if name not in ignored]
        for name in folders:
            yield from self._walk_listing(parent / name)

    @functools.cached_property
    def _files(self) -> dict[ReadablePath, dict[str, FileInfo]]:
        by_folder = defaultdict[str, dict[str, FileInfo]](dict)
        for path, info in storage.list_files(self.top, recursive=True).items():
            folder, _, name = path.rpartition("/")
            by_folder[folder][name] = info
        return {self.top / folder: files for folder, files in by_folder.items()}

    @functools.cached_property
    def _subfolders(self) -> dict[ReadablePath, set[str]]:
        subfolders = defaultdict[ReadablePath, set[str]](set)
        for folder in self._files:
            while folder != self.top and folder.name not in subfolders[folder.parent]:
                subfolders[folder.parent].add(folder.name)
                folder = folder.parent
        return subfolders


def is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


def matches(pattern: ReadablePath) -> dict[ReadablePath, FileInfo | None]:
    """The files and folders that a glob matches, in natural order, with what a listing said of each file."""
    top = pattern
    while glob.has_magic(str(top)) and top.name:
        top = top.parent
    if top == pattern:
        return {}
    below = str(pattern)[len(str(top)) :].lstrip("/")
    top = through_archives(top)
    if isinstance(top, Path):
        return {
            top / name: None
            for name in sorted(glob.glob(below, root_dir=top, recursive=True), key=natural_order)
        }
    from wcmatch import glob as matcher

    files = storage.list_files(top, recursive=True)
    names, above = set(files), set(files)
    while above := {posixpath.dirname(name) for name in above} - {""}:
        names |= above
    found = matcher.globfilter(sorted(names, key=natural_order), below, flags=matcher.GLOBSTAR)
    return {top / name: files.get(name) for name in found}
