"""The names that Energon doesn't export, or that moved between releases 7 and 8."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import megatron.energon
from megatron.energon.errors import FatalSampleError, SkipSample  # 7.3 exports one that it doesn't catch
from megatron.energon.flavors.webdataset.config import skip_meta_re, split_name_re
from megatron.energon.flavors.webdataset.field_access import (
    FieldAccessError,
    field_access,
    split_field_access,
)

__all__ = [
    "FatalSampleError",
    "FieldAccessError",
    "SkipSample",
    "field_access",
    "skip_meta_re",
    "split_field_access",
    "split_name_re",
]

Method = TypeVar("Method", bound=Callable[..., object])
#: The settings that a blend's YAML gives to a dataset. Energon 7 calls them subflavors.
Tags = Mapping[str, Any]

IS_ENERGON_8 = hasattr(megatron.energon, "Recipe")


def _moved(name: str, *, in_7: str, in_8: str) -> Any:
    return getattr(importlib.import_module(f"megatron.energon.{in_8 if IS_ENERGON_8 else in_7}"), name)


DEFAULT_DECODER = _moved("DEFAULT_DECODER", in_7="flavors.webdataset.sample_decoder", in_8="decoders")
EmptyDatasetError = _moved(
    "EmptyDatasetError",
    in_7="flavors.webdataset.empty_dataset_error",
    in_8="flavors.common.manifest.empty_dataset_error",
)
get_info_shard_files = _moved(
    "get_info_shard_files", in_7="flavors.webdataset.metadata", in_8="flavors.common.manifest.io"
)
if IS_ENERGON_8:
    from megatron.energon.flavors.common.sample_record import IndexedRestoreKey as _IndexedRestoreKey


def tags_of(sample: object) -> Tags:
    return getattr(sample, "__tags__" if IS_ENERGON_8 else "__subflavors__", None) or {}


def size_metric(unit: str) -> Callable[[Method], Method]:
    """Marks the method that gives a sample's size in a recipe's `blend_weight_unit`, which 7 doesn't have."""
    return megatron.energon.sample_size_metric(unit) if IS_ENERGON_8 else lambda method: method


def restore_key(index: int) -> object:
    """The key under which Energon asks a webdataset for a sample again."""
    return _IndexedRestoreKey(kind="Webdataset", index=index) if IS_ENERGON_8 else ("Webdataset", index)
