"""Whether a key that no parser understood may say that its row, or a part of it, isn't to be trained on."""

import re

from ..conversation.values import as_flag

_BAD_VERDICT = re.compile(
    r"false|bad|wrong|incorrect|reject(ed)?|neg(ative)?|disliked?|(thumbs?.?)?down|fail(ed)?|poor|worse|"
    r"un(desirable|safe|helpful|acceptable|faithful)|in(valid|accurate|appropriate)|irrelevant|not[ _-].+|"
    r"harmful|hallucinat(ed|ion)|-[1-9].*|"
    r"length|max_tokens|content_filter"  # the reasons for which an API cuts an answer short
)
_NUMBER_OR_NO = re.compile(r"[-+.\d]+|no")


def steers_training(kind: str, value: object, *, is_answered: bool) -> bool:
    """`kind` is what `kind_of_name` makes of the key's name."""
    if kind == "judgement":
        return isinstance(value, str | int | float) and _is_bad(str(value))
    if kind == "verdict":
        if not is_answered:
            return value is False
        # Any other word is a topic or a class.
        return not isinstance(value, str) or _is_bad(value) or bool(_NUMBER_OR_NO.fullmatch(value.lower()))
    if kind == "flag":
        return not all(map(as_flag, value if isinstance(value, list) else [value]))
    # NeMo writes "mask": "User", which is what we do anyway.
    return kind == "mask" and as_flag(value) is not False and value not in ("User", "user")


def column_for_flag(kind: str, name: str, value: object) -> str | None:
    """The column of ours to which the key could be mapped."""
    if name.endswith("weight"):
        return "loss_scale"
    is_a_label = kind == "flag" and as_flag(value) is not None and not re.search("weight|loss|detail", name)
    return "label" if is_a_label else None


def _is_bad(verdict: str) -> bool:
    return bool(_BAD_VERDICT.fullmatch(verdict.lower()))
