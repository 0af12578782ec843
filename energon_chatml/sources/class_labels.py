"""Hugging Face stores a `ClassLabel` column as numbers. What they mean is in the list of its names."""

import functools
import json
from collections.abc import Mapping

#: For each such column, the name of each class.
ClassNames = dict[str, list[str]]


def class_names(features: Mapping[str, object]) -> ClassNames:
    """`features` are as `datasets.Features.to_dict` gives them."""
    found = {}
    for column, feature in features.items():
        match feature:
            case {"_type": "ClassLabel", "names": list(names)}:
                found[column] = names
    return found


@functools.lru_cache(maxsize=16)
def class_names_in_schema(metadata: bytes) -> ClassNames:
    """`metadata` is what `datasets` puts under "huggingface" in an Arrow or Parquet schema."""
    try:
        return class_names(json.loads(metadata)["info"]["features"])
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}


def with_class_names(row: dict[str, object], names: ClassNames) -> dict[str, object]:
    """-1 stands for a label that is withheld, and becomes null."""
    for column, classes in names.items():
        if type(number := row.get(column)) is int and number < len(classes):
            row[column] = classes[number] if number >= 0 else None
    return row
