"""Reading the loosely typed values of users' rows."""

import functools
import math
import reprlib
from collections.abc import Mapping
from typing import Any, SupportsFloat

import msgspec

from ..errors import DataError
from .literals import decode_loose_json

#: An object's values by lower-case name. Parsers take out what they understand, and the rest is reported.
Fields = dict[str, Any]

_FLAGS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
}


def malformed(place: str, value: object, rule: str) -> DataError:
    return DataError("malformed_row", f"{place} is {reprlib.repr(value)}, but {rule}.")


def fields_of(value: object, place: str) -> Fields:
    """A copy of an object's fields. Nulls are absent fields, since Parquet fills gaps with them."""
    if not isinstance(value, dict):
        raise malformed(place, value, "it must be a JSON object")
    return without_nulls(lower_case_names(value))


def without_nulls(fields: Fields) -> Fields:
    """`fields` themselves if they have no null."""
    for item in fields.values():
        if item is None:
            return {name: item for name, item in fields.items() if item is not None}
    return fields


def lower_case_names(value: Mapping[str, object]) -> Fields:
    if _are_lower_case(tuple(value)):
        return dict(value)
    fields = {str(name).strip().lower(): item for name, item in value.items()}
    if len(fields) == len(value):
        return fields
    return merged(*({str(name).strip().lower(): item} for name, item in value.items()))


@functools.lru_cache(maxsize=256)  # a file's rows nearly always have the same keys
def _are_lower_case(names: tuple[object, ...]) -> bool:
    return all(isinstance(name, str) and name == name.strip().lower() for name in names)


def merged(*objects: Fields) -> Fields:
    """All their fields. One whose name is taken gets another, so that it is reported and not overwritten."""
    fields: Fields = {}
    for one in objects:
        for name, item in one.items():
            while fields.get(name) is not None and item is not None:
                name += "_2"
            if fields.get(name) is None:
                fields[name] = item
    return fields


def take(fields: Fields, *names: str) -> Any:
    """Remove and return the first of these fields that is there. An empty text yields to a later field."""
    value = None
    for name in names:
        if name in fields and (value := fields.pop(name)) != "":
            break
    return value


def as_text(value: object, place: str) -> str:
    """Text, where a number counts too: spreadsheets and JSON writers turn "42" into 42."""
    if isinstance(value, str):
        return value
    if type(value) in (int, float) and value == value:  # NaN is pandas' empty cell
        return str(value)
    raise malformed(place, value, "it must be text")


def as_flag(value: object) -> bool | None:
    """True or false, however a table spells it, or None for any other value."""
    return _FLAGS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def as_number(value: object, place: str) -> float:
    """A number that isn't negative. A table's cell holds it as text, perhaps with a decimal comma."""
    try:
        if isinstance(value, str):
            number = float(value.replace(",", "."))
        else:
            number = float(value) if isinstance(value, SupportsFloat) else math.nan
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number <= 1e12:
        raise malformed(place, value, "it must be a number, and not below 0")
    return number


def from_json(value: object, place: str) -> object:
    """A structure that may have been stored as a JSON string."""
    if not isinstance(value, str | bytes):
        return value
    try:
        return msgspec.json.decode(value)
    except (ValueError, RecursionError):
        pass
    try:
        return decode_loose_json(value if isinstance(value, str) else value.decode())
    except (ValueError, RecursionError) as error:
        raise malformed(place, value, f"it must be valid JSON ({error})") from None


def as_list(value: object) -> list[Any]:
    if isinstance(value, list):
        return value
    return [] if value is None or value == "" else [value]
