"""Reading pickled lists without running them.

The opcodes are interpreted here, not by `pickle`, so nothing is imported or called. That also closes what
a restricted `Unpickler` leaves open: forged memo sizes, hash bombs, and numpy's object arrays.
"""

import pickletools
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import DataError

MAX_DEPTH = 4
MAX_ITEMS = 100_000
MAX_ARRAY_VALUES = 3 * 2**32

_VALUES = {
    *("SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8"),
    *("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8", "UNICODE"),
    *("BININT", "BININT1", "BININT2", "INT", "LONG1", "NONE"),  # for an array's shape and dtype
}
_IGNORED = frozenset(("PROTO", "FRAME", "READONLY_BUFFER"))
_SHORT_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_KNOWN_GLOBAL = re.compile(
    r"numpy\.(ndarray|dtype)|numpy\._?core\.(multiarray\._reconstruct|numeric\._frombuffer)|_codecs\.encode"
)


@dataclass
class _Call:
    """A record of what the pickle asks to be called, and of the state that it gives the result."""

    name: str
    arguments: Any = None
    state: Any = None


def load_lists(data: bytes) -> Any:
    """The nested lists of bytes, strings and numeric arrays that `data` holds."""
    try:
        return _Builder().build(_interpret(data), depth=0)
    except DataError:
        raise
    except (ValueError, TypeError, IndexError, KeyError, AttributeError, OverflowError) as error:
        raise DataError(
            "damaged_part", f"the pickle is cut short or damaged ({error}). Rewrite it."
        ) from None


def _refused(what: str) -> DataError:
    return DataError(
        "unsafe_pickle",
        f"the pickle holds {what:.100}, but only lists, bytes, strings and numeric numpy arrays are read. "
        "Store other data as JSON.",
    )


def _interpret(data: bytes) -> object:
    stack: list[Any] = []
    outer_stacks: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    for steps, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        name = opcode.name
        if name in _VALUES:
            stack.append(argument)
        elif name == "MEMOIZE":
            memo[len(memo)] = stack[-1]
        elif name in _IGNORED:
            pass
        elif name == "EMPTY_LIST":
            stack.append([])
        elif name == "MARK":
            outer_stacks.append(stack)
            stack = []
        elif name == "APPEND":
            stack[-2].append(stack.pop())
        elif name == "APPENDS":
            items, stack = stack, outer_stacks.pop()
            stack[-1].extend(items)
        elif name in ("TUPLE", "LIST"):
            items, stack = stack, outer_stacks.pop()
            stack.append(items)
        elif name == "STOP":
            break
        elif name in _SHORT_TUPLES:
            stack.append([stack.pop() for _ in range(_SHORT_TUPLES[name])][::-1])
        elif name in ("BINPUT", "LONG_BINPUT", "PUT"):
            memo[argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET", "GET"):
            stack.append(memo[argument])
        elif name in ("NEWTRUE", "NEWFALSE"):
            stack.append(name == "NEWTRUE")
        elif name == "GLOBAL":
            stack.append(_global(str(argument).replace(" ", ".")))
        elif name == "STACK_GLOBAL":
            stack.append(_global(".".join((stack.pop(-2), stack.pop()))))
        elif name == "REDUCE":
            stack.append(_Call(stack.pop(-2).name, stack.pop()))
        elif name == "BUILD":
            stack[-1].state = stack.pop()  # the right side is evaluated first
        else:
            raise _refused(f"the opcode {name}")
        if steps > 32 * MAX_ITEMS:  # an array takes about 25 opcodes
            raise _too_many()
    return stack.pop()


def _global(name: str) -> _Call:
    if not _KNOWN_GLOBAL.fullmatch(name):
        raise _refused(f"a reference to {name!r}")
    return _Call(name.rpartition(".")[2])


def _too_many() -> DataError:
    return DataError("too_large", f"the pickle holds more than {MAX_ITEMS:,} items. Split the sample.")


class _Builder:
    """Copies the interpreted value, counting as it goes, since a pickle can refer to one list many times."""

    def __init__(self) -> None:
        self._items = self._array_values = 0
        self._leaves: dict[int, bytes | np.ndarray] = {}

    def build(self, value: object, depth: int) -> object:
        self._items += 1
        if self._items > MAX_ITEMS:
            raise _too_many()
        if isinstance(value, bytes | str):
            return value
        if isinstance(value, list):
            if depth == MAX_DEPTH:
                raise DataError("too_large", f"the pickle nests more than {MAX_DEPTH} lists. Flatten it.")
            return [self.build(item, depth + 1) for item in value]
        # Many calls can name one long string, which must not be copied for each.
        identity = id(value.arguments[0] if isinstance(value, _Call) and value.name == "encode" else value)
        if identity not in self._leaves:
            self._leaves[identity] = self._leaf(value)
        self._array_values += getattr(self._leaves[identity], "size", 0)
        if self._array_values > MAX_ARRAY_VALUES:
            raise DataError(
                "too_large", f"the pickle's arrays hold over {MAX_ARRAY_VALUES:,} values. Split it."
            )
        return self._leaves[identity]

    def _leaf(self, value: object) -> bytes | np.ndarray:
        if isinstance(value, bytearray):
            return bytes(value)
        if not isinstance(value, _Call):
            raise _refused(f"a value of type {type(value).__name__}")
        if value.name == "encode":  # how protocol 2 spells bytes
            return value.arguments[0].encode("latin-1")
        if value.name == "_frombuffer":
            buffer, dtype, shape, order = value.arguments
        else:
            _, shape, dtype, is_fortran, buffer = value.state
            order = "F" if is_fortran else "C"
        code, byte_order = dtype.arguments[0], dtype.state[1]
        if not re.fullmatch("[<>|=]", byte_order) or not re.fullmatch("[uif][1248]|b1", code):
            raise _refused(f"an array of dtype {code!r}")
        if isinstance(buffer, _Call) and buffer.name == "encode":
            buffer = self.build(buffer, 0)
        if order not in ("C", "F") or not all(type(side) is int for side in shape):
            raise ValueError("an array's shape is malformed")
        return np.frombuffer(buffer, byte_order + code).reshape(shape, order=order)
