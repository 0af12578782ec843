"""JSON files whose one object is a whole table and not a row: COCO's captions and pandas' frames."""

import re
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice
from typing import Any

from ..conversation.messages import is_messages
from ..conversation.values import merged
from ..errors import DataError, UserError
from ..storage import ReadablePath
from .batches import MAX_ROW_BYTES, RowBatch, already_parsed, batches_of, row_too_long
from .json_document import read_json
from .json_lines import parse_json
from .opening import OpenFile

_NOMINAL_ROW_BYTES = 512
_PANDAS_SPLIT = re.compile(r'\s*\{\s*"columns"\s*:\s*\[[^\]]*\]\s*,\s*"(index|data)"\s*:')
Object = dict[str, Any]


def read_json_rows(path: ReadablePath, file: OpenFile, columns: Collection[str] | None) -> Iterator[RowBatch]:
    """Like `read_json`, but if the file's only row is a table, that table's rows."""
    batches: Iterator[RowBatch]
    if _PANDAS_SPLIT.match(file.head):  # its "data" would pass for a list of rows
        if len(text := file.stream.read(MAX_ROW_BYTES)) == MAX_ROW_BYTES:
            raise row_too_long(path, 1)
        batches, only_row = iter(()), _parsed(path, text)
    else:
        batches = read_json(path, file)
        first = list(islice(batches, 2))
        batches, only_row = chain(first, batches), _only_row(first)
    if isinstance(only_row, dict) and only_row:
        _refuse_list_of_datasets(path, only_row)
        for unpack in _TABLES:
            if (rows := unpack(only_row, columns or ())) is not None:
                items = ((number, _NOMINAL_ROW_BYTES, row) for number, row in enumerate(rows, 1))
                return batches_of(path, items, position=file.position, parse=already_parsed)
    return batches


def _parsed(path: ReadablePath, text: bytes) -> object:
    try:
        return parse_json(text)
    except DataError as error:
        raise UserError(f"{path}: {error}") from None


def _only_row(batches: list[RowBatch]) -> object:
    if len(batches) != 1 or len(batches[0]) != 1:
        return None
    [(_, item)] = batches[0].items()
    try:
        return batches[0].parse(item)
    except DataError:
        return None


def _refuse_list_of_datasets(path: ReadablePath, whole: Object) -> None:
    if all(isinstance(entry, dict) and {"root", "annotation"} <= entry.keys() for entry in whole.values()):
        first = next(iter(whole.values()))
        raise UserError(
            f"{path} is a list of datasets, as InternVL writes it. Convert each one, with its "
            f'"annotation" as the source and its "root" as --media-root. The first has '
            f"{first['annotation']!r} and {first['root']!r}."
        )


def _coco_captions(whole: Object, _columns: Collection[str]) -> list[object] | None:
    """A row for each caption."""
    match whole:
        case {"images": [{"id": _, "file_name": _}, *_], "annotations": [{"image_id": _, "caption": _}, *_]}:
            images, annotations = whole.pop("images"), whole.pop("annotations")
        case _:
            return None
    by_id = {str(image.pop("id", None)): image for image in images if isinstance(image, dict)}
    captioned, rows = set(), list[object]()
    for annotation in annotations:
        image_id = str(annotation.pop("image_id", None)) if isinstance(annotation, dict) else None
        if image_id in by_id:
            captioned.add(image_id)
            # The names of the other sections, such as "licenses", go along so that they are reported.
            rows.append(merged(annotation, by_id[image_id], dict.fromkeys(whole, True)))
        else:
            rows.append(DataError("missing_file", f'the image_id {image_id} is not in "images". Add it.'))
    bare = (image.get("file_name") for image_id, image in by_id.items() if image_id not in captioned)
    return rows + [DataError("no_answer", f"{name!r} has no caption. Add one.") for name in bare]


def _pandas_split(whole: Object, _columns: Collection[str]) -> list[object] | None:
    match whole:
        case {"columns": list(names), "data": list(rows)} if whole.keys() <= {"columns", "index", "data"}:
            return [
                dict(zip(map(str, names), cells, strict=True))
                if isinstance(cells, list) and len(cells) == len(names)
                else DataError("malformed_row", 'the row must have a value for each of "columns". Mend it.')
                for cells in rows
            ]
    return None


def _object_of_objects(whole: Object, columns: Collection[str]) -> list[object] | None:
    """What pandas' `to_json` writes by default, {column: {index: value}}, or else {index: row}."""
    if not all(isinstance(entry, dict) and entry for entry in whole.values()):
        return None
    inner = next(iter(whole.values()))
    if is_messages(inner):
        return None
    are_alike = all(entry.keys() == inner.keys() for entry in whole.values())

    def names_columns(names: Object) -> bool:
        return any(name.lower() in columns for name in names)

    indexes = dict.fromkeys(chain.from_iterable(whole.values()))
    is_labelled = are_alike and len(whole) > 1 and names_columns(whole) and not names_columns(inner)
    if is_labelled or all(index.isdigit() for index in indexes):
        return [{name: values.get(index) for name, values in whole.items()} for index in indexes]
    if not names_columns(whole) and (names_columns(inner) or all(name.isdigit() for name in whole)):
        return [{"id": index, **row} for index, row in whole.items()]
    return None


#: Each returns the table's rows, or None if the object is not its kind of table.
_TABLES: list[Callable[[Object, Collection[str]], list[object] | None]] = [
    _coco_captions,
    _pandas_split,
    _object_of_objects,
]
