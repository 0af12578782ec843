"""From the files, folders and globs that a user names to sources, each with the reader for its format."""

import dataclasses
import glob
import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import UserError
from ..media.file_names import natural_order
from .batches import Batch
from .folders import read_folder, split_of_folder
from .listings import ROW_FORMATS, TABLE_FORMATS, Exclusions, Listing, listings
from .opening import format_of, is_compressed, open_source
from .splits import SplitName, split_named
from .tables import read_table
from .whole_files import read_json_rows

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
_NAMED_IN_MESSAGE = 5


@dataclass(frozen=True)
class Source:
    """A file of rows, or those media files of a folder that are in one split."""

    path: Path
    #: In bytes or, for a folder, in files.
    size: int
    #: Changes when the source does.
    stamp: str
    #: The lower-case names by which a table's header is recognised. With None, any names will do.
    columns: Collection[str] | None
    exclusions: Exclusions
    #: The folder below which names tell the splits, or None if they don't.
    top: str | None = None
    split_name: SplitName | None = None

    def batches(self) -> Iterator[Batch]:
        for batch in self._read():
            yield dataclasses.replace(batch, split_name=self.split_name)

    def _read(self) -> Iterator[Batch]:
        if self.path.is_dir():
            yield from read_folder(self.path, self.exclusions, self.top, self.split_name)
        elif format_of(self.path) == ".parquet":
            from .parquet import read_parquet  # pyarrow takes a while to import

            yield from read_parquet(self.path)
        else:
            read = read_table if format_of(self.path) in TABLE_FORMATS else read_json_rows
            with open_source(self.path) as file:
                yield from read(self.path, file, self.columns)


@dataclass
class Found:
    sources: list[Source]
    #: The files of the named folders that are neither data nor media, and those that the user skips.
    unread: list[str]
    #: The named folders that have media beside their files of rows. Only the rows can tell which are read.
    media_folders: list[Path]
    exclusions: Exclusions

    def media_beside_rows(self) -> Iterator[str]:
        for folder in self.media_folders:
            for listing in listings(folder, self.exclusions):
                yield from _paths(listing, [file.name for file in listing.media])


def find_sources(given: Paths, *, columns: Collection[str], ignore: Collection[Path] = ()) -> list[Source]:
    return discover(given, columns, Exclusions(ignore), named_splits=False).sources


def discover(
    given: Paths, columns: Collection[str] | None, exclusions: Exclusions, *, named_splits: bool
) -> Found:
    """The sources in the order given, each once. Folders and globs are sorted.

    It raises if a folder holds a file that looks like data and wouldn't be read.
    """
    names = [given] if isinstance(given, str | os.PathLike) else given
    paths = [path for name in names for path in _expand(os.path.expanduser(name), exclusions)]
    if not paths:
        raise UserError("No source was given. Name a file, a folder or a glob.")
    # The names above the sources' common folder are the same for all, and may be anything.
    top = (
        os.path.commonpath([path if path.is_dir() else path.parent for path in paths])
        if named_splits
        else None
    )
    found = Found([], [], [], exclusions)
    for path in dict.fromkeys(paths):
        if path.is_dir():
            _add_folder(found, path, columns, top)
        else:
            found.sources.append(_file_source(path, columns, exclusions, top))
    found.sources = list({(source.path, source.split_name): source for source in found.sources}.values())
    return found


def _expand(name: str, exclusions: Exclusions) -> list[Path]:
    if os.path.exists(name):
        return [Path(os.path.abspath(name))]
    found = sorted(glob.glob(name, recursive=True), key=natural_order)
    matches = [Path(os.path.abspath(match)) for match in found]
    matches = [
        path for path in matches if not (path in exclusions.ignore or path.parent in exclusions.ignore)
    ]
    if not matches:
        remedy = "Download it first." if "://" in name else "Check the path."
        raise UserError(f"{name}: no such file or folder. {remedy}")
    return matches


def _add_folder(found: Found, folder: Path, columns: Collection[str] | None, top: str | None) -> None:
    """Its files of rows or, if it has none, its media files."""
    row_files: list[str] = []
    unreadable: list[str] = []
    has_media = False
    sidecars: list[str] = []
    for listing in listings(folder, found.exclusions):
        row_files += _paths(listing, listing.rows)
        unreadable += _paths(listing, listing.unreadable)
        found.unread += _paths(listing, listing.others)
        sidecars += _paths(listing, listing.sidecars[: _NAMED_IN_MESSAGE + 1 - len(sidecars)])
        has_media = has_media or bool(listing.media)
    if unreadable:
        raise passed_over(unreadable, "look like data or media, but aren't in a format that is read here")
    if row_files and sidecars:
        raise passed_over(
            sidecars, f"describe media files, but the folder's rows are read from {row_files[0]}"
        )
    if row_files:
        found.sources += [_file_source(Path(path), columns, found.exclusions, top) for path in row_files]
        found.media_folders += [folder] * has_media
    elif has_media:
        found.sources += _media_sources(folder, columns, found.exclusions, top)
    else:
        raise UserError(f"{folder} holds no {', '.join(ROW_FORMATS)} or media file. Check the path.")


def passed_over(paths: list[str], why: str) -> UserError:
    named = "".join(f"\n  {path}" for path in paths[:_NAMED_IN_MESSAGE])
    more = "\n  and others" * (len(paths) > _NAMED_IN_MESSAGE)
    pattern = "*" + Path(paths[0]).suffix if more else Path(paths[0]).name
    return UserError(
        f"These files {why}:{named}{more}\nName only the files that are to be read. In `convert` you can "
        f"also leave files out, as in --skip {pattern!r}. For webdataset shards, use `prepare`."
    )


def _paths(listing: Listing, names: Iterable[str]) -> list[str]:
    return [os.path.join(listing.parent, name) for name in names]


def _media_sources(
    folder: Path, columns: Collection[str] | None, exclusions: Exclusions, top: str | None
) -> list[Source]:
    counts: Counter[SplitName | None] = Counter()
    digests = defaultdict[SplitName | None, "hashlib._Hash"](hashlib.sha256)
    for listing in listings(folder, exclusions):
        split = split_of_folder(listing.parent, top)
        for file in listing.media:
            counts[split] += 1
            stamps = [(path, _stamp(os.lstat(path))) for path in _paths(listing, filter(None, file))]
            digests[split].update(ascii(stamps).encode())
    return [
        Source(folder, count, digests[split].hexdigest(), columns, exclusions, top, split)
        for split, count in counts.items()
    ]


def _file_source(
    path: Path, columns: Collection[str] | None, exclusions: Exclusions, top: str | None
) -> Source:
    if not path.is_file():
        raise UserError(f"{path} is not a regular file, and a restart must read it again. Save it to one.")
    if format_of(path) not in ROW_FORMATS or (is_compressed(path) and format_of(path) == ".parquet"):
        raise UserError(
            f"{path}: the name must end in one of {', '.join(ROW_FORMATS)}, with .gz after any but the last. "
            "For images or audio clips, name their folder."
        )
    status = path.stat()
    split = None if top is None else split_named(path.relative_to(top).parts)
    return Source(path, status.st_size, _stamp(status), columns, exclusions, top, split)


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size} bytes, modified at {status.st_mtime_ns} ns"
