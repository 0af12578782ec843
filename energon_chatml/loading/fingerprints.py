"""Digests of settings, users' functions included, that change whenever their behaviour might."""

import contextlib
import copyreg
import dis
import enum
import functools
import importlib.util
import os
import sys
import sysconfig
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeGuard

import xxhash

_PACKAGE = Path(__file__).parents[1]
_INSTALLED = (str(_PACKAGE), *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))
_PLAIN = (type(None), bool, int, float, complex, range, enum.Enum, os.PathLike)


def fingerprint(*values: object) -> str:
    """A function counts with its code, its defaults, its closure and the globals that it names.

    An installed library's function or class counts by its name, its file and its package's version. What a
    function reads from another file or from the network can't be seen.
    """
    digest = _Digest()
    digest.add(values)
    return digest.hash.hexdigest()


@functools.cache
def own_code() -> str:
    """A digest of our code that makes tokens, so that no cache outlives a change to it."""
    folders = ("_energon", "conversation", "encoders", "flavors", "media", "tokenization")
    files = [path for name in folders for path in (_PACKAGE / name).rglob("*.py")]
    return fingerprint([path.read_bytes() for path in sorted(files)])


class _Digest:
    def __init__(self) -> None:
        self.hash = xxhash.xxh3_128()
        # The objects are kept, since the id of one that is freed can be given to another.
        self._seen: dict[int, tuple[int, object]] = {}

    def add(self, value: object) -> None:
        if isinstance(value, str | bytes):
            data = value.encode(errors="surrogatepass") if isinstance(value, str) else value
            self._mark(f"{type(value).__name__} {len(data)} ")
            self.hash.update(data)
        elif isinstance(value, _PLAIN):
            self._mark(f"{value!r} ")
        elif isinstance(value, tuple) or id(value) not in self._seen:
            self._seen[id(value)] = len(self._seen), value
            self._mark(f"{type(value).__name__}(")
            for part in _parts_of(value):
                self.add(part)
            self._mark(")")
        else:
            self._mark(f"seen {self._seen[id(value)][0]} ")

    def _mark(self, text: str) -> None:
        self.hash.update(text.encode(errors="backslashreplace"))


def _parts_of(value: object) -> list[object]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, set | frozenset):
        return [*sorted(map(fingerprint, value))]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, types.FunctionType):
        return _parts_of_function(value)
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, type):
        if is_installed(value.__module__):
            return _library_name(value.__module__, value.__qualname__)
        return [
            value.__bases__,
            {n: v for n, v in vars(value).items() if callable(v) or not n.startswith(("__", "_abc_"))},
        ]
    if isinstance(value, types.ModuleType):
        return _library_name(value.__name__, "")
    if _is_a(value, "torch", "Tensor"):  # its pickle holds its address
        return [value.shape, value.detach().cpu().double().numpy()]
    if isinstance(value, property):
        return [value.fget]
    if hasattr(value, "__wrapped__"):  # static methods, and functools' caches
        return [value.__wrapped__]
    if _is_a(value, "megatron.energon", "BaseCoreDatasetFactory"):  # its shards count one by one, elsewhere
        return [type(value)]
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:  # a lock, an open file, or whatever else can't be pickled
        return [type(value)]
    if isinstance(reduced, str):
        return [reduced]
    return [*reduced[:3], *(items and list(items) for items in reduced[3:5])]


def _parts_of_function(function: types.FunctionType) -> list[object]:
    held: list[object] = [function.__defaults__, function.__kwdefaults__]
    held += [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    if function.__code__.co_filename.startswith(_INSTALLED):
        return [*_library_name(function.__module__ or "", function.__qualname__), *held]
    codes = _with_inner_code(function.__code__)
    names = [name for code in codes for name in code.co_names]
    named = [function.__globals__[name] for name in names if name in function.__globals__]
    for value in named:  # it grows as it goes, to reach package.module.function
        if isinstance(value, types.ModuleType) and not is_installed(value.__name__):
            members = [vars(value)[name] for name in names if name in vars(value)]
            named += [member for member in members if all(member is not known for known in named)]
    instructions = (instruction for code in codes for instruction in dis.get_instructions(code))
    imported = [_source_of(one.argval) for one in instructions if one.opname == "IMPORT_NAME"]
    return [function.__code__, *held, *named, *imported]


def _with_inner_code(code: types.CodeType) -> list[types.CodeType]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [code, *(one for constant in inner for one in _with_inner_code(constant))]


def _source_of(module: str) -> str:
    """A digest of the module's own file, if it has one. A function may import it only when it is called."""
    with contextlib.suppress(ImportError, OSError, ValueError):
        spec = importlib.util.find_spec(module)
        if spec and spec.origin and spec.origin.endswith(".py"):
            return xxhash.xxh3_64_hexdigest(Path(spec.origin).read_bytes())
    return ""


def _is_a(value: object, module: str, name: str) -> TypeGuard[Any]:
    """`convert` uses this module too, and imports neither torch nor Energon."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_installed(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    return file.startswith(_INSTALLED) if file else module in sys.builtin_module_names


@functools.cache
def _library_name(module: str, name: str) -> list[object]:
    version = getattr(sys.modules.get(module.partition(".")[0]), "__version__", "")
    return [module, name, str(version), _source_of(module)]
