"""Files on a local disk or in object storage, behind one small interface.

`as_path` gives a `pathlib.Path` or a `RemotePath`, which has the few methods of `Path` that we use. The
functions here take either. Everything may be called from any thread, and after a fork.
"""

from .files import (
    AnyPath,
    FileInfo,
    PathName,
    as_path,
    energon_name,
    file_info,
    is_remote,
    list_files,
    naming,
    read_range,
    whole_file,
    write_whole,
)
from .remote import RemotePath, StorageError
from .threads import in_flight

__all__ = [
    "AnyPath",
    "FileInfo",
    "PathName",
    "RemotePath",
    "StorageError",
    "as_path",
    "energon_name",
    "file_info",
    "in_flight",
    "is_remote",
    "list_files",
    "naming",
    "read_range",
    "whole_file",
    "write_whole",
]
