"""Sorting out what a user gives as sources: paths, globs, URLs, or the rows themselves."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import NamedTuple

from .. import storage
from ..errors import UserError
from ..storage import FileInfo, PathName, ReadablePath, RemotePath
from ..storage.archives import ArchivePath, through_archives
from .hub import download, is_hub_url
from .objects import is_instance_from_datasets
from .walking import matches

#: A name, rows (a `datasets.Dataset` or any iterable of dicts), a `DatasetDict`, or a list of such.
Paths = PathName | Iterable[object]


class NamedPath(NamedTuple):
    path: ReadablePath
    #: None for a folder or an archive.
    info: FileInfo | None


class NamedRows(NamedTuple):
    #: The name of a DatasetDict's split, or "".
    name: str
    rows: Iterable[object]


def sort_out(given: Paths, ignore: Collection[ReadablePath]) -> Iterator[NamedPath | NamedRows]:
    """In the order given. A glob never yields what is to be ignored."""
    if _is_name(given):
        yield from _expand(given, ignore)
    elif isinstance(given, Mapping):
        for name, rows in given.items():
            if _is_name(rows) or not isinstance(rows, Iterable):
                raise UserError(f"The sources are a dict whose {name!r} holds no rows. Put rows in a list.")
            yield NamedRows(str(name), rows)
    elif not isinstance(given, Iterable):
        raise UserError(
            f"The source is a {type(given).__name__}. Give a path, a URL, or an iterable of rows."
        )
    elif _is_table(given):
        yield NamedRows("", given)
    else:
        items = iter(given)
        first = list(islice(items, 1))
        if first and (_is_name(first[0]) or _is_table(first[0]) or _is_dataset_dict(first[0])):
            for item in chain(first, items):
                yield from sort_out(item, ignore)  # type: ignore[arg-type]
        elif first:
            yield NamedRows("", chain(first, items))


def path_to_read(name: object) -> ReadablePath:
    """Like `as_path`, but it also takes hf:// URLs, and leads into archives."""
    return through_archives(storage.as_path(download(str(name)) if is_hub_url(name) else name))


def regular_file_info(path: ReadablePath) -> FileInfo:
    if not path.is_file():
        raise UserError(f"{path} is not a regular file, and a restart must read it again. Save it to one.")
    return storage.file_info(path)


def _is_name(value: object) -> bool:
    return isinstance(value, str | os.PathLike | RemotePath)


def _is_table(value: object) -> bool:
    return is_instance_from_datasets(value, "Dataset", "IterableDataset") or hasattr(
        value, "__arrow_c_stream__"
    )


def _is_dataset_dict(value: object) -> bool:
    return is_instance_from_datasets(value, "DatasetDict", "IterableDatasetDict")


def _expand(name: object, ignore: Collection[ReadablePath]) -> list[NamedPath]:
    path = path_to_read(name)
    if str(name) and path.exists():
        return [_look_at(path, None)]
    found = {match: info for match, info in matches(path).items() if {match, match.parent}.isdisjoint(ignore)}
    if not found:
        raise UserError(f"{name}: no such file or folder. Check the path.")
    return [_look_at(through_archives(match), info) for match, info in found.items()]


def _look_at(path: ReadablePath, info: FileInfo | None) -> NamedPath:
    if info and not (isinstance(path, ArchivePath) and not path.key):
        return NamedPath(path, info)
    return NamedPath(path, None if path.is_dir() else regular_file_info(path))
