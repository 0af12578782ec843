"""Lists and objects that pandas or a spreadsheet wrote into a table's cell as text."""

import ast
import json
import re
import warnings
from typing import Any

from ..conversation.messages import is_messages

# JSON in these columns is as likely to be what a model reads or writes, unless it holds messages.
_TEXT_COLUMNS = frozenset(
    ("instruction", "prompt", "question", "problem", "query", "input", "system", "context", "text")
) | {"output", "completion", "response", "solution", "chosen", "rejected"}
_OPENING = re.compile(r"""\[\s*(?:[\[{'"\]]|None|null|array\()|\{\s*['"]""")
_STRING = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
# numpy prints an array with no commas, and Python would join its strings into one.
_ITEM_END = re.compile(rf"""({_STRING}|[\]}})]|None|\d)(\s+(?=['"\[{{\d]|None|array\())?""")


def cell_value(column: str, cell: str) -> Any:
    """The list or object in the cell, or else its text."""
    if not _OPENING.match(cell):
        return cell
    try:
        value, is_json = json.loads(cell), True
    except (ValueError, RecursionError):
        value, is_json = _python_value(cell), False
    if column in _TEXT_COLUMNS and not is_messages(value):
        is_texts = isinstance(value, list) and all(isinstance(item, str) for item in value)
        return value if is_texts and not is_json else cell
    if column == "answer" and not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
        return value if is_messages(value) else cell
    return value


def _python_value(cell: str) -> Any:
    with_commas = _ITEM_END.sub(lambda found: found[1] + ", " * bool(found[2]), cell)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about odd escapes in the user's text
            tree = ast.parse(with_commas, mode="eval")
        value = ast.literal_eval(_WithoutArrays().visit(tree))
        json.dumps(value, default=_only_bytes)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return cell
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
