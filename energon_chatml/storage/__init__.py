"""Files on a local disk, in object storage or inside an archive, behind one small interface.

`as_path` gives a `pathlib.Path` or a `RemotePath`, which has the few methods of `Path` that we use. The
functions here take either. Everything may be called from any thread, and after a fork.
"""

from .files import (
    AnyPath,
    PathName,
    ReadablePath,
    as_path,
    delete_all,
    energon_name,
    file_info,
    for_each_file,
    is_remote,
    list_files,
    local_copy,
    local_info,
    naming,
    printable_path,
    read_range,
    whole_file,
    write_whole,
)
from .paths import FileInfo, VirtualPath
from .remote import RemotePath, StorageError
from .threads import in_flight

__all__ = [
    "AnyPath",
    "FileInfo",
    "PathName",
    "ReadablePath",
    "RemotePath",
    "StorageError",
    "VirtualPath",
    "as_path",
    "delete_all",
    "energon_name",
    "file_info",
    "for_each_file",
    "in_flight",
    "is_remote",
    "list_files",
    "local_copy",
    "local_info",
    "naming",
    "printable_path",
    "read_range",
    "whole_file",
    "write_whole",
]
