"""The formats in which rows may come, each with its reader."""

from collections.abc import Callable, Collection, Iterator
from functools import partial

from ..errors import UserError
from ..storage import ReadablePath
from .batches import RowBatch
from .lines import read_text
from .opening import COMPRESSIONS, format_of, is_compressed, open_source
from .splits import SplitName
from .tables import read_table
from .whole_files import read_json_rows

_TABLES = (".csv", ".tsv")
_TEXT_FORMATS = (".json", ".jsonl", ".ndjson", *_TABLES)
_BINARY_FORMATS = (".parquet", ".arrow", ".feather", ".xlsx")
#: In a folder these are rows. A .txt file may be a caption or a note instead.
ROW_FORMATS = (*_TEXT_FORMATS, *_BINARY_FORMATS)
PLAIN_TEXT = ".txt"


def require_known_format(path: ReadablePath) -> None:
    allowed = (*_TEXT_FORMATS, PLAIN_TEXT, *(() if is_compressed(path) else _BINARY_FORMATS))
    if format_of(path) in allowed:
        return
    if format_of(path) in (".tar", ".tgz"):
        raise UserError(
            f"{path} is compressed as a whole, so it can't be read in place. Make it a plain .tar."
        )
    raise UserError(
        f"{path}: the name must end in one of {', '.join(_BINARY_FORMATS)}, or in one of "
        f"{', '.join(_TEXT_FORMATS)}, {PLAIN_TEXT} with or without {', '.join(COMPRESSIONS)}. "
        "For images or audio clips, name their folder or archive."
    )


def parts_left_out(path: ReadablePath, columns: Collection[str] | None) -> list[str]:
    """What `read_file` won't read, for the summary to name."""
    if format_of(path) != ".xlsx":
        return []
    from .workbooks import sheets_of_notes

    return sheets_of_notes(path, columns)


def readers_by_split(
    path: ReadablePath, columns: Collection[str] | None, own_split: SplitName | None
) -> dict[SplitName | None, Callable[[], Iterator[RowBatch]]]:
    """A reader for each split of a workbook whose sheets are named for several. Other files have none.

    A file that is itself named val or test is held out whole.
    """
    if format_of(path) != ".xlsx" or own_split in ("val", "test"):
        return {}
    from .workbooks import read_workbook, sheets_by_split

    sheets = sheets_by_split(path, columns, own_split)
    if len(sheets) < 2:
        return {}
    return {split: partial(read_workbook, path, columns, only=places) for split, places in sheets.items()}


def read_file(path: ReadablePath, columns: Collection[str] | None) -> Iterator[RowBatch]:
    """`columns` are the lower-case names by which a table's header is recognised. With None, any will do."""
    match format_of(path):  # the binary formats' libraries take a while to import
        case ".parquet":
            from .parquet import read_parquet

            yield from read_parquet(path)
        case ".arrow" | ".feather":
            from .arrow import read_arrow

            yield from read_arrow(path)
        case ".xlsx":
            from .workbooks import read_workbook

            yield from read_workbook(path, columns)
        case ".txt":
            with open_source(path) as file:
                yield from read_text(path, file)
        case text_format:
            read = read_table if text_format in _TABLES else read_json_rows
            with open_source(path) as file:
                yield from read(path, file, columns)
