"""Arrow gives every object of a column the same keys, and fills those that it lacks with null.

In a call's arguments and a tool's schema such a null would be trained on, so there it is removed.
Spark writes objects as maps, which Arrow gives as lists of pairs. They become objects again.
"""

import re

import pyarrow

_FREE_FORM = ("arguments", "args", "input", "parameters", "input_schema", "response", "content")
_HOLDS_FREE_FORM = re.compile(rf"\b({'|'.join(_FREE_FORM)}): struct<|\bmap<")


def without_padding(rows: list[object], schema: pyarrow.Schema) -> list[object]:
    padded = [field.name for field in schema if _HOLDS_FREE_FORM.search(str(field.type))]
    for row in rows if padded else ():
        if isinstance(row, dict):
            for name in padded:
                row[name] = _stripped(row[name], is_free_form=False)
    return rows


def _stripped(value: object, *, is_free_form: bool) -> object:
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        value = {str(name): item for name, item in value}
    if isinstance(value, list):
        return [_stripped(item, is_free_form=is_free_form) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        name: _stripped(item, is_free_form=is_free_form or name in _FREE_FORM)
        for name, item in value.items()
        if item is not None or not is_free_form
    }
