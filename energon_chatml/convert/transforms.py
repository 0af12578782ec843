"""A user's own step between a source's rows and the parsers."""

import hashlib
import importlib
import inspect
import os
import pickle
import re
import sys
import sysconfig
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from ..errors import DataError, UserError

#: Takes a row, and returns a row, several rows, or None to drop it.
RowFunction = Callable[[Any], Any]


class Transform:
    def __init__(self, function: RowFunction | str) -> None:
        self.function = _load(function) if isinstance(function, str) else function
        if not callable(self.function):
            raise UserError(f"The transform is {function!r}, but it must be a function or 'module:function'.")

    def __call__(self, row: object) -> list[Any]:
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
        """Changes with the function's code, so that a restart never mixes the results of two versions."""
        digest = hashlib.sha256(repr(list(_facts(self.function, set()))).encode()).hexdigest()
        return f"{getattr(self.function, '__name__', type(self.function).__name__)} ({digest[:12]})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Only Ray pickles it. A module that isn't installed goes along, since other nodes lack it."""
        from ray import cloudpickle

        module = inspect.getmodule(
            self.function.func if isinstance(self.function, partial) else self.function
        )
        travels = module is not None and module.__name__ != "__main__" and not _is_installed(module)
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


def _is_installed(module: types.ModuleType) -> bool:
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    return (getattr(module, "__file__", None) or libraries[0]).startswith(libraries)


def _facts(value: Any, seen: set[int]) -> Iterator[object]:
    """The code and the constants that a function uses. Lists and dicts may be caches, and don't count."""
    if isinstance(value, str | bytes | int | float | None):
        yield value
    elif isinstance(value, frozenset):
        yield sorted(repr(list(_facts(item, seen))) for item in value)
    elif isinstance(value, re.Pattern):
        yield value.pattern, value.flags
    elif isinstance(value, tuple) or id(value) not in seen:
        seen.add(id(value))
        for part in _parts_of(value):
            yield from _facts(part, seen)


def _parts_of(value: Any) -> Iterable[object]:
    if isinstance(value, tuple):
        return value
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, partial):
        return value.func, value.args, *sorted(value.keywords.items())
    if isinstance(value, types.MethodType):
        return value.__func__, *sorted(getattr(value.__self__, "__dict__", {}).items())
    if isinstance(value, types.FunctionType):
        if (module := inspect.getmodule(value)) and module.__name__ != "__main__" and _is_installed(module):
            return value.__module__, value.__qualname__, value.__code__
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        used = [value.__globals__.get(name) for name in _global_names(value.__code__)]
        return (
            value.__code__,
            value.__defaults__,
            *sorted((value.__kwdefaults__ or {}).items()),
            *cells,
            *used,
        )
    return [value.__call__] if callable(value) and inspect.ismethod(value.__call__) else []


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)
