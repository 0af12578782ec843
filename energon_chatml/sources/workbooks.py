"""Excel workbooks. Each sheet is a table, and is read much as its CSV file would be."""

import contextlib
import datetime
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

from ..errors import UserError
from ..storage import ReadablePath, file_info
from .batches import RowBatch, already_parsed, batches_of
from .splits import SplitName, split_named
from .tables import MAX_LINES_ABOVE_HEADER, header_merit, no_header, table_items

_LINES_OF_NOTES = 20
#: A row's line, and its cells.
_Record = tuple[int, list[str]]


def read_workbook(
    path: ReadablePath, columns: Collection[str] | None, *, only: Collection[ReadablePath] | None = None
) -> Iterator[RowBatch]:
    """All sheets, or `only` some. One is in memory at a time, and has at most about a million rows."""
    size, notes = file_info(path).size, sheets_of_notes(path, columns)
    for place, records, share in _sheets(path):
        if str(place) not in notes and (only is None or place in only):
            yield from _read_sheet(place, records, columns, int(size * share))


def sheets_by_split(
    path: ReadablePath, columns: Collection[str] | None, default: SplitName | None
) -> dict[SplitName | None, list[ReadablePath]]:
    """The places of the sheets that hold rows, by the split that each one's name gives, if any gives one."""
    with _opened(path) as workbook:
        if not any(split_named([name]) for name in workbook.sheet_names):
            return {}
    notes, found = sheets_of_notes(path, columns), dict[SplitName | None, list[ReadablePath]]()
    for place, records, _ in _sheets(path):
        if str(place) not in notes and next(records, None):
            sheet = place.name.removeprefix(path.name).removeprefix(" (sheet ")
            found.setdefault(split_named([sheet]) or default, []).append(place)
    return found


def sheets_of_notes(path: ReadablePath, columns: Collection[str] | None) -> list[str]:
    """The sheets that are left out: a few lines of text beside a sheet that holds a table."""
    notes, has_table = [], False
    for place, records, _ in _sheets(path):
        top = [list(filter(None, map(str.strip, cells))) for _, cells in islice(records, _LINES_OF_NOTES + 1)]
        if len(top) > _LINES_OF_NOTES or any(
            cells[1:] or cells[0].lower() in (columns or ()) for cells in top
        ):
            has_table = True
        elif top:
            notes.append(str(place))
    return notes if has_table else []


def _sheets(path: ReadablePath) -> Iterator[tuple[ReadablePath, Iterator[_Record], float]]:
    """Each sheet's place, its rows that aren't empty, and the share of the sheets that are then done."""
    with _opened(path) as workbook:
        names = [sheet.name for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        for number, name in enumerate(names, 1):
            # A row's place names its sheet where there is a choice. Its folder stays the workbook's.
            place = path.with_name(f"{path.name} (sheet {name.replace('/', ' ')})") if names[1:] else path
            rows = _cells(workbook, name)
            records = ((line, list(map(_as_text, row))) for line, row in enumerate(rows, 1))
            yield place, (record for record in records if any(map(str.strip, record[1]))), number / len(names)


def _cells(workbook: CalamineWorkbook, name: str) -> Sequence[Sequence[object]]:
    """A cell that is merged over several rows, such as the passage of some questions, counts in each."""
    try:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
    except TypeError:  # older releases have no such option, and always load them
        sheet = workbook.get_sheet_by_name(name)
    rows = sheet.to_python(skip_empty_area=False)
    filled = [sum(cell != "" for cell in row) for row in rows]
    header = next((line for line, count in enumerate(filled) if count > 1), len(rows))
    for (top, column), (bottom, _) in sheet.merged_cell_ranges or ():
        for line in range(top + 1, min(bottom + 1, len(rows))):
            # A row with nothing of its own is only the lower part of a tall record.
            if top > header and filled[line] and column < len(rows[line]):
                rows[line][column] = rows[top][column]
    return rows


@contextlib.contextmanager
def _opened(path: ReadablePath) -> Iterator[CalamineWorkbook]:
    try:
        with path.open("rb") as file:
            workbook = CalamineWorkbook.from_filelike(file)
        yield workbook
    except CalamineError as error:
        raise UserError(f"{path} can't be read as a workbook ({error}). Save it again as .xlsx.") from None


def _read_sheet(
    path: ReadablePath, filled: Iterator[_Record], columns: Collection[str] | None, position: int
) -> Iterator[RowBatch]:
    if not (top := list(islice(filled, MAX_LINES_ABOVE_HEADER + 1))):
        return iter(())
    headers = [[cell.strip().lower() for cell in cells] for _, cells in top]
    best = max(range(len(top)), key=lambda place: header_merit(headers[place], columns))
    if not header_merit(headers[best], columns)[0]:
        raise no_header(path, ", ".join(filter(None, top[0][1])))
    items = table_items(f"{path}, line {top[best][0]}", headers[best], chain(top[best + 1 :], filled), ",")
    return batches_of(path, items, position=lambda: position, parse=already_parsed)


def _as_text(value: object) -> str:
    """Excel keeps every number as a float, and shows 15 digits of it."""
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 1e16 else f"{value:.15g}"
    if isinstance(value, bool):
        return str(value).upper()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)
