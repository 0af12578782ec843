"""Lists and objects that pandas or a spreadsheet wrote into a table's cell as text."""

from ..conversation.literals import read_literal
from ..conversation.messages import is_messages

# JSON in these columns is as likely to be what a model reads or writes, unless it holds messages.
_TEXT_COLUMNS = frozenset(
    ("instruction", "prompt", "question", "problem", "query", "input", "system", "context", "text")
) | {"output", "completion", "response", "solution", "chosen", "rejected"}


def cell_value(column: str, cell: str) -> object:
    """The list or object in the cell, or else its text."""
    value, is_json = read_literal(cell)
    if is_messages(value):
        return value
    is_texts = isinstance(value, list) and all(isinstance(item, str) for item in value)
    if column in _TEXT_COLUMNS:
        return value if is_texts and not is_json else cell
    return cell if column == "answer" and not is_texts else value
