"""What we do with a file, wherever it is."""

import contextlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar, cast

from ..errors import UserError
from .paths import FileInfo, VirtualPath
from .remote import RemotePath
from .threads import in_flight

AnyPath = Path | RemotePath
#: What can be read: those, and the members of archives.
ReadablePath = Path | VirtualPath
#: What users may name a file with.
PathName = str | os.PathLike[str] | RemotePath

F = TypeVar("F", bound=ReadablePath)
T = TypeVar("T")

UNFINISHED = ".unfinished"
# pathlib turns s3://bucket into s3:/bucket.
_URL = re.compile(r"([a-z][a-z0-9+.-]+)://([^/]*)(.*)|(s3|msc):/([^/]+)(.*)", re.IGNORECASE | re.DOTALL)
_IN_MEMORY_BYTES = 128 << 20


def as_path(name: object) -> AnyPath:
    """An absolute path, from a local name, an s3://, msc:// or file:// URL, or Energon's EPath.

    An msc:// profile of the type "file" gives a local path. Any other scheme is an error.
    """
    if isinstance(name, RemotePath):
        return name
    text = os.fspath(name) if isinstance(name, os.PathLike) else str(name)
    if not (url := _URL.fullmatch(text)):
        return Path(os.path.abspath(os.path.expanduser(text)))
    scheme, place, key = (part for part in url.groups() if part is not None)
    scheme = scheme.lower()
    if scheme == "file":
        return Path(os.path.abspath(place + key))
    if "@" in place:
        raise UserError(
            f"A {scheme}:// URL holds credentials. Take them out, and give them through the environment or "
            "multi-storage-client's configuration."
        )
    if scheme not in ("s3", "msc") or not place:
        raise UserError(
            f"{text.partition('?')[0]} is neither a local path, s3://BUCKET/PATH nor msc://PROFILE/PATH. "
            "For other storage, make a multi-storage-client profile. A file on the web must be downloaded."
        )
    if scheme == "msc" and place.startswith("_s3-"):  # the profile that the client makes up for a bucket
        scheme, place = "s3", place.removeprefix("_s3-")
    path = RemotePath(key="", root=f"{scheme}://{place}") / key
    if scheme == "msc":
        client, key = path.resolve_client()
        if local := client.get_posix_path(key):
            return Path(local)
    return path


def is_remote(name: object) -> bool:
    return isinstance(as_path(name), RemotePath)


def energon_name(name: object) -> str:
    """What Energon's EPath takes for the same file. It knows msc:// but not s3://."""
    path = as_path(name)
    if isinstance(path, Path):
        return str(path)
    client, key = path.resolve_client()
    return f"msc://{client.profile}/{key or '.'}"  # Energon 7.3 needs a path after the profile


def printable_path(path: object) -> str:
    """As text that JSON can hold, although a file's name may have bytes that aren't UTF-8."""
    return os.fsencode(str(path)).decode(errors="backslashreplace")


def read_range(path: ReadablePath, start: int, size: int) -> bytes:
    """In one request. As from any file, the result is shorter than `size` if the file ends first."""
    if isinstance(path, VirtualPath):
        return path.read_range(start, size)
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(size)


def file_info(path: ReadablePath) -> FileInfo:
    return path.info() if isinstance(path, VirtualPath) else local_info(path.stat())


def list_files(folder: ReadablePath, *, recursive: bool = False) -> dict[str, FileInfo]:
    """The files in `folder`, by their paths from it. A bucket answers with 1,000 to a request.

    A folder that isn't there has none.
    """
    if isinstance(folder, VirtualPath):
        return folder.list_files(recursive=recursive)
    found = {}
    for path in folder.glob("**/*" if recursive else "*"):
        with contextlib.suppress(FileNotFoundError):
            if path.is_file():
                found[path.relative_to(folder).as_posix()] = file_info(path)
    return found


@contextlib.contextmanager
def whole_file(path: AnyPath, *, scratch: AnyPath | None = None) -> Iterator[BinaryIO]:
    """A file that appears as `path` if the block ends well, and not before.

    A local one is written in `scratch` (by default beside `path`) and renamed. An object is gathered in
    memory or, if it is large, in a temporary file that has no name, and then uploaded.
    """
    if isinstance(path, RemotePath):
        with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as spool:
            yield cast(BinaryIO, spool)
            path.upload(spool)
        return
    unfinished = unfinished_name(scratch if isinstance(scratch, Path) else path.parent)
    try:
        with naming(path), open(unfinished, "wb", buffering=1 << 20) as file:
            yield file
        os.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


@contextlib.contextmanager
def local_copy(path: AnyPath) -> Iterator[Path | None]:
    """For a library that needs a local name: the file itself, a temporary copy, or None if it isn't there."""
    if not path.is_file():
        yield None
    elif isinstance(path, Path):
        yield path
    else:
        with tempfile.NamedTemporaryFile() as copy, path.open("rb", 64 << 20) as original:
            shutil.copyfileobj(original, copy)
            copy.flush()
            yield Path(copy.name)


def write_whole(path: AnyPath, data: bytes) -> None:
    with whole_file(path) as file:
        file.write(data)


def delete_all(paths: Iterable[AnyPath]) -> None:
    """Those that are gone already are no error."""
    list(for_each_file(lambda path: path.unlink(missing_ok=True), paths))


def for_each_file(function: Callable[[F], T], paths: Iterable[F]) -> Iterator[T]:
    """Like `map`, but with several requests in flight if the files are in a bucket."""
    paths = list(paths)
    return in_flight(function, paths) if paths and isinstance(paths[0], RemotePath) else map(function, paths)


def unfinished_name(folder: Path) -> Path:
    """A name of its own for each attempt: a task that Ray retries may still be running elsewhere."""
    return folder / f".{uuid.uuid4().hex}{UNFINISHED}"


@contextlib.contextmanager
def naming(path: AnyPath) -> Iterator[None]:
    """A failed write names no file, or only the unfinished one. Name the one that the user knows."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or str(error.filename).endswith(UNFINISHED)):
            error.filename = str(path)
        raise


def local_info(status: os.stat_result) -> FileInfo:
    return FileInfo(status.st_size, f"{status.st_size} bytes, modified at {status.st_mtime_ns} ns")
