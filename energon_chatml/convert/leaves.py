"""The texts inside a value, however deeply it is nested, and also where it was written out as JSON."""

import contextlib
from collections.abc import Iterator

import msgspec

JSON_OPENINGS = ('{"', '["', "[{", "[null")


def texts_in(value: object) -> list[str]:
    return [leaf for _, leaf in leaves_of("", value, with_numbers=True) if isinstance(leaf, str)]


def leaves_of(name: str, value: object, *, with_numbers: bool = False) -> Iterator[tuple[str, str | bytes]]:
    """The texts and bytes anywhere in a value, each with the nearest key above it."""
    if isinstance(value, str) and value.startswith(JSON_OPENINGS):
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            value = msgspec.json.decode(value)
    if isinstance(value, dict):
        for key, item in value.items():
            if key not in ("role", "from", "type"):
                yield from leaves_of(str(key).lower(), item, with_numbers=with_numbers)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from leaves_of(name, item, with_numbers=with_numbers)
    elif isinstance(value, str | bytes):
        if value:
            yield name, value
    elif with_numbers and type(value) in (int, float):
        yield name, str(value)
