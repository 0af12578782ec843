"""Lists and objects that were written out as text, as JSON or the way Python and numpy print them."""

import ast
import json
import re
import warnings

import msgspec

_OPENING = re.compile(r"""\[\s*(?:[\[{'"\]]|None|null|array\()|\{\s*['"]""")
_STRING = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
# numpy prints an array with no commas, and Python would join its strings into one.
_ITEM_END = re.compile(rf"""({_STRING}|[\]}})]|None|\d)(\s+(?=['"\[{{\d]|None|array\())?""")


def read_literal(text: str) -> tuple[object, bool]:
    """The list or object that `text` spells out, or else `text` itself, and whether it was JSON."""
    if not _OPENING.match(text):
        return text, False
    try:
        return json.loads(text), True
    except (ValueError, RecursionError):
        return _python_value(text), False


def decode_loose_json(text: str) -> object:
    """For JSON that a strict reader refuses. Python's own writer puts NaN for pandas' empty cells."""
    value = json.loads(text, parse_constant=lambda _: None, strict=False)
    msgspec.json.encode(value)  # refuses half of a surrogate pair, which no tokenizer takes
    return value


def _python_value(text: str) -> object:
    with_commas = _ITEM_END.sub(lambda found: found[1] + ", " * bool(found[2]), text)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about odd escapes in the user's text
            tree = ast.parse(with_commas, mode="eval")
        value = ast.literal_eval(_WithoutArrays().visit(tree))
        json.dumps(value, default=_only_bytes)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text
    return value


def _only_bytes(value: object) -> None:
    """A set or an ellipsis is no value of a row."""
    if not isinstance(value, bytes):
        raise TypeError


class _WithoutArrays(ast.NodeTransformer):
    """Replaces array([...], dtype=object) by its list. Nothing is ever called."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and node.args
        return self.visit(node.args[0]) if is_array else node
