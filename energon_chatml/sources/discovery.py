"""From what a user names or hands over to sources, each with a way to read it."""

import dataclasses
import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from pathlib import Path

from ..errors import UserError
from ..storage import FileInfo, ReadablePath, printable_path
from ..storage.archives import ArchivePath
from .batches import RowBatch
from .folders import read_folder
from .formats import ROW_FORMATS, parts_left_out, read_file, readers_by_split, require_known_format
from .given import NamedPath, NamedRows, Paths, regular_file_info, sort_out
from .listings import Exclusions, Folder
from .objects import given_rows
from .overlaps import copies_among, is_discarded
from .splits import SplitName, split_named

_NAMED_IN_MESSAGE = 5
#: Starts the name that stands for the file of rows that were handed over in memory.
IN_MEMORY = "<rows"


@dataclass(frozen=True)
class Source:
    """A file of rows, rows in memory, or those media files of a folder that are in one split."""

    path: ReadablePath
    #: In bytes or, for a folder or a Dataset, in rows.
    size: int
    #: Changes when the source does.
    stamp: str
    read: Callable[[], Iterator[RowBatch]]
    split_name: SplitName | None = None

    @property
    def name(self) -> str:
        return printable_path(self.path)

    def batches(self) -> Iterator[RowBatch]:
        for batch in self.read():
            yield dataclasses.replace(batch, split_name=self.split_name)


@dataclass
class Found:
    sources: list[Source] = field(default_factory=list)
    #: The files of the named folders that are neither data nor media, and those that the user skips.
    unread: list[str] = field(default_factory=list)
    #: The folders and archives that have media beside files of rows. Only the rows can tell which are read.
    media_folders: list[Folder] = field(default_factory=list)
    #: The sources that were named as files or by a glob, and not found in a folder.
    named_files: set[ReadablePath] = field(default_factory=set)

    def media_beside_rows(self) -> Iterator[str]:
        for folder in self.media_folders:
            for listing in folder.listings():
                yield from listing.paths(file.name for file in listing.media)


def find_sources(
    given: Paths, *, columns: Collection[str], ignore: Collection[ReadablePath] = ()
) -> list[Source]:
    """For a job with no splits, which reads a held-out split beside others only if it is named itself."""
    found = discover(given, columns, Exclusions(ignore), named_splits=True)
    if len({source.split_name for source in found.sources}) > 1:
        for source in found.sources:
            if source.split_name in ("val", "test") and source.path not in found.named_files:
                raise UserError(
                    f"{source.name} is a {source.split_name} split, and would join the others. Name "
                    "only what is to be read: the files, a glob such as 'data/train*', or dataset['train']."
                )
    return found.sources


def discover(
    given: Paths, columns: Collection[str] | None, exclusions: Exclusions, *, named_splits: bool
) -> Found:
    """The sources in the order given, each once. Folders and globs are sorted.

    `columns` are the lower-case names by which a table's header is recognised. With None, any will do.
    It raises if a folder holds a file that looks like data and wouldn't be read.
    """
    items = list(sort_out(given, exclusions.ignore))
    if not items:
        raise UserError("No source was given. Name a file, a folder or a glob, or give some rows.")
    # The names above the sources' common folder are the same for all, and may be anything.
    folders = [item.path.parent if item.info else item.path for item in items if isinstance(item, NamedPath)]
    levels = zip(*(str(folder).rstrip("/").split("/") for folder in folders), strict=False)
    depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    finder = _Finder(Found(), columns, exclusions, depth if named_splits else None)
    seen = set()
    for item in items:
        if isinstance(item, NamedRows):
            finder.add_rows(item)
        elif item.path not in seen:
            seen.add(item.path)
            if item.info and exclusions.skips("/".join(str(item.path).split("/")[depth:])):
                finder.found.unread.append(str(item.path))
            elif item.info:
                finder.add_file(item.path, item.info)
                finder.found.named_files.add(item.path)
            else:
                finder.add_folder(item.path)
    found = finder.found
    found.sources = list({(source.path, source.split_name): source for source in found.sources}.values())
    if not found.sources:
        raise UserError("Every source is skipped. Check the patterns of --skip.")
    return found


def passed_over(paths: list[str], why: str) -> UserError:
    named = "".join(f"\n  {path}" for path in paths[:_NAMED_IN_MESSAGE])
    more = "\n  and others" * (len(paths) > _NAMED_IN_MESSAGE)
    pattern = "*" + Path(paths[0]).suffix if more else Path(paths[0]).name
    return UserError(
        f"These files {why}:{named}{more}\nName only the files that are to be read. In `convert` you can "
        f"also leave files out, as in --skip {pattern!r}. For webdataset shards, use `prepare`."
    )


@dataclass(frozen=True)
class _Finder:
    found: Found
    columns: Collection[str] | None
    exclusions: Exclusions
    #: How many names at the start of a path say nothing about its split. None if no name does.
    depth: int | None

    def add_rows(self, item: NamedRows) -> None:
        """The rows get a place in the working folder, since that is where their media paths start."""
        number = sum(source.path.name.startswith(IN_MEMORY) for source in self.found.sources)
        name = " ".join(
            filter(None, [IN_MEMORY, str(number + 1) if number else "", item.name.replace("/", " ")])
        )
        path, rows = Path.cwd() / f"{name}>", given_rows(item.rows)
        split = None if self.depth is None else split_named([item.name])
        self.found.sources.append(Source(path, rows.size, rows.stamp, partial(rows.batches, path), split))

    def add_file(self, path: ReadablePath, info: FileInfo) -> None:
        require_known_format(path)
        self.found.unread += parts_left_out(path, self.columns)
        own_split = self._split_of(path)
        sheets = {} if self.depth is None else readers_by_split(path, self.columns, own_split)
        for split, read in (sheets or {own_split: partial(read_file, path, self.columns)}).items():
            self.found.sources.append(Source(path, info.size, info.stamp, read, split))

    def add_folder(self, path: ReadablePath) -> None:
        """Its files of rows or, if it has none, its media files or, failing those too, its text files."""
        folder = Folder(path, self.exclusions)
        contents = folder.contents(sidecar_limit=_NAMED_IN_MESSAGE + 1)
        is_all_text = not (contents.rows or contents.has_media)
        rows = contents.texts if is_all_text else contents.rows
        unreadable = contents.unreadable + ([] if is_all_text else list(map(str, contents.texts)))
        unreadable += [
            str(archive) for archive in contents.archives if not (rows and self._add_store(archive))
        ]
        if unreadable:
            raise passed_over(unreadable, "look like data or media, but wouldn't be read from this folder")
        if rows and contents.sidecars:
            why = f"describe media files, but the folder's rows are read from {rows[0]}"
            raise passed_over(contents.sidecars, why)
        discarded = [name for name in map(str, rows) if is_discarded(name.removeprefix(str(path)))]
        if 0 < len(discarded) < len(rows):
            raise passed_over(discarded, "are named for rows that someone threw out, and would be read too")
        if copies := list(map(str, copies_among(rows))):
            raise passed_over(copies, "seem to hold another file's rows again, in another form")
        self.found.unread += contents.others
        if rows:
            for file in rows:
                self.add_file(
                    file,
                    regular_file_info(file)
                    if isinstance(file, Path)
                    else folder.tree.info(file.parent, file.name),
                )
            self.found.media_folders += [folder] * contents.has_media
        elif contents.has_media:
            self._add_media(folder)
        else:
            raise UserError(f"{path} holds no {', '.join(ROW_FORMATS)}, .txt or media file. Check the path.")

    def _add_store(self, archive: ReadablePath) -> bool:
        """Whether an archive beside files of rows holds media for them, and nothing else of substance."""
        if isinstance(archive, ArchivePath):
            return False
        folder = Folder(ArchivePath.top_of(archive), self.exclusions)  # type: ignore[arg-type]
        try:
            held = folder.contents(sidecar_limit=1)
        except UserError:
            return False
        if not held.has_media or held.rows or held.texts or held.archives or held.unreadable or held.sidecars:
            return False
        self.found.unread += held.others
        self.found.media_folders.append(folder)
        return True

    def _add_media(self, folder: Folder) -> None:
        counts: Counter[SplitName | None] = Counter()
        digests = defaultdict[SplitName | None, "hashlib._Hash"](hashlib.sha256)
        for listing in folder.listings():
            split = self._split_of(listing.parent)  # a media file's own name says nothing about its split
            for file in listing.media:
                counts[split] += 1
                names = list(filter(None, file))
                stamps = [folder.tree.info(listing.parent, name).stamp for name in names]
                digests[split].update(ascii(list(zip(listing.paths(names), stamps, strict=True))).encode())
        for split, count in counts.items():
            read = partial(read_folder, folder, partial(self._is_in, split))
            self.found.sources.append(Source(folder.tree.top, count, digests[split].hexdigest(), read, split))

    def _split_of(self, path: ReadablePath) -> SplitName | None:
        return None if self.depth is None else split_named(str(path).split("/")[self.depth :])

    def _is_in(self, split: SplitName | None, path: ReadablePath) -> bool:
        return self._split_of(path) == split
