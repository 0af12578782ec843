"""Running a chat template in transformers' own Jinja sandbox, with shortcuts that change no result.

The sandbox inspects every attribute that a template reads and every function that it calls, which takes
longer than the rest of the rendering. The shortcuts cover what it allows every time: the fields of a message,
the variables of a `namespace`, and calls of string methods.
"""

import functools
from collections.abc import Callable, Mapping
from types import BuiltinMethodType
from typing import Any

import jinja2.nodes
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment

_DICT_ATTRIBUTES = frozenset(dir(dict))
_PLAIN_TYPES = frozenset({str, int, bool, type(None)})
_MISSING = object()


def variables_read_by(source: str) -> set[str]:
    names = _new_sandbox().parse(source).find_all(jinja2.nodes.Name)
    return {name.name for name in names if name.ctx == "load"}


@functools.lru_cache(maxsize=32)
def compiled(source: str) -> Callable[[Mapping[str, object]], str]:
    """A function from the template's variables to its text."""
    sandbox = _new_sandbox()
    _add_shortcuts(sandbox)
    template = sandbox.from_string(source)
    template.globals = dict(template.globals)  # a ChainMap, which each rendering would walk twice
    return template.render


def _new_sandbox() -> SandboxedEnvironment:
    """transformers builds its sandbox, with its filters and functions, only while it compiles a template."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template("").environment.overlay()


def _add_shortcuts(sandbox: SandboxedEnvironment) -> None:
    checked_getattr, checked_call, is_safe = sandbox.getattr, sandbox.call, sandbox.is_safe_attribute
    namespace: Any = sandbox.globals["namespace"]
    verdicts: dict[tuple[type, str], bool] = {}

    def quick_getattr(value: Any, name: str) -> object:
        if type(value) is dict and name not in _DICT_ATTRIBUTES:  # such as message.role
            return value[name] if name in value else sandbox.undefined(obj=value, name=name)
        if verdicts.get((type(value), name)):  # such as loop.first, once the sandbox has allowed it
            attribute = getattr(value, name, _MISSING)
            if type(attribute) in _PLAIN_TYPES:
                return attribute
        return checked_getattr(value, name)

    def remembered_is_safe(value: object, name: str, attribute: object) -> bool:
        if (key := (type(value), name)) not in verdicts:
            verdicts[key] = is_safe(value, name, attribute)
        return verdicts[key]

    def quick_call(context: Context, function: Any, /, *arguments: object, **named: object) -> object:
        if function is namespace or (type(function) is BuiltinMethodType and type(function.__self__) is str):
            if named:  # Jinja passes these two to every call in a loop or a block
                named.pop("_loop_vars", None)
                named.pop("_block_vars", None)
            return function(*arguments, **named)
        return checked_call(context, function, *arguments, **named)

    vars(sandbox).update(getattr=quick_getattr, call=quick_call, is_safe_attribute=remembered_is_safe)
