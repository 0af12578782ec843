"""A user's own step between a source's rows and the parsers."""

import importlib
import inspect
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from ..errors import DataError, UserError
from ..loading.fingerprints import fingerprint, is_installed

#: Takes a row, and returns a row, several rows, or None to drop it.
RowFunction = Callable[[Any], object]


class Transform:
    def __init__(self, function: RowFunction | str) -> None:
        self.function = _load(function) if isinstance(function, str) else function
        if not callable(self.function):
            raise UserError(f"The transform is {function!r}, but it must be a function or 'module:function'.")

    def __call__(self, row: object) -> list[object]:
        try:
            result = self.function(row)
            if result is None or isinstance(result, Mapping):
                return [] if result is None else [dict(result)]
            if isinstance(result, Iterable) and not isinstance(result, str | bytes):
                rows = [dict(one) if isinstance(one, Mapping) else one for one in result if one is not None]
                is_one_chat = rows and all(isinstance(one, dict) and "role" in one for one in rows)
                return [rows] if is_one_chat else rows
        except (DataError, MemoryError):
            raise
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{os.path.basename(frame.filename)}, line {frame.lineno}"
            raise DataError("transform_failed", f"the transform raised {error!r} at {place}.") from None
        raise DataError(
            "transform_failed", f"the transform returned {result!r:.80}. Return a dict, dicts or None."
        )

    @property
    def stamp(self) -> str:
        """Changes with the function's code and data, so that a restart never mixes two versions."""
        digest = fingerprint(self.function)
        return f"{getattr(self.function, '__name__', type(self.function).__name__)} ({digest[:12]})"

    def __reduce__(self) -> tuple[Callable[[bytes], "Transform"], tuple[bytes]]:
        """Only Ray pickles it. A module that isn't installed goes along, since other nodes lack it."""
        from ray import cloudpickle

        module = inspect.getmodule(
            self.function.func if isinstance(self.function, partial) else self.function
        )
        travels = module is not None and module.__name__ != "__main__" and not is_installed(module.__name__)
        if travels:
            cloudpickle.register_pickle_by_value(module)
        try:
            return _unpickle, (cloudpickle.dumps(self.function),)
        finally:
            if travels:
                cloudpickle.unregister_pickle_by_value(module)


def _unpickle(function: bytes) -> Transform:
    return Transform(pickle.loads(function))


def _load(name: str) -> RowFunction:
    """`name` is module:function or path/to/file.py:function. A module may lie in the current folder."""
    module_name, _, function = name.rpartition(":")
    if not (module_name and function):
        raise UserError(f"The transform is {name!r}, but it must be MODULE:FUNCTION, as in cleaning:fix_row.")
    folder = os.getcwd()
    if module_name.endswith(".py"):
        folder, module_name = os.path.split(os.path.abspath(os.path.expanduser(module_name[:-3])))
    sys.path.insert(0, folder)
    try:
        importlib.invalidate_caches()
        return getattr(importlib.import_module(module_name), function)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise UserError(f"The transform {name} can't be loaded ({error}). Check its name and code.") from None
    finally:
        sys.path.remove(folder)
