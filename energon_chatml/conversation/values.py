"""Reading the loosely typed values of users' rows."""

import reprlib
from typing import Any

import msgspec

from ..errors import DataError


def malformed(place: str, value: Any, rule: str) -> DataError:
    return DataError("malformed_row", f"{place} is {reprlib.repr(value)}, but {rule}.")


def fields_of(value: Any, place: str) -> dict[str, Any]:
    """An object's fields by lower-case name. Nulls are absent fields: Parquet fills gaps with them."""
    if not isinstance(value, dict):
        raise malformed(place, value, "it must be a JSON object")
    return {str(name).lower(): item for name, item in value.items() if item is not None}


def first_of(fields: dict[str, Any], *names: str) -> Any:
    for name in names:
        if name in fields:
            return fields[name]
    return None


def as_text(value: Any, place: str) -> str:
    """Text, where a number counts too: spreadsheets and JSON writers turn "42" into 42."""
    if isinstance(value, str):
        return value
    if type(value) in (int, float) and value == value:  # NaN is pandas' empty cell
        return str(value)
    raise malformed(place, value, "it must be text")


def from_json(value: Any, place: str) -> Any:
    """A structure that may have been stored as a JSON string."""
    if not isinstance(value, str | bytes):
        return value
    try:
        return msgspec.json.decode(value)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise malformed(place, value, f"it must be valid JSON ({error})") from None


def as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [] if value is None or value == "" else [value]
