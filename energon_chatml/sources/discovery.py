"""From the files, folders and globs that a user names to sources, each with the reader for its format."""

import glob
import hashlib
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import UserError
from .batches import Batch
from .folders import captioned_files, is_image_or_audio, natural_order, read_folder, walk
from .json_document import read_json
from .opening import format_of, is_gzipped, open_source
from .tables import read_table

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv")
_FORMATS = (*_JSON, *_TABLES, ".parquet")
_NOT_ROWS = ("dataset_info.json", "dataset_infos.json", "state.json")  # Hugging Face's notes on a dataset


@dataclass(frozen=True)
class Source:
    """A file of rows, or a folder of images or clips."""

    path: Path
    #: In bytes or, for a folder, in files.
    size: int
    #: Changes when the source does.
    stamp: str
    columns: Collection[str]
    ignore: Collection[Path]

    def batches(self) -> Iterator[Batch]:
        if self.path.is_dir():
            yield from read_folder(self.path, self.ignore)
        elif format_of(self.path) == ".parquet":
            from .parquet import read_parquet  # pyarrow takes a while to import

            yield from read_parquet(self.path)
        else:
            with open_source(self.path) as file:
                if format_of(self.path) in _TABLES:
                    yield from read_table(self.path, file, self.columns)
                else:
                    yield from read_json(self.path, file)


def find_sources(given: Paths, *, columns: Collection[str], ignore: Collection[Path] = ()) -> list[Source]:
    """The sources in the order given, each once. Folders and globs are sorted, and never yield `ignore`.

    `columns` are the lower-case names by which a table's header is recognised.
    """
    names = [given] if isinstance(given, str | os.PathLike) else given
    paths = [path for name in names for path in _expand(os.path.expanduser(name), ignore)]
    if not paths:
        raise UserError("No source was given. Name a file, a folder or a glob.")
    return [Source(path, *_measure(path, ignore), columns, ignore) for path in dict.fromkeys(paths)]


def _expand(name: str, ignore: Collection[Path]) -> list[Path]:
    if os.path.exists(name):
        matches = [Path(os.path.abspath(name))]
    else:
        found = sorted(glob.glob(name, recursive=True), key=natural_order)
        matches = [Path(os.path.abspath(match)) for match in found]
        matches = [path for path in matches if not (path in ignore or path.parent in ignore)]
    if not matches:
        remedy = "Download it first." if "://" in name else "Check the path."
        raise UserError(f"{name}: no such file or folder. {remedy}")
    return [path for match in matches for path in (_in_folder(match, ignore) if match.is_dir() else [match])]


def _in_folder(folder: Path, ignore: Collection[Path]) -> list[Path]:
    """Its files of rows or, if it has none, the folder itself."""
    paths = []
    for parent, names in walk(folder, ignore):
        pictured = {name.rpartition(".")[0] for name in names if is_image_or_audio(name)}
        endings = (*_FORMATS, ".gz")
        for name in sorted((name for name in names if name.lower().endswith(endings)), key=natural_order):
            describes_one_file = name.lower().endswith(".json") and name[:-5] in pictured
            if format_of(Path(name)) in _FORMATS and name not in _NOT_ROWS and not describes_one_file:
                paths.append(Path(parent, name))
    return paths or [folder]


def _measure(path: Path, ignore: Collection[Path]) -> tuple[int, str]:
    if path.is_dir():
        count, digest = 0, hashlib.sha256()
        for pair in captioned_files(path, ignore):
            count += 1
            digest.update(ascii([(name, _stamp(os.lstat(name))) for name in pair if name]).encode())
        if not count:
            raise UserError(f"{path} holds no {', '.join(_FORMATS)}, image or audio file. Check the path.")
        return count, digest.hexdigest()
    if not path.is_file():
        raise UserError(f"{path} is not a regular file, and a restart must read it again. Save it to one.")
    if format_of(path) not in _FORMATS or (is_gzipped(path) and format_of(path) == ".parquet"):
        raise UserError(
            f"{path}: the name must end in one of {', '.join(_FORMATS)}, with .gz after any but the last. "
            "For images or audio clips, name their folder."
        )
    status = path.stat()
    return status.st_size, _stamp(status)


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size} bytes, modified at {status.st_mtime_ns} ns"
